"""`attention`'s arguments for a paged cache, and for one that is partly filled."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_tiles.ops import checks
from torch_tiles.ops.scored_attention import check_pages, route_of
from torch_tiles.routes import Route

_INTEGERS = (torch.int32, torch.int64)


def check_lengths(seqused_k: Any, count: int, capacity: Any, beside: Tensor) -> None:
    checks.tensor("seqused_k", seqused_k, _INTEGERS, beside)
    if seqused_k.shape != (count,):
        raise ValueError(f"seqused_k must have shape [{count}], got {list(seqused_k.shape)}")
    fits = ((seqused_k >= 0) & (seqused_k <= capacity)).all()
    checks.require(fits, "seqused_k must be from 0 to the keys that a sequence holds", seqused_k)


def pages_in_use(
    query: Tensor, key: Tensor, value: Tensor, block_table: Any, seqused_k: Any, count: int
) -> Tensor:
    """The table of `count` sequences, with 0 past each one's end, where callers leave anything."""
    checks.tensor("block_table", block_table, _INTEGERS, query)
    if block_table.dim() != 2 or block_table.shape[0] != count:
        raise ValueError(f"block_table must have shape [{count}, n], got {list(block_table.shape)}")
    capacity = checks.position("the length of key", block_table.shape[1] * key.shape[2])
    if seqused_k is not None:
        check_lengths(seqused_k, count, capacity, query)
        starts = torch.arange(block_table.shape[1], device=query.device) * key.shape[2]
        block_table = block_table * (starts < seqused_k[:, None])
    # A planned call goes straight to its launch, past the check that `arrange_attention` makes.
    if not torch.compiler.is_compiling() and route_of(query, key, value) is Route.TRITON:
        check_pages(block_table, key)
    return block_table


def check_ranks(query: Tensor, key: Tensor, value: Tensor, packed: bool) -> None:
    if [query.dim(), key.dim(), value.dim()] != [4 - packed, 4, 4] or key.shape[:3] != value.shape[
        :3
    ]:
        queries = "[tokens, heads, size]" if packed else "[batch, heads, rows, size]"
        pages = "[pages, page size, heads, size]" if packed else "[pages, heads, page size, size]"
        raise ValueError(
            f"with block_table, query must be {queries}, and key and value {pages}; got "
            f"{list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
        )
