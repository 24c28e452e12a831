"""Attention band by band: on ATen's fused kernel where the score allows, else on matmuls."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tiles.cpu.bands import Band, Piece, bands
from torch_tiles.score import expr as E
from torch_tiles.score.evaluate import Box, evaluate
from torch_tiles.score.expr import Expr
from torch_tiles.score.masking import masking_of, slope
from torch_tiles.score.program import Program

_fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_CACHED_SCORES = 1 << 19  # in a block, so that its passes stay in cache
_SURELY_ALIVE = -3e4

Result = tuple[Tensor, Tensor, Tensor]  # output, m, l


class Site(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    program: Program
    captures: Sequence[Tensor]
    sizes: Sequence[int]
    states: Tensor | None

    @property
    def dtype(self) -> torch.dtype:
        return self.program.score.dtype

    @property
    def group(self) -> int:
        return self.query.shape[1] // self.key.shape[1]

    @property
    def fusable(self) -> bool:
        additive = as_scale_and_bias(self.program.score) is not None and self.program.weight is None
        return additive and self.query.is_cpu and self.key.shape[3] == self.value.shape[3]

    def bands(self) -> Iterator[Band]:
        shape = (*self.query.shape[:3], self.key.shape[2])
        box = Box.whole(shape, self.captures, self.sizes, self.query.device)
        return bands(self.program.score, box, self.states, 64 if shape[3] <= 1024 else 128)

    def key_index(self, box: Box) -> tuple[slice, slice]:
        batch, heads = box.slices[:2]
        return batch, slice(heads.start // self.group, -(-heads.stop // self.group))

    def operands(self, band: Band) -> Result:
        """The band's queries, keys and values, in the score's dtype."""
        lead, runs = self.key_index(band.box), band.runs()

        def gather(x: Tensor) -> Tensor:
            parts = [x[(*lead, run)] for run in runs]
            return torch.cat(parts, 2) if len(parts) > 1 else parts[0]

        found = (self.query[band.box.slices[:3]], gather(self.key), gather(self.value))
        query, key, value = (dense_rows(x.to(self.dtype)) for x in found)
        return query, key, value

    def whole_rows(self, box: Box) -> Band:
        return Band(box, [Piece(slice(0, self.key.shape[2]), False)])


def dense_rows(x: Tensor) -> Tensor:
    """The fused kernel assumes unit stride along a row, and rows that don't overlap."""
    return (
        x
        if x.stride(3) == 1 and x.stride(2) >= x.shape[3]
        else x.clone(memory_format=torch.contiguous_format)
    )


@functools.lru_cache(1024)
def as_scale_and_bias(score: Expr) -> tuple[float, Expr, Expr] | None:
    """The score as scale * product + bias: (scale, bias in full tiles, bias in the others)."""
    inner, zero = masking_of(score).inner, {E.score(score.dtype): E.const(0.0, score.dtype)}
    scale = slope(inner)
    if scale is None or not 0 < scale < math.inf:
        return None
    return scale, E.substitute(inner, zero), E.substitute(score, zero)


def _bias_of(site: Site, band: Band) -> tuple[float, Tensor | None]:
    additive = as_scale_and_bias(site.program.score)
    assert additive is not None
    scale, inner, masked = additive
    if all(full for _, full in band.pieces) and inner.is_const and inner.value == 0:
        return scale, None
    parts = [
        evaluate(inner if full else masked, band.box.along(3, keys)) for keys, full in band.pieces
    ]
    lead = [max(sizes) for sizes in zip(*(part.shape[:3] for part in parts))]
    parts = [
        part.expand(*lead, keys.stop - keys.start) for part, (keys, _) in zip(parts, band.pieces)
    ]
    return scale, torch.cat(parts, 3) if len(parts) > 1 else parts[0].contiguous()


