"""The OpenAI API. Only `responses` needs a web framework."""
