"""The KV cache: its pools of pages, windows and states, and the prefix cache in them."""
