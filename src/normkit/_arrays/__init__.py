"""NumPy, CuPy and Numba arrays, as the `Arrays` that an operation runs on."""
