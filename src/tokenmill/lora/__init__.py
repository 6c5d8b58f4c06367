"""LoRA adapters: finding, fetching, checking and keeping the one that a request names."""
