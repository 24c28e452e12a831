"""Launch plans around the tile blocks. Eager ops run them; the backend makes them templates."""
