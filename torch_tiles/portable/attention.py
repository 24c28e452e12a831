"""Attention over chunks of query rows, so that memory stays linear. No tile is skipped."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_tiles.portable.chunks import Chunked
from torch_tiles.portable.softmax import weigh
from torch_tiles.score import expr as E
from torch_tiles.score.derivative import gradients, learned_table, tangent
from torch_tiles.score.evaluate import Box, evaluate
from torch_tiles.score.expr import Expr
from torch_tiles.score.program import parse
from torch_tiles.score.tile_states import TILE, state_of, states_shape

_CHUNK_SCORES = 1 << 22


def _chunks(shape: Sequence[int], multiple: int = 1) -> list[slice]:
    batch, heads, height, length = shape
    step = max(1, _CHUNK_SCORES // max(batch * heads * length * multiple, 1)) * multiple
    return [slice(start, min(start + step, height)) for start in range(0, max(height, 1), step)]


def tile_states(score: Expr, box: Box) -> Tensor:
    shape = tuple(part.stop for part in box.slices)
    batch, heads, _, across = states_shape(score, shape)
    strips = []
    for rows in _chunks((batch, heads, *shape[2:]), TILE):
        down = -(-(rows.stop - rows.start) // TILE)
        strips.append(
            evaluate(state_of(score), box.along(2, rows)).expand(batch, heads, down, across)
        )
    return torch.cat(strips, 2)


def _by_groups(rows: Tensor, heads: int) -> Tensor:
    """Heads that share their keys become rows of one matrix."""
    batch, all_heads, height, width = rows.shape
    return rows.reshape(batch, heads, all_heads // max(heads, 1) * height, width)


def _product(rows: Tensor, matrices: Tensor) -> Tensor:
    found = _by_groups(rows, matrices.shape[1]) @ matrices
    return found.view(*rows.shape[:3], matrices.shape[3])


def _shape(query: Tensor, key: Tensor) -> tuple[int, ...]:
    return (*query.shape[:3], key.shape[2])


def attention(query: Tensor, key: Tensor) -> Chunked:
    return Chunked(_chunks(_shape(query, key)), _attend_rows)


def _attend_rows(
    rows: slice,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    text: str,
    captures: Sequence[Tensor],
    sizes: Sequence[int],
    sinks: Tensor | None,
    tangents: Sequence[Tensor] = (),
    tangent_slots: Sequence[int] = (),
) -> list[Tensor]:
    """The output, m and l in the score's dtype, then any tangents of the output and the lse."""
    program, shape = parse(text), _shape(query, key)
    dtype, box = program.score.dtype, Box.whole(shape, captures, sizes, query.device).along(2, rows)
    query, key, value = (x.to(dtype) for x in (query[:, :, rows], key, value))
    products = _product(query, key.mT)
    weights = scores = evaluate(program.score, box, score=products).expand_as(products)
    m, l = products.new_zeros(*query.shape[:3], 1), products.new_ones(*query.shape[:3], 1)
    if program.normalises:
        sinks = query.new_full((), -math.inf) if sinks is None else sinks.to(dtype)
        logits = torch.cat([scores, sinks.expand(shape[:3])[:, :, rows, None]], 3)
        m = logits.detach().amax(3, keepdim=True)
        weights = weigh(logits, m)
        l, weights = weights.sum(3, keepdim=True), weights[..., :-1]
        weights = weights / (l if program.nan_rows else l.masked_fill(l == 0, 1.0))
    weight = evaluate(program.weight, box) if program.weight else None
    kept = weights if weight is None else weights * weight
    results = [_product(kept, value), m[..., 0], l[..., 0]]
    if not tangents:
        return results
    d_query, d_key, d_value = (x.to(dtype) for x in (tangents[0][:, :, rows], *tangents[1:]))
    d_products = _product(d_query, key.mT) + _product(query, d_key.mT)
    d_score = tangent(program.score, tuple(tangent_slots))
    d_weights = evaluate(d_score, box, score=products, upstream=d_products).expand_as(products)
    d_lse = torch.zeros_like(m)
    if program.normalises:
        d_lse = (weights * d_weights).sum(3, keepdim=True)
        d_weights = weights * (d_weights - d_lse)
    d_kept = d_weights if weight is None else d_weights * weight
    return [*results, _product(d_kept, value) + _product(kept, d_value), d_lse[..., 0]]


def attention_backward(query: Tensor, key: Tensor, tables: int) -> Chunked:
    return Chunked(_chunks(_shape(query, key)), _backward_of_rows, summed=range(1, 3 + tables))


def _backward_of_rows(
    rows: slice,
    d_out: Tensor,
    d_l: Tensor | None,
    m: Tensor,
    l: Tensor,
    operands: Sequence[Tensor],
    text: str,
    captures: Sequence[Tensor],
    sizes: Sequence[int],
    learned: Sequence[int],
) -> list[Tensor]:
    """The gradients of query, key, value and the `learned` captures, then each row's delta."""
    (query, key, value), program, dtype = operands, parse(text), m.dtype
    box = Box.whole(_shape(query, key), captures, sizes, query.device).along(2, rows)
    query, d_out, m, l = (x[:, :, rows].to(dtype) for x in (query, d_out, m, l))
    key, value, heads = key.to(dtype), value.to(dtype), key.shape[1]
    products = _product(query, key.mT)
    weights = evaluate(program.score, box, score=products).expand_as(products)
    if program.normalises:
        divisor = l if program.nan_rows else l.masked_fill(l == 0, 1.0)
        weights = weigh(weights, m[..., None]) / divisor[..., None]
    kept, d_scores, row_delta = weights, _product(d_out, value.mT), torch.zeros_like(m)
    if program.weight:
        weight = evaluate(program.weight, box)
        kept, d_scores = kept * weight, d_scores * weight
    if program.normalises:
        terms = weights * d_scores
        row_delta = terms.sum(3)
        delta = row_delta if d_l is None else row_delta - d_l[:, :, rows] * l
        d_scores = terms - weights * delta[..., None]
    tables = [learned_table(program.score, slot) for slot in learned]
    d_products, *d_tables = (
        evaluate(e, box, score=products, upstream=d_scores).expand_as(products)
        for e in gradients(program.score, (E.score(dtype), *tables))
    )
    found = [
        _product(d_products, key),
        _by_groups(d_products, heads).mT @ _by_groups(query, heads),
        _by_groups(kept, heads).mT @ _by_groups(d_out, heads),
    ]
    for table, gradient in zip(tables, d_tables):
        index = torch.broadcast_tensors(*(evaluate(i, box) for i in table.args))
        total = gradient.new_zeros(captures[table.value].shape)
        found.append(total.index_put(index, gradient.sum_to_size(index[0].shape), accumulate=True))
    return [*found, row_delta]
