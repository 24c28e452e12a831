"""The ops in plain PyTorch, for any device: short, differentiable, and the reference for the rest."""
