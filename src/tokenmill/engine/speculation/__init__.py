"""Speculative decoding: tokens are drafted cheaply, and the model verifies them."""
