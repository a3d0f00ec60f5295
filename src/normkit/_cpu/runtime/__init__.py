"""Runs the CPU kernels: launches, threads and memory."""
