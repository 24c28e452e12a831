"""Axes that keep their identity through views.

A tensor's layout lists, for each dimension, the axes that it is made of, outermost first. A
reshape regroups them, and splits an axis where a new dimension ends inside it.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Container, Iterable, Sequence

import torch

from inductor_ext.compat.graphs import simplest
from inductor_ext.match.reader import Step, Value
from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr
from torch_tiles.sizes import hint, known


@dataclasses.dataclass(eq=False)
class Axis:
    size: int
    parts: tuple[Axis, ...] = ()
    position: Expr | None = None  # for an index that is computed, not an axis of the scores


Dim = tuple[Axis, ...]
Layout = list[Dim]

RESHAPES = {"view", "_unsafe_view", "squeeze", "unsqueeze", "_reshape_alias"}
PARTS = {"select", "unbind", "slice", "split", "split_with_sizes"}
COPIES = {"alias", "clone", "detach", "lift_fresh", "lift_fresh_copy"}


def fresh(size: int) -> Dim:
    return () if size == 1 else (Axis(size),)


def leaves(*dims: Iterable[Axis]) -> Dim:
    return tuple(leaf for dim in dims for axis in dim for leaf in (leaves(axis.parts) or (axis,)))


def size_of(dim: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in dim)


def without(layout: Layout, unwanted: Container[Axis]) -> Layout:
    return [tuple(axis for axis in leaves(dim) if axis not in unwanted) for dim in layout]


def equal(a: int, b: int) -> bool:
    """For all values of symbolic sizes, so that no coincidence is built in."""
    return known(a == b) or known(simplest(a) == simplest(b))


def _quotient(a: int, b: int) -> int | None:
    """A plain number where one serves: `n // (n // 16)` would hide that it is 16."""
    return next((n for n in (hint(a) // hint(b), a // b) if equal(n * b, a)), None)


def regroup(layout: Layout, shape: Sequence[int]) -> Layout | None:
    """The layout after a reshape; None if a dimension would cut across axes unevenly."""
    pending, result = list(leaves(*layout)), []
    for size in shape:
        dim: list[Axis] = []
        while not equal(size, 1):
            if not pending:
                return None
            axis = pending.pop(0)
            rest = _quotient(size, axis.size)
            if rest is None:
                inner = _quotient(axis.size, size)
                if inner is None or axis.position is not None:
                    return None
                axis.parts = (Axis(size), Axis(inner))
                pending.insert(0, axis.parts[1])
                axis, rest = axis.parts[0], 1
            dim.append(axis)
            size = rest
        result.append(tuple(dim))
    return None if pending else result


def permutation(step: Step) -> list[int] | None:
    """For a permuting op, the input dimension of each output dimension."""
    order = list(range(len(step.output.shape)))
    if step.name == "permute":
        return [order[d] for d in step.args["dims"]]
    if step.name == "transpose" and order:
        a, b = step.args["dim0"], step.args["dim1"]
        order[a], order[b] = order[b], order[a]
        return order
    return order[::-1] if step.name == "t" else None


def is_copy(step: Step) -> bool:
    whole_slice = step.name == "slice" and all(map(equal, step.first.shape, step.output.shape))
    drops_nothing = step.name == "dropout" and not step.args["train"]
    return step.name in COPIES or whole_slice or drops_nothing


def is_view(step: Step) -> bool:
    """Whether every input element reaches the output, unchanged."""
    reshapes = step.name in RESHAPES and step.first.dtype == step.output.dtype
    return reshapes or is_copy(step) or step.name == "expand" or permutation(step) is not None


def broadcast_to(layout: Layout, shape: Sequence[int]) -> Layout:
    """New axes for the dimensions that broadcasting makes."""
    padded = [()] * (len(shape) - len(layout)) + layout
    return [dim or fresh(size) for dim, size in zip(padded, shape)]


def broadcast_from(layout: Layout, shape: Sequence[int]) -> Layout:
    """The layout of an operand of this shape."""
    return [
        () if equal(size, 1) else dim
        for dim, size in zip(layout[len(layout) - len(shape) :], shape)
    ]


def forward(step: Step, layout: Layout) -> Layout | None:
    """Through a view, from its input to its output."""
    if (order := permutation(step)) is not None:
        return [layout[d] for d in order]
    if step.name in RESHAPES:
        return regroup(layout, step.output.shape)
    return broadcast_to(layout, step.output.shape)


def start_of(step: Step, output: Value) -> int:
    """Where an output of a slice or a split starts in the input."""
    d, earlier = step.args["dim"], step.outputs[: step.outputs.index(output)]
    start = step.args.get("start") or sum(part.shape[d] for part in earlier)
    return torch.sym_max(start + step.first.shape[d], 0) if start < 0 else start


def part_of(step: Step, output: Value, layout: Layout) -> tuple[Layout, Dim, int] | None:
    """Through an op that takes one of several equal parts: the part's layout, the axes that
    number the parts, and its number."""
    d, which = step.args["dim"] % len(layout), step.outputs.index(output)
    whole = step.first.shape[d]
    if step.name in ("select", "unbind"):
        index = step.args.get("index", which)
        return [*layout[:d], *layout[d + 1 :]], layout[d], index + whole if index < 0 else index
    size, stride = output.shape[d], step.args.get("step", 1)
    start = start_of(step, output)
    if stride == 1:
        count, number = _quotient(whole, size), _quotient(start, size)
        split = None if count is None else regroup([layout[d]], [count, size])
    else:
        number, split = start, regroup([layout[d]], [size, stride])
        split = split[::-1] if split and start < stride else None
    if split is None or number is None or number < 0:
        return None
    return [*layout[:d], split[1], *layout[d + 1 :]], split[0], number


def backward(step: Step, layout: Layout) -> Layout | None:
    """Through a view or a `repeat`, from its output to its input."""
    shape = step.first.shape
    if (order := permutation(step)) is not None:
        return [layout[order.index(d)] for d in range(len(order))]
    if step.name in RESHAPES:
        return regroup(layout, shape)
    if step.name == "repeat":
        splits = [
            regroup([dim], [size_of(dim) // n, n])
            for dim, n in zip(layout[len(layout) - len(shape) :], shape)
        ]
        return [split[1] for split in splits if split] if all(splits) else None
    return broadcast_from(layout, shape)


def placeholder(dim: Dim) -> Expr:
    """The position along these axes, until they are assigned to batch, head, query and key."""
    return E.node("axes", (), torch.int64, dim) if dim else E.ZERO


def read_by(*roots: Expr) -> set[Axis]:
    """The axes whose placeholders are in these expressions."""
    return {leaf for e in E.walk(*roots) if e.op == "axes" for leaf in leaves(e.value)}
