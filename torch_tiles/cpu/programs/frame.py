"""Print expressions inside one of a program's functions."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torch_tiles.cpu.programs.layout import Word
from torch_tiles.cpu.vector import functions
from torch_tiles.cpu.vector.control import Variable, either, steps
from torch_tiles.cpu.vector.memory import Pointer, first_lanes, transposed
from torch_tiles.cpu.vector.values import (
    Vector,
    as_bits,
    constant,
    here,
    lane_numbers,
    larger,
    reduce,
    smaller,
    where,
)
from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr
from torch_tiles.score.tile_states import TILE

_OVER_TILE = {"tile_min": smaller, "tile_max": larger}


class WordCounts(NamedTuple):
    """How many words a program is given."""

    numbers: int
    sizes: int
    ranks: tuple[int, ...]  # of the captures


class Capture(NamedTuple):
    address: Vector
    shape: list[Vector]
    strides: list[Vector]


def is_plain(index: Expr) -> bool:
    """Whether the range of this index follows from the shape, and so is checked ahead."""
    return index in E.AXES or index.is_const or index.op == "lag"


def _is_matrix(e: Expr) -> bool:
    """Whether this is a load with queries along some dimensions, and keys along others."""
    return e.op in E.LOADS and e.is_square and not any(index.is_square for index in e.args)


class CallFrame:
    """A function's arguments, and the words of its program."""

    def __init__(self, args: Sequence[Any], inputs: WordCounts, dtype: torch.dtype) -> None:
        program, self.lanes = Pointer(args[0], torch.int64), here.processor.lanes(dtype)
        b, h, q, queries, k, keys = (Vector(x, torch.int64) for x in args[1:7])
        self.first = dict(zip(E.AXES, (b, h, q, k)))
        self.counts = {E.Q: queries, E.K: keys}
        self.source, self.target, self.extra = (Pointer(x, dtype) for x in args[7:])
        self.shape = {axis: program[Word.BATCH + i] for i, axis in enumerate(E.AXES)}
        words = (program[i] for i in range(len(Word), 1 << 30))
        self.numbers = [next(words).view(torch.float64) for _ in range(inputs.numbers)]
        self.sizes = [next(words) for _ in range(inputs.sizes)]
        self.captures = [
            Capture(next(words), *([next(words) for _ in range(rank)] for _ in range(2)))
            for rank in inputs.ranks
        ]

    def vectors(self, roots: Sequence[Expr], along: Expr) -> Iterator[Lanes]:
        """A loop over the vectors of queries, or of keys."""
        for offset in steps(0, self.counts[along], self.lanes):
            yield Lanes(self, roots, along, offset)

    def tiles_of(self, e: Expr) -> Iterator[None]:
        """A loop that moves the frame over the batch entries, heads and keys that `e` reads."""
        batch, heads, keys = (self.shape[x] if x.op in e.reads else 1 for x in (E.B, E.H, E.K))
        before = dict(self.first), dict(self.counts)
        for b in steps(0, batch):
            for h in steps(0, heads):
                for k in steps(0, keys, TILE):
                    self.first |= {E.B: b, E.H: h, E.K: k}
                    self.counts[E.K] = smaller(keys - k, TILE)
                    yield
        self.first, self.counts = before

    def scalar(self, root: Expr) -> Vector:
        """Of an expression that is the same all over the tile."""
        lanes = Lanes(self, (), E.K, constant(0, torch.int64))
        return lanes.evaluate(root, lanes.fixed)

    def over_tile(self, e: Expr) -> Vector:
        (x,), pick = e.args, _OVER_TILE[e.op]
        dtype = torch.int32 if x.dtype == torch.bool else x.held_as
        neutral = torch.iinfo(dtype).max if e.op == "tile_min" else torch.iinfo(dtype).min
        extreme = Variable(constant(neutral, dtype, self.lanes))
        for lanes in self.vectors([x], E.K if "k" in x.reads else E.Q):
            for row in steps(0, self.counts[E.Q] if x.is_square else 1):
                found = lanes.at(row)[0].to(dtype)
                extreme.value = pick(where(lanes.real, found, neutral), extreme.value)
        return reduce(pick, extreme.value).to(e.held_as)


