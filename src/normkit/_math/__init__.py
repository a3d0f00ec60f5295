"""Formulas that are written once, for the kernels and for every array library."""
