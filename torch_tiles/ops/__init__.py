"""The ops in `torch.ops.tiles`: schemas, argument checks, fake kernels, autograd and vmap."""
