"""One protocol for a decoder's operations, and its three implementations."""
