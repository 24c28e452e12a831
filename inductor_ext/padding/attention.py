"""Attention over packed rows, read in place: one long sequence, in which each query sees the span
of keys that its own batch entry has."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from inductor_ext.match.reader import Step, Value
from inductor_ext.padding import masks
from inductor_ext.padding.packing import Packing, along_all_rows
from inductor_ext.padding.places import Place
from torch_tiles.score import expr as E
from torch_tiles.score import variants
from torch_tiles.score.expr import Expr
from torch_tiles.score.masking import masking_of
from torch_tiles.score.program import parse
from torch_tiles.score.spans import solve
from torch_tiles.score.tile_states import state_of

Side = tuple[Packing, Place]


def can_pack(step: Step) -> bool:
    """Not if something is read for each pair: packed, there would be more pairs to look at."""
    program = parse(step.args["program"])
    whole = (*E.LOADS, "lag", "tile_min", "tile_max")
    parts = E.walk(*program.roots, state_of(program.score))
    return not any(e.op in whole and e.is_square for e in parts)


class PackedProgram:
    """A step's score program, with all that reads a position turned into a table of packed rows."""

    def __init__(
        self,
        step: Step,
        queries: Side,
        keys: Side,
        fetch: Callable[[Value], Tensor],
        canonical: Callable[[Value], Value],
        shared: Callable[[Any, Callable[[], Tensor]], Tensor],
    ) -> None:
        self._step, self._queries, self._keys = step, queries, keys
        self._fetch, self._canonical, self._shared = fetch, canonical, shared
        self._translate = functools.cache(self._translate_once)
        self.captures: list[Tensor] = []
        score, weight, *_ = program = parse(step.args["program"])
        start, stop = (self._first_key_from(limit) for limit in self._span(score))
        score = variants.hide(self._translate(score), (start <= E.K) & (stop > E.K))
        self.program = program._replace(score=score, weight=weight and self._translate(weight))

    def _span(self, score: Expr) -> tuple[Expr, Expr]:
        """Limits on a query's keys. Under a finite fill it may have to read those outside too."""
        masking, visible = masking_of(score), E.TRUE
        for part in masks.conjuncts(masking.visible) if masking.dead_below == -math.inf else ():
            if "h" not in part.reads and solve(part, E.K):
                visible &= part
        return solve(visible, E.K).limits()  # type: ignore[union-attr]

    def _first_key_from(self, position: Expr) -> Expr:
        """For each query, the first packed key of its batch entry at or after this position."""
        table = masks.Table(position, self._step, self._canonical)
        batch, _, _, length = table.full_shape

        def make() -> Tensor:
            entries = torch.arange(batch, device=table.device).view(-1, 1, 1, 1)
            rows = self._packed(entries * length + table.compute(self._fetch).clamp(0, length), 2)
            return self._keys[0].before[rows].to(torch.int32)

        found = self._shared((table, *map(id, self._queries[0] + self._keys[0])), make)
        return E.cast(self._load(found, [E.ZERO, E.ZERO, E.Q, E.ZERO]), torch.int64)

    def _packed(self, table: Tensor, dim: int) -> Tensor:
        """Of a table that runs along the queries (2) or the keys (3)."""
        packing, place = self._queries if dim == 2 else self._keys
        batch, length = place.rows.shape
        whole = along_all_rows(table.transpose(2, dim), place, (batch, 1, length, 1))
        return packing.pack(whole, place).transpose(2, dim)

    def _load(self, x: Tensor, index: list[Expr], op: str = "load") -> Expr:
        self.captures.append(x)
        return E.load(len(self.captures) - 1, index, x.dtype, op)

    def _translate_once(self, e: Expr) -> Expr:
        if e.reads.isdisjoint("bqk") and e.op in E.LOADS:
            capture = self._fetch(self._step.args["captures"][e.value])
            return self._load(capture, [*map(self._translate, e.args)], e.op)
        # Floats keep their arithmetic, since that shows which of them are fills.
        is_whole = e.op in E.LOADS or not e.dtype.is_floating_point
        if e.reads.isdisjoint("bqk") or e.is_square or "score" in e.reads or not is_whole:
            return E.rebuild(e, tuple(map(self._translate, e.args)))
        table, dim = masks.Table(e, self._step, self._canonical), 3 if "k" in e.reads else 2
        packing = (self._keys if dim == 3 else self._queries)[0]
        found = self._shared(
            (table, dim, *map(id, packing)), lambda: self._packed(table.compute(self._fetch), dim)
        )
        index = [E.ZERO, E.H if "h" in e.reads else E.ZERO, E.ZERO, E.ZERO]
        index[dim] = E.AXES[dim]
        return self._load(found, index, "table" if e.op == "table" else "load")
