"""Sequences that are packed end to end, as in `torch.nn.attention.varlen`. They are attended as
one long sequence, in which each query sees a span of the keys."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_tiles.ops import checks


def spans_of(query: Any, key: Any, value: Any, cu_seq_q: Any, cu_seq_k: Any) -> Tensor:
    """For each query: where its keys start and stop, and how far ahead of it its diagonal is."""
    checks.tensors(3, query=query, key=key, value=value)
    if any([x.dim() != 3 for x in (query, key, value)]):
        raise ValueError(
            "with cu_seq_q, query, key and value must be [tokens, heads, size]; got "
            f"{list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
        )
    cu_seq_k = cu_seq_q if cu_seq_k is None else cu_seq_k
    _check_offsets("cu_seq_q", cu_seq_q, query)
    _check_offsets("cu_seq_k", cu_seq_k, key)
    if cu_seq_q.shape != cu_seq_k.shape:
        raise ValueError(f"cu_seq_q has {len(cu_seq_q)} offsets, but cu_seq_k has {len(cu_seq_k)}")
    # Queries past the last sequence form one more, which has no keys.
    ends = torch.cat([cu_seq_k[1:], cu_seq_k[-1:]])
    ahead = ends - torch.cat([cu_seq_q[1:], cu_seq_q[-1:]])
    tokens = torch.arange(query.shape[0], dtype=cu_seq_q.dtype, device=query.device)
    sequence = torch.bucketize(tokens, cu_seq_q.contiguous(), right=True) - 1
    return torch.stack([cu_seq_k, ends, ahead]).to(torch.int32)[:, sequence]


def _check_offsets(name: str, offsets: Any, packed: Tensor) -> None:
    checks.tensor(name, offsets, (torch.int32, torch.int64), packed)
    if offsets.dim() != 1 or len(offsets) == 0:
        raise ValueError(f"{name} must have shape [sequences + 1], got {list(offsets.shape)}")
    rises = (offsets[0] == 0) & (offsets.diff() >= 0).all() & (offsets[-1] <= packed.shape[0])
    checks.require(rises, f"{name} must rise from 0 to at most the number of tokens", offsets)
