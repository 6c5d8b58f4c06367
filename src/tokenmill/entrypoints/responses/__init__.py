"""OpenAI's Responses API, as a translator and a writer over its chat."""
