"""Sequences that are packed end to end, as in `torch.nn.attention.varlen`. They are attended as
one long sequence, in which each query sees a span of the keys."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_tiles.ops import checks, paged, quantized_cache


def unpacked(
    query: Any, key: Any, value: Any, cu_seq_q: Any, cu_seq_k: Any, block_table: Any, seqused_k: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """Query, key and value as a batch of one, then the queries' spans and any pages."""
    if block_table is not None:
        paged.check_ranks(query, key, value, packed=True)
        _check_offsets("cu_seq_q", cu_seq_q, query)
        if seqused_k is None:
            raise ValueError("with cu_seq_q, block_table needs seqused_k")
        query, key, value = query.transpose(0, 1)[None], key.transpose(1, 2), value.transpose(1, 2)
        count = cu_seq_q.shape[0] - 1
        pages = paged.pages_in_use(query, key, value, block_table, seqused_k, count)
        starts = torch.arange(count + 1, device=query.device) * (pages.shape[1] * key.shape[2])
        spans = _spans(query.shape[2], cu_seq_q, starts, starts[:-1] + seqused_k)
        return query, key, value, spans, pages.reshape(1, -1)
    quantized_cache.check_operands(3, query, key, value)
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
    if seqused_k is not None:
        paged.check_lengths(seqused_k, cu_seq_k.shape[0] - 1, cu_seq_k.diff(), query)
    ends = cu_seq_k[1:] if seqused_k is None else cu_seq_k[:-1] + seqused_k
    spans = _spans(query.shape[0], cu_seq_q, cu_seq_k, ends)
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    return query, key, value, spans, None


def unpacked_scale(scale: Tensor | None) -> Tensor | None:
    """Laid out as `unpacked` lays out its key or value."""
    return None if scale is None else checks.as_4d(scale, ()).transpose(1, 2)


def _spans(queries: int, cu_seq_q: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """For each query: where its keys start and stop, and how far ahead of it its diagonal is."""
    # Queries past the last sequence form one more, which has no keys.
    ends = torch.cat([ends, starts[-1:]])
    ahead = ends - torch.cat([cu_seq_q[1:], cu_seq_q[-1:]])
    tokens = torch.arange(queries, dtype=cu_seq_q.dtype, device=cu_seq_q.device)
    sequence = torch.bucketize(tokens, cu_seq_q.contiguous(), right=True) - 1
    return torch.stack([starts, ends, ahead]).to(torch.int32)[:, sequence]


def _check_offsets(name: str, offsets: Any, packed: Tensor) -> None:
    checks.tensor(name, offsets, (torch.int32, torch.int64), packed)
    if offsets.dim() != 1 or len(offsets) == 0:
        raise ValueError(f"{name} must have shape [sequences + 1], got {list(offsets.shape)}")
    rises = (offsets[0] == 0) & (offsets.diff() >= 0).all() & (offsets[-1] <= packed.shape[0])
    checks.require(rises, f"{name} must rise from 0 to at most the number of tokens", offsets)
