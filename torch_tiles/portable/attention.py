"""Attention over chunks of query rows, so that memory stays linear. No tile is skipped."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torch_tiles.portable.softmax import weigh
from torch_tiles.score import expr as E
from torch_tiles.score.derivative import gradients, learned_table
from torch_tiles.score.evaluate import Box, evaluate
from torch_tiles.score.expr import Expr
from torch_tiles.score.program import parse
from torch_tiles.score.tile_states import TILE, state_of, states_shape

_CHUNK_SCORES = 1 << 22


def _chunks(box: Box, matrices: int, multiple: int = 1) -> Iterator[Box]:
    height, length = (part.stop for part in box.slices[2:])
    step = max(1, _CHUNK_SCORES // max(matrices * length * multiple, 1)) * multiple
    for start in range(0, max(height, 1), step):
        yield box.along(2, slice(start, min(start + step, height)))


def tile_states(score: Expr, box: Box) -> Tensor:
    batch, heads, _, across = states_shape(score, tuple(part.stop for part in box.slices))
    strips = []
    for chunk in _chunks(box, batch * heads, TILE):
        down = -(-(chunk.slices[2].stop - chunk.slices[2].start) // TILE)
        strips.append(evaluate(state_of(score), chunk).expand(batch, heads, down, across))
    return torch.cat(strips, 2)


def _by_groups(rows: Tensor, heads: int) -> Tensor:
    """Heads that share their keys become rows of one matrix."""
    batch, all_heads, height, width = rows.shape
    return rows.reshape(batch, heads, all_heads // max(heads, 1) * height, width)


def _product(rows: Tensor, matrices: Tensor) -> Tensor:
    found = _by_groups(rows, matrices.shape[1]) @ matrices
    return found.view(*rows.shape[:3], matrices.shape[3])


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    text: str,
    captures: Sequence[Tensor],
    sizes: Sequence[int],
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, m and l, all in the score's dtype."""
    program, shape = parse(text), (*query.shape[:3], key.shape[2])
    dtype = program.score.dtype
    query, key, value = (x.to(dtype) for x in (query, key, value))
    sinks = query.new_full((), -math.inf) if sinks is None else sinks.to(dtype)
    results = []
    for box in _chunks(Box.whole(shape, captures, sizes, query.device), shape[0] * shape[1]):
        products = _product(query[box.slices[:3]], key.mT)
        scores = evaluate(program.score, box, score=products).expand_as(products)
        logits = torch.cat([scores, sinks.expand(shape[:3])[box.slices[:3]][..., None]], 3)
        m = logits.detach().amax(3, keepdim=True)
        weights = weigh(logits, m)
        l, weights = weights.sum(3, keepdim=True), weights[..., :-1]
        weights = weights / (l if program.nan_rows else l.masked_fill(l == 0, 1.0))
        if not program.normalises:
            weights, m, l = scores, torch.zeros_like(m), torch.ones_like(m)
        weights = weights * evaluate(program.weight, box) if program.weight else weights
        results.append((_product(weights, value), m[..., 0], l[..., 0]))
    out, m, l = (torch.cat(parts, 2) for parts in zip(*results))
    return out, m, l


def attention_backward(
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
    program, dtype = parse(text), m.dtype
    query, key, value, d_out = (x.to(dtype) for x in (*operands, d_out))
    shape, heads = (*query.shape[:3], key.shape[2]), key.shape[1]
    tables = [learned_table(program.score, slot) for slot in learned]
    derivatives = gradients(program.score, (E.score(dtype), *tables))
    d_key, d_value = torch.zeros_like(key), torch.zeros_like(value)
    totals = [torch.zeros_like(captures[slot], dtype=dtype) for slot in learned]
    divisor, d_queries, deltas = l if program.nan_rows else l.masked_fill(l == 0, 1.0), [], []
    for box in _chunks(Box.whole(shape, captures, sizes, query.device), shape[0] * shape[1]):
        rows = box.slices[:3]
        products = _product(query[rows], key.mT)
        scores = evaluate(program.score, box, score=products).expand_as(products)
        weights = weigh(scores, m[rows][..., None]) / divisor[rows][..., None]
        weights = weights if program.normalises else scores
        kept = weights * evaluate(program.weight, box) if program.weight else weights
        terms = kept * _product(d_out[rows], value.mT)
        deltas.append(terms.sum(3))
        delta = deltas[-1] if d_l is None else deltas[-1] - (d_l * l)[rows]
        d_scores = terms - weights * delta[..., None]
        if not program.normalises:
            d_scores = _product(d_out[rows], value.mT)
            d_scores = d_scores * evaluate(program.weight, box) if program.weight else d_scores
        d_products, *d_tables = (
            evaluate(e, box, score=products, upstream=d_scores) for e in derivatives
        )
        d_products = d_products.expand_as(products)
        d_queries.append(_product(d_products, key))
        d_key = d_key + _by_groups(d_products, heads).mT @ _by_groups(query[rows], heads)
        d_value = d_value + _by_groups(kept, heads).mT @ _by_groups(d_out[rows], heads)
        for table, total, gradient in zip(tables, totals, d_tables):
            index = torch.broadcast_tensors(*(evaluate(i, box) for i in table.args))
            summed = gradient.expand_as(products).sum_to_size(index[0].shape)
            total.index_put_(index, summed, accumulate=True)
    return [torch.cat(d_queries, 2), d_key, d_value, *totals, torch.cat(deltas, 2)]
