"""From a caller's inputs to a validated request."""
