"""Images and prompt embeddings: from what a caller sends to spans of embeddings."""
