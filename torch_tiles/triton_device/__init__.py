"""Device code: the `@triton.jit` blocks that the eager kernels and the templates share."""
