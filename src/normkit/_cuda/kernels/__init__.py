"""The kernels. Each public function takes a `Variant` and returns a `@cuda.jit` kernel."""
