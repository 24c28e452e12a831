"""Edits to the ATen graph that holds the forward and the backward, before it is partitioned."""
