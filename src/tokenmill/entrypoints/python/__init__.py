"""The `LLM` class, which runs a model in the caller's own process."""
