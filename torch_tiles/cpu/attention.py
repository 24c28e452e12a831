"""Attention's forward, block by block over the visible keys."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from torch_tiles.cpu import blocks
from torch_tiles.cpu.bands import Band
from torch_tiles.cpu.blocks import Parts, Site, unfolded
from torch_tiles.score.evaluate import Box, evaluate
from torch_tiles.score.masking import as_scale_and_bias, masking_of, split_factor
from torch_tiles.score.spans import key_span

_SHORT_CAUSAL = 1536  # up to here, its coarse skipping costs less than our bookkeeping
Result = tuple[Tensor, Tensor, Tensor]  # output, m, l
_fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


def attention(site: Site, sinks: Tensor | None, exact_state: bool, results: Result) -> None:
    """Without `exact_state`, m is some shift of the logits, and need not be their maximum."""
    out, m, l = results
    if not m.numel() or not site.key.shape[2]:
        _leave_empty(results, (), 0.0)
    elif not exact_state and _suits_fused_kernel(site):
        _attend_fused(site, results)
    else:
        _attend(site, results)
    if sinks is not None:
        merged = torch.maximum(m, sinks.to(m.dtype))
        base = merged.nan_to_num(math.nan, math.inf, 0.0)
        kept = l * (m - base).exp()
        l.copy_(kept + (sinks - base).exp())
        m.copy_(merged)
        out.mul_((kept / l)[..., None])
        if not out.is_cpu or (kept == 0).any():
            out.masked_fill_(kept[..., None] == 0, 0.0)


def _suits_fused_kernel(site: Site) -> bool:
    """ATen's is the faster with little to skip. It assumes dense rows that don't overlap."""
    size = site.query.shape[3]
    dense = all(x.shape[3] == size <= x.stride(2) and x.stride(3) == 1 for x in site[:3])
    plain = site.is_only_scaled and site.program.weight is None
    if not (plain and dense and size > 0 and site.query.is_cpu):
        return False
    span = key_span(site.program.score)
    if not masking_of(site.program.score).hides:
        return True
    if not span or span.start or not span.stop or not 32 <= site.query.shape[2] <= _SHORT_CAUSAL:
        return False
    return bool((evaluate(span.stop, site.box) == site.box.positions(2) + 1).all())


def _attend_fused(site: Site, results: Result) -> None:
    query, key, value = site[:3]
    if query.shape[2] < 32:  # so that each group of heads reads its keys once
        query = query.reshape(*key.shape[:2], -1, key.shape[3])
    masking = masking_of(site.program.score)
    scale = split_factor(masking.inner)[1]
    for result, found in zip(results, _fused(query, key, value, 0.0, masking.hides, scale=scale)):
        result.copy_(found.reshape(result.shape))
    results[2].fill_(1.0)


def _leave_empty(results: Result, index: tuple[slice, ...], output: float) -> None:
    for result, value in zip(results, (output, -math.inf, 0.0)):
        result[index].fill_(value)


def _attend(site: Site, results: Result) -> None:
    m = results[1]
    for block in list(site.blocks()):
        if block.pieces:
            _attend_block(site, block, site.parts, results)
        else:
            _leave_empty(results, block.box.slices[:3], math.nan if site.program.nan_rows else 0.0)
    if site.query.is_cpu:
        dead_below = masking_of(site.program.score).dead_below
        doubtful = m.isnan() if dead_below == -math.inf else ~(m > dead_below)
        for box in blocks.flagged_boxes(doubtful, site.box) if doubtful.any() else ():
            _attend_over_all_keys(site, box, results)


def _attend_block(site: Site, block: Band, parts: Parts | None, results: Result) -> None:
    out, m, l = (result[block.box.slices[:3]] for result in results)
    query = site.by_rows(site.query, block)
    logits = blocks.logits_of(site, block, query, site.by_keys(site.key, block), parts)
    shift = m.copy_(logits.amax(3)).nan_to_num(math.nan, math.inf, 0.0)[..., None]
    weights = blocks.exponentiate(logits, shift)
    total = torch.sum(weights, 3, out=l)
    if (weight := blocks.weight_of(site, block)) is not None:
        weights *= weight
    acc = torch.bmm(weights.view(*query.shape[:2], -1), site.by_keys(site.value, block))
    divisor = total if site.program.nan_rows else total.clamp(min=torch.finfo(l.dtype).tiny)
    out.copy_(unfolded(acc, block).div_(divisor[..., None]))


def _attend_over_all_keys(site: Site, box: Box, results: Result) -> None:
    additive = None if site.program.weight else as_scale_and_bias(site.program.score)
    for rows in blocks.steps(box.slices[2], max(1, (1 << 21) // site.key.shape[2])):
        part = first = box.along(2, rows)
        # Rows of one fill so large that it swallows any score are all alike.
        if additive and _is_one_vast_fill(evaluate(additive[2], part)):
            first = box.along(2, slice(rows.start, rows.start + 1))
        for block in site.blocks_over_all_keys(first):
            _attend_block(site, block, None, results)
        for result in results if first is not part else ():
            result[part.slices[:3]] = result[first.slices[:3]].clone()


def _is_one_vast_fill(bias: Tensor) -> bool:
    lowest, highest = bias.aminmax()
    return bool(lowest == highest < -(torch.finfo(bias.dtype).max ** 0.75))
