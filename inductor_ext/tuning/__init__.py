"""Choices that are made by timing: a vendor kernel or ours, and tile sizes."""
