"""Attention's backward band by band, on matmuls.

ATen's fused backward is barely faster, and works from m + log(l), which is too coarse.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tiles.cpu import attention as forward
from torch_tiles.cpu.attention import Site, grouped
from torch_tiles.cpu.bands import Band
from torch_tiles.score import expr as E
from torch_tiles.score.derivative import gradients, learned_table, varies_along
from torch_tiles.score.evaluate import Box, evaluate, lag_window
from torch_tiles.score.expr import Expr
from torch_tiles.score.masking import masking_of


class Rows(NamedTuple):
    """What is known of each row. An infinite `m` takes the row out."""

    d_out: Tensor
    m: Tensor
    l: Tensor
    delta: Tensor

    def only(self, wanted: Tensor) -> Rows:
        m, delta = self.m.where(wanted, math.inf), self.delta.where(wanted, 0.0)
        return self._replace(m=m, l=self.l.where(wanted, 1.0), delta=delta)


class Sums(NamedTuple):
    query: Tensor | None
    key: Tensor | None
    value: Tensor | None
    tables: dict[Expr, Tensor]


def attention_backward(
    site: Site, d_out: Tensor, d_l: Tensor | None, results: forward.Result, sums: Sums
) -> None:
    """Adds into `sums`, which are in the score's dtype."""
    out, m, l = results
    if not m.numel() or not site.key.shape[2]:
        return
    d_out, out = (x.to(site.dtype) for x in (d_out, out))
    delta = torch.linalg.vecdot(d_out, out)
    rows = Rows(d_out, m, l, delta if d_l is None else delta - d_l * l)
    if not site.program.nan_rows:
        rows = rows.only(l != 0)
    dead = (rows.m <= masking_of(site.program.score).dead_below) & site.query.is_cpu
    any_dead = site.query.is_cpu and bool(dead.any())
    live = rows.only(~dead) if any_dead else rows
    for band in site.bands():
        if band.pieces:
            _add_band(site, band, live, sums)
    if any_dead:
        rows = rows.only(dead)
        for box in forward.flagged_boxes(dead, band.box):
            _add_band(site, site.whole_rows(box), rows, sums)


def _add_along_keys(site: Site, band: Band, total: Tensor | None, part: Tensor) -> None:
    runs = band.runs()
    if total is not None:
        for run, piece in zip(runs, part.split([run.stop - run.start for run in runs], 2)):
            total[(*site.key_index(band.box), run)].add_(piece)


def _add_band(site: Site, band: Band, rows: Rows, sums: Sums) -> None:
    score, inner = site.program.score, masking_of(site.program.score).inner
    leaves = (E.score(site.dtype), *sums.tables)
    for block in forward.blocks(site, band):
        index = block.box.slices[:3]
        query, key, value = site.operands(block)
        d_out = rows.d_out[index]
        m, l, delta = (x[index][..., None] for x in rows[1:])
        products = forward.products_of(query, key)
        reread = any("score" in g.reads for g in gradients(score, leaves))
        weights = forward.logits(site, block, products.clone() if reread else products)
        weights.sub_(m).exp_().div_(l)
        weight = forward.over_pieces(site.program.weight, block) if site.program.weight else None
        d_scores = forward.products_of(d_out, value)
        d_scores = (d_scores if weight is None else d_scores.mul_(weight)).sub_(delta).mul_(weights)
        if sums.value is not None:
            weights = weights if weight is None else weights.mul_(weight)
            _add_along_keys(site, block, sums.value, grouped(weights, key).mT @ grouped(d_out, key))
        for (keys, full), columns in block.columns():
            box, part = block.box.along(3, keys), d_scores[..., columns]
            d_product, *d_tables = gradients(inner if full else score, leaves)
            given: dict[str, Any] = {"score": products[..., columns], "upstream": part}
            for (table, total), d_table in zip(sums.tables.items(), d_tables):
                _add_to_table(table, total, evaluate(d_table, box, **given).expand_as(part), box)
            result = evaluate(d_product, box, consume=True, **given)
            if result is not part:
                part.copy_(result)
        if sums.query is not None:
            sums.query[index].add_((grouped(d_scores, key) @ key).view(query.shape))
        if sums.key is not None:
            _add_along_keys(site, block, sums.key, grouped(d_scores, key).mT @ grouped(query, key))


def _add_to_table(table: Expr, total: Tensor, gradient: Tensor, box: Box) -> None:
    index = [slice(0, 1) if i.is_const else part for i, part in zip(table.args, box.slices)]
    if varies_along(table) == "lag":
        index[3] = lag_window(table.args[3], box)
        height, width = gradient.shape[2:]
        gradient = gradient.sum_to_size(*total[tuple(index)].shape[:2], height, width)
        # Read with rows one shorter than they are stored, diagonals become columns.
        padded = torch.nn.functional.pad(gradient.flip(2), (0, height)).flatten(2)
        gradient = padded[..., :-height].unflatten(2, (height, height + width - 1))
    part = total[tuple(index)]
    part.add_(gradient.sum_to_size(part.shape))


def tables_of(site: Site, learned: Sequence[int], totals: Sequence[Tensor]) -> dict[Expr, Tensor]:
    return {learned_table(site.program.score, slot): t for slot, t in zip(learned, totals)}
