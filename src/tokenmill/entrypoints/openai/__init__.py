"""The OpenAI API. Only `app` and `server` need FastAPI."""
