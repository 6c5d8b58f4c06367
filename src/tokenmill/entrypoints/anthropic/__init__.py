"""Anthropic's Messages API, as a translator and a writer over OpenAI's chat."""
