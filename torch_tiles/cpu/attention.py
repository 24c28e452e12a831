"""Attention's forward, block by block over the visible keys."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from torch_tiles.cpu import blocks, fused, turns
from torch_tiles.cpu.bands import Band
from torch_tiles.cpu.blocks import Parts, Result, Site
from torch_tiles.cpu.products import product
from torch_tiles.score.evaluate import Box, evaluate
from torch_tiles.score.masking import as_scale_and_bias, masking_of


def attention(site: Site, sinks: Tensor | None, exact_state: bool, results: Result) -> None:
    """Without `exact_state`, m is some shift of the logits, and need not be their maximum."""
    if not results[1].numel() or not site.key.shape[2]:
        _leave_empty(results, (), 0.0)
    else:
        _attend(site, not exact_state and fused.takes(site), results)
        if site.query.is_cpu:
            _mend_doubtful_rows(site, results)
    if sinks is not None:
        _add_sinks(sinks, site.program.nan_rows, results)


def _leave_empty(results: Result, index: tuple[slice, ...], output: float) -> None:
    for result, value in zip(results, (output, -math.inf, 0.0)):
        result[index].fill_(value)


def _attend(site: Site, may_fuse: bool, results: Result) -> None:
    if may_fuse and fused.attend_causal(site, results):
        return
    for band in site.bands():
        if not band.pieces:
            _leave_empty(results, band.box.slices[:3], math.nan if site.program.nan_rows else 0.0)
        elif not (may_fuse and fused.attend_band(site, band, results)):
            for block in site.cut(band):
                _attend_block(site, block, site.parts, results)


def _mend_doubtful_rows(site: Site, results: Result) -> None:
    """Dead rows need the keys that were skipped, and an added mask lets a hidden NaN through."""
    floor = max(masking_of(site.program.score).dead_below, torch.finfo(site.dtype).min / 2)
    m = results[1]
    if not m.min().item() > floor:
        for box in blocks.flagged_boxes(~(m > floor), site.box):
            _attend_over_all_keys(site, box, results)


def _add_sinks(sinks: Tensor, nan_rows: bool, results: Result) -> None:
    out, m, l = results
    merged = torch.maximum(m, sinks.to(m.dtype))
    base = merged.nan_to_num(math.nan, math.inf, 0.0)
    kept = l * (m - base).exp()
    l.copy_(kept + (sinks - base).exp())
    m.copy_(merged)
    if not out.is_cpu or (kept == 0).any():
        out.masked_fill_(kept[..., None] == 0, 0.0)
    out.mul_((kept / (l if nan_rows else l.masked_fill(l == 0, 1.0)))[..., None])


def _attend_block(site: Site, block: Band, parts: Parts | None, results: Result) -> None:
    per_row = results[0], results[1][..., None], results[2][..., None]
    for turn in turns.turns_of(site, block, parts, *per_row):
        out, m, l = turn.rows
        logits = turns.logits_of(site, turn, parts)
        shift = turns.over_keys(torch.amax, logits, turn, m).nan_to_num(math.nan, math.inf, 0.0)
        weights = turns.exponentiate(logits, shift)
        total = turns.over_keys(torch.sum, weights, turn, l)
        if turn.weight is not None:
            weights *= turn.weight
        acc = product(weights.view(*turn.query.shape[:2], -1), turn.value, way=turn.way)
        divisor = total if site.program.nan_rows else total.clamp(min=torch.finfo(l.dtype).tiny)
        torch.div(acc.view(out.shape), divisor, out=out)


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
