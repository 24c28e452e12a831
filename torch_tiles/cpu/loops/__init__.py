"""The loops of the CPU kernels, which Numba compiles."""
