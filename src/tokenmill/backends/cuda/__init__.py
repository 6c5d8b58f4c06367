"""The back end for NVIDIA cards: Triton kernels and cuBLAS, replayed as CUDA graphs."""
