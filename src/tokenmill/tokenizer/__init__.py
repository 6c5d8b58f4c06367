"""A checkpoint's tokenizer: loading, control tokens and the bytes of each token."""
