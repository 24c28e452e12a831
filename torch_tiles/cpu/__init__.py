"""The CPU kernels. This level is their host code; Numba is imported only to compile a loop."""
