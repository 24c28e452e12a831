"""The ops on PyTorch's own kernels: the CPU route, and inputs that no Triton kernel takes."""
