"""Serves, through transformers, the causal models that the decoder does not run."""
