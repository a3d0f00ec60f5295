"""Compiles the CUDA kernels, and launches them on a GPU or in Numba's simulator."""
