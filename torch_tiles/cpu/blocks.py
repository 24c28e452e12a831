"""A call's operands, and how its bands are cut into blocks that stay in cache."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tiles.cpu import bands, products
from torch_tiles.cpu.bands import Band, Piece
from torch_tiles.cpu.products import Way
from torch_tiles.score import expr as E
from torch_tiles.score.evaluate import Box
from torch_tiles.score.expr import Expr
from torch_tiles.score.masking import as_scale_and_bias, masking_of, slope
from torch_tiles.score.program import Program
from torch_tiles.score.tile_states import TILE

_BLOCK_SCORES = 1 << 22
_ROWS_PER_COPY = 124  # sets what a convolution's copy of the keys costs against wasted scores

Result = tuple[Tensor, Tensor, Tensor]  # output, m, l


class Parts(NamedTuple):
    """A score as body(scale * product) + bias. Adding a mask is far faster than selecting by it,
    but wrong for dead rows and hidden NaNs."""

    scale: float
    body: Expr | None
    full_bias: Expr
    partial_bias: Expr


@functools.lru_cache(1024)
def parts_of(score: Expr) -> Parts | None:
    masking, zero = masking_of(score), E.const(0.0, score.dtype)
    if additive := as_scale_and_bias(score):
        scale, full, partial = additive
        if slope(score) is None and masking.dead_below > -math.inf:
            shown = full if masking.visible is masking.unmasked else partial
            partial = E.where(masking.visible, shown, -math.inf)  # no score may lift this fill
        return Parts(scale, None, full, partial)
    if masking.visible is not masking.unmasked:
        return None
    return Parts(1.0, masking.inner, zero, E.where(masking.visible, zero, -math.inf))


def is_zero(e: Expr) -> bool:
    return e.is_const and e.value == 0


class Site(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    program: Program
    captures: Sequence[Tensor]
    sizes: Sequence[int]
    states: Tensor | None
    backward: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return self.program.score.dtype

    @property
    def group(self) -> int:
        return self.query.shape[1] // self.key.shape[1]

    @property
    def box(self) -> Box:
        shape = (*self.query.shape[:3], self.key.shape[2])
        box = Box.whole(shape, self.captures, self.sizes, self.query.device)
        return box._replace(remembers=self.query.is_cpu)

    @property
    def is_little(self) -> bool:
        return bands.is_little(self.query.shape, self.key.shape[2])

    @property
    def parts(self) -> Parts | None:
        """The fast form, if rows that it gets wrong can be looked for afterwards."""
        return parts_of(self.program.score) if self.query.is_cpu else None

    def _matrices(self, rows: int, keys: int, count: int = 0) -> tuple[int, int, int, int]:
        # Interleaved results of grouped heads could not be viewed head by head: none may be joined.
        joined = (count or self.query.shape[1]) if self.group == 1 else 0
        return joined, self.group * rows, self.query.shape[3], keys

    def way_for(self, rows: int, keys: int, count: int = 0) -> Way:
        """How a band this large is multiplied, over `count` heads or all."""
        if not self.query.is_cpu:
            return Way.BATCHED
        sizes = self._matrices(rows, keys, count)
        if self.backward and products.go_alone(self.dtype, *sizes[1:]):
            return Way.ALONE  # a convolution can't take its transposed products
        return products.way_for(self.dtype, *sizes)

    def way_of(self, block: Band) -> Way:
        entries, heads, rows = (part.stop - part.start for part in block.box.slices[:3])
        way = self.way_for(rows, block.width, entries * heads)
        return Way.BATCHED if way is Way.ALONE and entries > 1 else way

    def outruns_fused(self, rows: int, keys: int) -> bool:
        return products.outruns_fused(self.dtype, len(self.query), *self._matrices(rows, keys))

    def bands(self) -> list[Band]:
        return bands.find(self.program.score, self.box, self.states, self.is_little, self._height)

    def _height(self, keys: int, edges: float) -> int:
        """Taller bands multiply faster, but at each edge see keys that only some rows need."""
        balanced = min(math.isqrt(int(_ROWS_PER_COPY * keys / edges)) // TILE * TILE, products.ROWS)
        if balanced > TILE and self.way_for(balanced, keys) is Way.GROUPED:
            return balanced
        for rows in (products.ROWS, products.ROWS // 2):
            fits = self.group * rows <= products.ROWS and keys >= 3 * rows
            if fits and self.way_for(rows, keys) is Way.ALONE:
                return rows
        return TILE if keys <= 3 * TILE else 2 * TILE

    def blocks_over_all_keys(self, box: Box) -> Iterator[Band]:
        return self.cut(Band(box, [Piece(slice(0, self.key.shape[2]), False)]))

    def cut(self, band: Band) -> Iterator[Band]:
        """Into blocks."""
        entries, heads, rows, keys = band.box.slices
        budget = _BLOCK_SCORES if self.query.is_cpu else _BLOCK_SCORES << 4
        per_row = self.group * max(band.width, 1)
        tall = rows.stop - rows.start
        if (way := self.way_for(tall, band.width)) is not Way.BATCHED:
            threads, height = 1, -(-tall // max(1, tall * self.group // products.ROWS))
        else:
            threads = torch.get_num_threads()  # each takes whole matrices
            height = min(max(budget // (per_row * 2 * threads), 64), tall)
        groups = max(budget // (per_row * height), 1)
        pieces = -(-self.key.shape[1] // groups)
        width = -(-self.key.shape[1] // (pieces * threads)) * threads * self.group
        # Joining batch entries may copy the operands, which only tiny blocks can afford.
        depth = 1 if way is Way.ALONE else max(1, groups // (8 * self.key.shape[1]))
        for b in steps(entries, depth):
            for h in steps(heads, width):
                for q in steps(rows, height):
                    yield Band(band.box._replace(slices=(b, h, q, keys)), band.pieces)

    def key_index(self, box: Box) -> tuple[slice, slice]:
        batch, heads = box.slices[:2]
        return batch, slice(heads.start // self.group, heads.stop // self.group)

    def by_rows(self, x: Tensor, block: Band) -> Tensor:
        """The block's part of `x` as a batch of matrices, grouped heads folded into rows."""
        part = x[block.box.slices[:3]]
        return self._widened(part.reshape(-1, self.group * part.shape[2], part.shape[3]))

    def _widened(self, x: Tensor) -> Tensor:
        return x if x.dtype == self.dtype else x.to(self.dtype)

    def by_keys(self, x: Tensor, block: Band) -> Tensor:
        lead = self.key_index(block.box)
        parts = [x[(*lead, run)] for run in block.runs()]
        return self._widened((torch.cat(parts, 2) if len(parts) > 1 else parts[0]).flatten(0, 1))


def steps(whole: slice, step: int) -> Iterator[slice]:
    return (slice(i, min(i + step, whole.stop)) for i in range(whole.start, whole.stop, step))


def flagged_boxes(flags: Tensor, box: Box) -> Iterator[Box]:
    """Boxes that cover the flagged rows of `flags`, [batch, heads, rows]."""
    for b in flags.flatten(1).any(1).nonzero()[:, 0].tolist():
        rows = flags[b].any(0).nonzero()[:, 0]
        for run in rows.tensor_split(((rows.diff() > 16).nonzero()[:, 0] + 1).tolist()):
            yield box.along(0, slice(b, b + 1)).along(2, slice(int(run[0]), int(run[-1]) + 1))
