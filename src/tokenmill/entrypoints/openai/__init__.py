"""The OpenAI API, with no web framework."""
