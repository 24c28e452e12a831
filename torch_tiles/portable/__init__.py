"""The ops in plain PyTorch, for any device: differentiable, and the reference for the rest."""