def blocks(site: Site, band: Band) -> Iterator[Band]:
    """The band in parts of whole groups of heads, small enough to stay in cache."""
    entries, heads, rows, _ = band.box.slices
    budget = _CACHED_SCORES if site.query.is_cpu else _CACHED_SCORES << 6
    per_row = site.group * max(band.width, 1)
    row_step = min(max(budget // per_row, 64), rows.stop - rows.start)
    groups = max(1, budget // (per_row * row_step))
    threads = torch.get_num_threads() if site.group == 1 else 1
    head_step = -(-groups // threads) * threads * site.group  # each thread gets whole matrices
    steps = (max(1, head_step // (heads.stop - heads.start)), head_step, row_step)
    for b in _cut(entries, steps[0]):
        for h in _cut(heads, steps[1]):
            for q in _cut(rows, steps[2]):
                yield band._replace(box=band.box._replace(slices=(b, h, q, band.box.slices[3])))


def _cut(whole: slice, step: int) -> Iterator[slice]:
    return (slice(i, min(i + step, whole.stop)) for i in range(whole.start, whole.stop, step))


def grouped(x: Tensor, like: Tensor) -> Tensor:
    """Fold the heads that share `like`'s keys into rows."""
    return x.reshape(*like.shape[:2], -1, x.shape[3])


def over_pieces(root: Expr, band: Band) -> Tensor:
    parts = [evaluate(root, band.box.along(3, run)) for run in band.runs()]
    return torch.cat(parts, 3) if len(parts) > 1 and "k" in root.reads else parts[0]


def logits(site: Site, band: Band, products: Tensor) -> Tensor:
    """Overwrites `products`."""
    score, inner = site.program.score, masking_of(site.program.score).inner
    for (keys, full), columns in band.columns():
        part = products[..., columns]
        result = evaluate(
            inner if full else score, band.box.along(3, keys), consume=True, score=part
        )
        if result is not part:
            part.copy_(result)
    return products


def products_of(query: Tensor, key: Tensor) -> Tensor:
    return (grouped(query, key) @ key.mT).view(*query.shape[:3], key.shape[2])


def _attend_by_matmuls(site: Site, band: Band, results: Result) -> None:
    for block in blocks(site, band):
        query, key, value = site.operands(block)
        scores = logits(site, block, products_of(query, key))
        m = scores.amax(3, keepdim=True)
        weights = scores.sub_(m.nan_to_num(math.nan, math.inf, 0.0)).exp_()
        l = weights.sum(3, keepdim=True)
        if site.program.weight:
            weights *= over_pieces(site.program.weight, block)
        out = (grouped(weights, value) @ value).view(*query.shape[:3], value.shape[3])
        out /= l if site.program.nan_rows else l.where(l != 0, 1.0)
        for result, found in zip(results, (out, m[..., 0], l[..., 0])):
            result[block.box.slices[:3]] = found


def _attend_fused(site: Site, band: Band, results: Result) -> None:
    """Rows that this may get wrong are left with an `m` of NaN."""
    query, key, value = site.operands(band)
    scale, bias = _bias_of(site, band)
    shape = query.shape
    folded = bias
    if site.group > 1 and (shape[2] < 32 or bias is None):
        query = grouped(query, key)
        if bias is not None and bias.shape[1:3] != (1, 1):
            folded = grouped(
                bias.expand(-1, *shape[1:3], -1), bias.expand(-1, *shape[1:3], -1)[:, :: site.group]
            )
    out, lse = _fused(query, key, value, attn_mask=folded, scale=scale)
    lse = lse.reshape(shape[:3])
    if bias is not None:  # it gives an all -inf row an lse of 0
        lse = lse.where(bias.amax(3) > _SURELY_ALIVE, math.nan)
    index = band.box.slices[:3]
    results[0][index], results[1][index] = out.reshape(shape), lse


def flagged_boxes(flags: Tensor, box: Box) -> Iterator[Box]:
    """Boxes that cover the flagged rows of `flags`, [batch, heads, rows]."""
    for b in flags.flatten(1).any(1).nonzero()[:, 0].tolist():
        rows = flags[b].any(0).nonzero()[:, 0]
        runs = rows.tensor_split(((rows.diff() > 16).nonzero()[:, 0] + 1).tolist())
        for run in runs:
            yield box.along(0, slice(b, b + 1)).along(2, slice(int(run[0]), int(run[-1]) + 1))


def _attend_dead(site: Site, box: Box, results: Result) -> None:
    """Attend over all keys. Under a fill so large that it swallows any score, rows that are
    masked alike have one result, and it needs no products."""
    additive = as_scale_and_bias(site.program.score)
    if additive and not site.program.weight:
        band = site.whole_rows(box)
        for rows in _cut(box.slices[2], max(1, 8 * _CACHED_SCORES // band.width)):
            part = band._replace(box=box.along(2, rows))
            bias = evaluate(additive[2], part.box)
            swallowed = bias.amax() < -(torch.finfo(site.dtype).max ** 0.75)
            if swallowed and torch.equal(bias, bias[:, :, :1].expand_as(bias)):
                first = part.box.along(2, slice(rows.start, rows.start + 1))
                _attend_by_matmuls(site, band._replace(box=first), results)
                for result in results:
                    result[part.box.slices[:3]] = result[first.slices[:3]].clone()
            else:
                _attend_by_matmuls(site, part, results)
    else:
        _attend_by_matmuls(site, site.whole_rows(box), results)


def attention(site: Site, sinks: Tensor | None, exact_state: bool, results: Result) -> None:
    """Without `exact_state`, only m + log(l) is meaningful."""
    out, m, l = results
    if not m.numel() or not site.key.shape[2]:
        out.zero_(), m.fill_(-math.inf), l.zero_()
    else:
        _attend(site, site.fusable and not exact_state, results)
    if sinks is not None:
        merged = torch.maximum(m, sinks.to(m.dtype))
        base = merged.nan_to_num(math.nan, math.inf, 0.0)
        kept = l * (m - base).exp()
        l.copy_(kept + (sinks - base).exp())
        m.copy_(merged)
        out.copy_(torch.where(kept[..., None] == 0, 0.0, out * (kept / l)[..., None]))


def _attend(site: Site, fused: bool, results: Result) -> None:
    out, m, l = results
    l.fill_(1.0)
    for band in site.bands():
        if band.pieces:
            (_attend_fused if fused else _attend_by_matmuls)(site, band, results)
        else:
            index = band.box.slices[:3]
            out[index], m[index], l[index] = (
                math.nan if site.program.nan_rows else 0.0,
                -math.inf,
                0.0,
            )
    masking = masking_of(site.program.score)
    if site.query.is_cpu and (fused or masking.dead_below > -math.inf):
        suspect = m.isnan() if masking.dead_below == -math.inf else ~(m > masking.dead_below)
        if suspect.any():
            for box in flagged_boxes(suspect, band.box):
                _attend_dead(site, box, results)
