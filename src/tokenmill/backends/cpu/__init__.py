"""The back end of our own C kernels, compiled for the machine on first use."""
