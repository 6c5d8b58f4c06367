"""The quantized formats of safetensors checkpoints, one small reader each."""