class Lanes:
    """Expressions at one vector of queries or keys. What the other axis can't change is kept."""

    def __init__(
        self, frame: CallFrame, roots: Sequence[Expr], along: Expr, offset: Vector
    ) -> None:
        self.frame, self.roots, self.along, self.offset = frame, roots, along, offset
        self.across = E.K if along is E.Q else E.Q
        self.count = frame.counts[along] - offset
        self.real = first_lanes(self.count, frame.lanes)
        self.fixed = {axis: frame.first[axis].to(torch.int32) for axis in (E.B, E.H)}
        self.fixed[along] = lane_numbers(frame.lanes) + (frame.first[along] + offset)
        self._turned: dict[Expr, Pointer] = {}
        for e in E.walk(*roots):
            if e.reads.isdisjoint((self.across.op, "score", "upstream")):
                self.evaluate(e, self.fixed)
            elif along is E.Q and _is_matrix(e):
                self._turned[e] = self._turn(e)

    def at(self, step: Vector, **leaves: Vector) -> list[Vector]:
        """The roots, so many steps along the other axis."""
        values = {
            **self.fixed,
            self.across: (self.frame.first[self.across] + step).to(torch.int32),
        }
        for e, block in self._turned.items():
            values[e] = (block + step * self.frame.lanes).load(self.frame.lanes)
        values |= {e: leaves[e.op] for e in E.walk(*self.roots) if e.op in leaves}
        return [self.evaluate(root, values).spread(self.frame.lanes) for root in self.roots]

    def evaluate(self, e: Expr, values: dict[Expr, Vector]) -> Vector:
        if e not in values and e.op in _OVER_TILE:
            values[e] = self.frame.over_tile(e)
        elif e not in values:
            args = [self.evaluate(arg, values) for arg in e.args]
            values[e] = self._compute(e, args, values)
        return values[e]

    def _compute(self, e: Expr, args: list[Vector], values: dict[Expr, Vector]) -> Vector:
        if e.is_const:
            return constant(e.value, e.held_as)
        if e.op in ("number", "size"):
            words = self.frame.sizes if e.op == "size" else self.frame.numbers
            return words[e.value].to(e.held_as)
        if e.op == "lag":
            return (values[E.K] - values[E.Q]).to(e.held_as) + args[0].to(e.held_as)
        if e.op in E.LOADS:
            return self._load(e, args)
        if e.op == "cast":
            return args[0].to(e.held_as)
        if e.args[-1].dtype == torch.int64:
            held = max((x.held_as for x in (e, *e.args)), key=lambda dtype: dtype.itemsize)
            args = [x if x.dtype == torch.bool else x.to(held) for x in args]
            return functions.apply(e.op, *args).to(e.held_as)
        return functions.apply(e.op, *args)

    def _load(self, e: Expr, indices: list[Vector]) -> Vector:
        capture, lanes = self.frame.captures[e.value], self.frame.lanes
        start, moving = Pointer.at(capture.address, e.dtype), []
        for index, i, size, stride in zip(e.args, indices, capture.shape, capture.strides):
            if not is_plain(index):  # CHECK reports it, but may not have come to it yet
                i = larger(smaller(i.to(torch.int64), size - 1), 0)
            if i.lanes:
                moving.append((index, i, stride))
            else:
                start += i.to(torch.int64) * stride
        if not moving:
            return start[0]

        def scattered() -> Vector:
            offsets = (i.to(torch.int64) * stride for _, i, stride in moving)
            return start.gather(functools.reduce(Vector.__add__, offsets), self.real)

        if len(moving) > 1:
            return scattered()
        ((index, i, stride),) = moving
        first = start + i[0].to(torch.int64) * stride

        def consecutive() -> Vector:
            return first.load(lanes, self.count, stride)

        def backwards() -> Vector:
            order = range(lanes)[::-1]
            return (first + (1 - lanes)).load_where(self.real.shuffled(order)).shuffled(order)

        if index.op == "lag" and self.along is E.Q:
            return either(stride == 1, backwards, scattered)
        if is_plain(index):
            return consecutive()
        jumps = (i != lane_numbers(lanes).to(i.dtype) + i[0]) & self.real
        return either(as_bits(jumps) == 0, consecutive, scattered)

    def _turn(self, load: Expr) -> Pointer:
        """A matrix is mostly stored along the keys: read it so, and transpose it on the stack."""
        frame, lanes = self.frame, self.frame.lanes
        dtype = E.wide(load.dtype)
        block, square = (Pointer.on_stack(dtype, n * lanes) for n in (TILE, lanes))
        for keys in frame.vectors([load], E.K):
            for row in steps(0, lanes):
                (square + row * lanes).store(keys.at(self.offset + smaller(row, self.count - 1))[0])
            rows = [(square + row * lanes).load(lanes) for row in range(lanes)]
            for key, column in enumerate(transposed(rows)):
                (block + (keys.offset + key) * lanes).store(column)
        return block
