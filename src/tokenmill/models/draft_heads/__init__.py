"""Small layers that guess a model's next tokens from its hidden states: MTP and EAGLE-3."""
