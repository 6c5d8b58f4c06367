"""The continuous-batching loop and its scheduler, KV cache manager and proposers."""
