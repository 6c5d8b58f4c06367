"""Each tool's `quantization_config`, read into a `Scheme`."""
