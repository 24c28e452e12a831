"""Triton's host code: launch plans. Eager ops run them, and the backend makes them templates."""
