"""The ops on PyTorch's own kernels: the CPU route, and any input that the Triton kernels don't take."""
