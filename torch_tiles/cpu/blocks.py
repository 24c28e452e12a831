"""What the forward and the backward do alike: cut bands into blocks, and make a block's logits."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tiles.cpu import bands, products
from torch_tiles.cpu.bands import Band, Piece
from torch_tiles.cpu.products import product
from torch_tiles.score import expr as E
from torch_tiles.score.evaluate import Box, evaluate
from torch_tiles.score.expr import Expr
from torch_tiles.score.masking import as_scale_and_bias, masking_of, slope
from torch_tiles.score.program import Program
from torch_tiles.score.tile_states import TILE

_LOG2E = math.log2(math.e)
_BLOCK_SCORES = 1 << 22  # so that a block's passes stay in cache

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
            partial = E.where(masking.visible, partial, -math.inf)  # no score may lift this fill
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

    def goes_alone(self, rows: int, keys: int) -> bool:
        """Whether a band this large is multiplied a matrix at a time."""
        rows, size = self.group * rows, self.query.shape[3]
        return self.query.is_cpu and products.go_alone(self.dtype, rows, size, keys)

    def bands(self) -> list[Band]:
        return bands.find(self.program.score, self.box, self.states, self.is_little, self._height)

    def _height(self, keys: int) -> int:
        """Taller bands multiply faster, but see more keys that only some of their rows need."""
        for rows in (products.ROWS, products.ROWS // 2):
            if (
                self.group * rows <= products.ROWS
                and keys >= 3 * rows
                and self.goes_alone(rows, keys)
            ):
                return rows
        return TILE if keys <= 3 * TILE else 2 * TILE

    def blocks_over_all_keys(self, box: Box) -> Iterator[Band]:
        return self.cut(Band(box, [Piece(slice(0, self.key.shape[2]), False)]))

    def cut(self, band: Band) -> Iterator[Band]:
        """Into blocks."""
        entries, heads, rows, keys = band.box.slices
        budget = _BLOCK_SCORES if self.query.is_cpu else _BLOCK_SCORES << 4
        per_row = self.group * max(band.width, 1)
        threads = torch.get_num_threads()  # each takes whole matrices of a batched product
        tall = rows.stop - rows.start
        if alone := self.goes_alone(tall, band.width):
            height = -(-tall // max(1, tall * self.group // products.ROWS))
        else:
            height = min(max(budget // (per_row * 2 * threads), 64), tall)
        groups = max(budget // (per_row * height), 1)
        pieces = -(-self.key.shape[1] // groups)
        width = -(-self.key.shape[1] // (pieces * threads)) * threads * self.group
        # Joining batch entries may copy the operands, which only tiny blocks can afford.
        depth = 1 if alone else max(1, groups // (8 * self.key.shape[1]))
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


def unfolded(x: Tensor, block: Band) -> Tensor:
    """The inverse of `Site.by_rows`."""
    return x.view(*(part.stop - part.start for part in block.box.slices[:3]), x.shape[2])


def apply_in_place(root: Expr, block: Band, target: Tensor, leaf: str, **others: Tensor) -> None:
    """Overwrite `target`, which holds `leaf` for the block, with `root`."""
    for keys, columns in block.placed(block.runs()):
        part = target[..., columns]
        given = {name: x[..., columns] for name, x in others.items()}
        result = evaluate(root, block.box.along(3, keys), consume=leaf, **{leaf: part, **given})
        if result is not part:
            part.copy_(result)


def weight_of(site: Site, block: Band) -> Tensor | None:
    root = site.program.weight
    if root is None:
        return None
    parts = [evaluate(root, block.box.along(3, run)) for run in block.runs()]
    return torch.cat(parts, 3) if len(parts) > 1 and "k" in root.reads else parts[0]


class Turn(NamedTuple):
    """A block, or one matrix of it, with its operands."""

    block: Band
    alone: bool  # see `product`
    query: Tensor
    key: Tensor
    value: Tensor
    weight: Tensor | None
    biases: list[tuple[slice, Tensor]]  # each for a range of columns
    rows: list[Tensor]  # its part of what `turns` was given


def turns(site: Site, block: Band, parts: Parts | None, *per_row: Tensor) -> Iterator[Turn]:
    """What the heads have in common is evaluated once."""
    entries, heads, rows, _ = block.box.slices
    alone = entries.stop - entries.start == 1 and site.goes_alone(
        rows.stop - rows.start, block.width
    )
    each = list(steps(heads, site.group)) if alone else [heads]

    def split(x: Tensor | None, axis: int = 1) -> Sequence[Any]:
        shared = x is None or len(each) == 1 or x.shape[axis] == 1
        return [x] * len(each) if x is None or shared else x.chunk(len(each), axis)

    biases = []
    for piece, (keys, columns) in zip(block.pieces, block.placed([p.keys for p in block.pieces])):
        if parts and not is_zero(bias := parts.full_bias if piece.full else parts.partial_bias):
            biases.append([(columns, x) for x in split(evaluate(bias, block.box.along(3, keys)))])
    operands = site.by_rows(site.query, block), *(site.by_keys(x, block) for x in site[1:3])
    shares = zip(
        each,
        *(split(x, 0) for x in operands),
        split(weight_of(site, block)),
        *biases,
        *(split(x[block.box.slices[:3]]) for x in per_row),
    )
    for own, query, key, value, weight, *rest in shares:
        part = Band(block.box.along(1, own), block.pieces)
        yield Turn(part, alone, query, key, value, weight, rest[: len(biases)], rest[len(biases) :])


def logits_of(site: Site, turn: Turn, parts: Parts | None) -> Tensor:
    """Shaped as the turn's block. Without `parts`, partial tiles run the whole program."""
    block, scale = turn.block, parts.scale if parts else 1.0
    logits = unfolded(product(turn.query, turn.key.mT, scale, turn.alone), block)
    if parts and parts.body:
        apply_in_place(parts.body, block, logits, "score")
    for columns, bias in turn.biases:
        logits[..., columns].add_(bias)
    if not parts:
        placed = block.placed([piece.keys for piece in block.pieces])
        for piece, (_, columns) in zip(block.pieces, placed):
            root = masking_of(site.program.score).inner if piece.full else site.program.score
            apply_in_place(root, Band(block.box, [piece]), logits[..., columns], "score")
    return logits


def exponentiate(logits: Tensor, shift: Tensor) -> Tensor:
    """In place. `exp2` is twice as fast as `exp`, and ten times on hidden keys."""
    return logits.sub_(shift).mul_(_LOG2E).exp2_()


def flagged_boxes(flags: Tensor, box: Box) -> Iterator[Box]:
    """Boxes that cover the flagged rows of `flags`, [batch, heads, rows]."""
    for b in flags.flatten(1).any(1).nonzero()[:, 0].tolist():
        rows = flags[b].any(0).nonzero()[:, 0]
        for run in rows.tensor_split(((rows.diff() > 16).nonzero()[:, 0] + 1).tolist()):
            yield box.along(0, slice(b, b + 1)).along(2, slice(int(run[0]), int(run[-1]) + 1))
