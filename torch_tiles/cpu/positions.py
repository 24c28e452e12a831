"""Positions that arrive as a tensor mostly count up, and then their masks repeat in each band."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from torch_tiles.cpu.blocks import Site
from torch_tiles.score import expr as E
from torch_tiles.score.evaluate import evaluate
from torch_tiles.score.expr import Expr
from torch_tiles.score.program import Program
from torch_tiles.score.tile_states import TILE

_FEWEST_ROWS = 4 * TILE


def with_counted_positions(site: Site) -> Site:
    """The site, with an axis plus a size for each load that now holds just that."""
    loads = _loads_along_one_axis(site.program)
    if not loads or not site.query.is_cpu or site.query.shape[2] < _FEWEST_ROWS:
        return site
    box, sizes, counted = site.box, list(site.sizes), []
    for load, axis in loads:
        if (start := _start(evaluate(load, box), box.positions(axis))) is not None:
            counted.append((load, E.AXES[axis] + E.size(len(sizes))))
            sizes.append(start)
    if not counted:
        return site
    # The tile map goes too: another program may tell masks from biases differently.
    return site._replace(program=_replaced(site.program, tuple(counted)), sizes=sizes, states=None)


@functools.lru_cache(1024)
def _loads_along_one_axis(program: Program) -> list[tuple[Expr, int]]:
    return [
        (e, axis)
        for e in E.walk(program.score)
        for axis in (2, 3)
        if e.op == "load" and e.dtype == torch.int64
        and {i for i in e.args if not i.is_const} - {E.B} == {E.AXES[axis]}
    ]  # fmt: skip


def _start(values: Tensor, steps: Tensor) -> int | None:
    if not values.numel():
        return None
    lowest, highest = map(int, (values - steps).aminmax())
    return lowest if lowest == highest and 0 <= lowest < E.MAX_INDEX else None


@functools.lru_cache(1024)
def _replaced(program: Program, loads: tuple[tuple[Expr, Expr], ...]) -> Program:
    return program._replace(score=E.substitute(program.score, dict(loads)))
