"""Embedding models and rerankers: a family, and a head that pools its hidden states."""
