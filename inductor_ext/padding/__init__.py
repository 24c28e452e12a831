"""Run a model's row-wise layers on the rows that a result can depend on, and not on its padding.

A row is one position of one batch entry. `places` finds the rows in each tensor, `liveness` finds
which of them are needed, and `rewrite` packs those.
"""
