"""Score programs: pointwise functions of (score, batch, head, query, key) and captured tensors."""
