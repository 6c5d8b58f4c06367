"""Vision towers and projectors. The language model of the same checkpoint is loaded apart."""
