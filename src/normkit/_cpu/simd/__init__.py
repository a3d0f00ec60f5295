"""The vector language that the CPU kernels are written in, and its compiler."""
