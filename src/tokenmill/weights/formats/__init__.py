"""The quantized formats of safetensors checkpoints."""
