"""Which strides are multiples of 16 bytes. Vector loads, pipelining and TMA all need that."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_tiles import compat
from torch_tiles.sizes import known

VECTOR_BYTES = 16


def _is_aligned(n: Any, dtype: torch.dtype) -> Any:
    return n * dtype.itemsize % VECTOR_BYTES == 0


def is_aligned(elements: int | torch.SymInt, dtype: torch.dtype) -> bool:
    """For all sizes."""
    if isinstance(elements, int):
        return _is_aligned(elements, dtype)
    node: Any = elements.node
    expr, shapes = node.expr, node.shape_env
    if expr.is_Add or expr.is_Mul:
        parts = (shapes.create_symintnode(part, hint=None) for part in expr.args)
        if (all if expr.is_Add else any)(is_aligned(part, dtype) for part in parts):
            return True
    return known(_is_aligned(elements, dtype))


def guard_on_alignment(x: Tensor) -> None:
    """Under dynamic shapes, an input that is a view has symbols for its strides and its offset.
    Whether those are aligned is worth a graph of its own. No length is guarded on."""
    symbolic: list[Any] = [n for n in (*x.stride(), x.storage_offset()) if type(n) is torch.SymInt]
    if not symbolic or not compat.guards_are_checked():
        return
    if not known(x.stride(-1) == 1) or not is_aligned(int(x.shape[-1]), x.dtype):
        return
    for n in symbolic:
        shapes = n.node.shape_env
        for symbol in sorted(n.node.expr.free_symbols, key=str):
            if _is_of_a_layout(shapes.var_to_sources.get(symbol, ())):
                bool(_is_aligned(shapes.create_symintnode(symbol, hint=None), x.dtype))


def _is_of_a_layout(sources: Any) -> bool:
    kinds = {getattr(getattr(source, "prop", None), "name", None) for source in sources}
    return bool(kinds) and kinds <= {"STRIDE", "STORAGE_OFFSET"}
