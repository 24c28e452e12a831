"""The `torch.compile` backend of torch-tiles."""
