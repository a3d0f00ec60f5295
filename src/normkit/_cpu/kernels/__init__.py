"""The CPU kernels. `passes` is the place to start."""
