"""Attention's backward, block by block over the visible keys.

ATen's fused backward is no faster, and works from m + log(l), which is too coarse.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tiles.cpu import blocks, turns
from torch_tiles.cpu.bands import Band
from torch_tiles.cpu.blocks import Parts, Site
from torch_tiles.cpu.products import product
from torch_tiles.cpu.turns import Turn, unfolded
from torch_tiles.score import expr as E
from torch_tiles.score.derivative import gradients, learned_table, varies_along
from torch_tiles.score.evaluate import Box, evaluate, lag_window
from torch_tiles.score.expr import Expr
from torch_tiles.score.masking import masking_of, split_factor


class Rows(NamedTuple):
    """Each row's terms. Weights stay unnormalised, which spares each score a pass."""

    shift: Tensor
    normaliser: Tensor
    d_out: Tensor  # normalised
    pull: Tensor  # is written
    d_lse: Tensor | None = None


class Sums(NamedTuple):
    query: Tensor | None
    key: Tensor | None
    value: Tensor | None
    tables: dict[Expr, Tensor]


def attention_backward(
    site: Site, d_out: Tensor, d_l: Tensor | None, m: Tensor, l: Tensor, sums: Sums
) -> Tensor:
    """Adds into `sums`, which are in the score's dtype, and returns the rows' pulls."""
    if not m.numel() or not site.key.shape[2]:
        return torch.zeros_like(m)
    site = site._replace(backward=True)

    def terms(wanted: Tensor) -> Rows:
        factor, shift = l.reciprocal().where(wanted, 0.0), m.where(wanted, math.inf)[..., None]
        d_lse = None if d_l is None else (d_l * l)[..., None]
        return Rows(
            shift, factor[..., None], d_out * factor[..., None], torch.zeros_like(shift), d_lse
        )

    counted = torch.ones_like(m, dtype=torch.bool) if site.program.nan_rows else l != 0
    dead = (m <= masking_of(site.program.score).dead_below) | l.isnan()  # reach hidden keys too
    dead &= counted & site.query.is_cpu
    rows = terms(counted & ~dead)
    for band in site.bands():
        for block in site.cut(band) if band.pieces else ():
            _add_block(site, block, site.parts, rows, sums)
    pull = rows.pull
    if site.query.is_cpu and dead.any():
        rows = terms(dead)
        for box in blocks.flagged_boxes(dead, site.box):
            for block in site.blocks_over_all_keys(box):
                _add_block(site, block, None, rows, sums)
        pull = rows.pull.where(dead[..., None], pull)
    return pull[..., 0]


def _add_along_keys(site: Site, block: Band, total: Tensor, part: Tensor) -> None:
    for keys, columns in block.placed(block.runs()):
        target = total[(*site.key_index(block.box), keys)]
        target.add_(part[:, columns].view(target.shape))


def _add_block(site: Site, block: Band, parts: Parts | None, rows: Rows, sums: Sums) -> None:
    for turn in turns.turns_of(site, block, parts, *(x for x in rows if x is not None)):
        _add_turn(site, turn, parts, sums)


def _add_turn(site: Site, turn: Turn, parts: Parts | None, sums: Sums) -> None:
    block, way, query, key, value, weight = turn[:6]
    rows, score = Rows(*turn.rows), site.program.score
    d_out = rows.d_out.reshape(*query.shape[:2], -1)
    weights = turns.exponentiate(turns.logits_of(site, turn, parts), rows.shift)
    d_scores = product(d_out, value.mT, way=way)
    upstream = unfolded(d_scores, block)
    (upstream if weight is None else upstream.mul_(weight)).mul_(weights)
    # Summed from these very terms, not from the output, so that it cancels against them.
    delta = turns.over_keys(torch.sum, upstream, turn, rows.pull)
    if parts and delta.isnan().any():  # perhaps from a hidden key, under a mask that was added
        return _add_turn(site, turn._replace(biases=[]), None, sums)
    delta = delta if rows.d_lse is None else delta - rows.d_lse
    upstream.addcmul_(weights, delta * rows.normaliser, value=-1)
    if sums.value is not None:
        weights = (weights if weight is None else weights.mul_(weight)).view(d_scores.shape)
        _add_along_keys(site, block, sums.value, product(weights.mT, d_out, way=way))

    # A hidden key has no weight, so its upstream is zero whatever the mask's derivative.
    root = score if parts is None else masking_of(score).inner
    d_product, *d_tables = found = gradients(root, (E.score(site.dtype), *sums.tables))
    reads_score = any("score" in gradient.reads for gradient in found)
    given = {"score": unfolded(product(query, key.mT, way=way), block)} if reads_score else {}
    for keys, columns in block.placed(block.runs()):
        box = block.box.along(3, keys)
        leaves = {name: x[..., columns] for name, x in {"upstream": upstream, **given}.items()}
        for (table, total), d_table in zip(sums.tables.items(), d_tables):
            gradient = evaluate(d_table, box, consume="", **leaves).expand_as(leaves["upstream"])
            _add_to_table(table, total, gradient, box)
    d_product, factor = split_factor(d_product)
    turns.apply_in_place(d_product, block, upstream, "upstream", **given)
    if sums.query is not None:
        d_query = product(d_scores, key, factor, way)
        sums.query[block.box.slices[:3]].add_(unfolded(d_query, block))
    if sums.key is not None:
        _add_along_keys(site, block, sums.key, product(d_scores.mT, query, factor, way))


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
