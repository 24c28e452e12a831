"""Score programs as functions over one tile, which the loops call."""
