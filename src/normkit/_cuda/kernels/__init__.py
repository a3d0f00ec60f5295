"""The kernels. Each public function takes a `Specialization` and returns a `@cuda.jit` kernel."""
