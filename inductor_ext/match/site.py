"""A recognised site, and how its axes become the kernel's batch, head, query and key."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import torch
from torch.fx import Node

from inductor_ext.match import axes
from inductor_ext.match.axes import Dim, Layout
from inductor_ext.match.captures import Captures
from inductor_ext.match.operands import Operand
from inductor_ext.match.pointwise import UNUSED_PARAMETER, Unsupported
from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr


class Frame(NamedTuple):
    batch: Dim
    heads: Dim
    group: Dim  # keys and values are shared along these
    query: Dim
    key: Dim
    key_features: Dim
    value_features: Dim

    @property
    def score_dims(self) -> list[Dim]:
        return [self.batch, self.heads + self.group, self.query, self.key]

    @property
    def shape(self) -> list[int]:
        return [axes.size_of(dim) for dim in self.score_dims]


class RowSums(NamedTuple):
    """A `logsumexp` of the scores, which the fused op's state replaces."""

    node: Node
    layout: Layout


@dataclasses.dataclass
class Site:
    anchor: Node  # the softmax, or the SDPA call
    result: Node  # what the fused op replaces
    result_layout: Layout
    frame: Frame
    query: Operand
    key: Operand
    value: Operand
    dtype: torch.dtype  # of the kernel's inputs
    score: Expr  # its slots are the graph's `Captures`
    weight: Expr | None = None
    sinks: Expr | None = None
    dropout: float = 0.0
    nan_rows: bool = True
    wipes_nan: bool = False  # a row with a NaN score is zero too
    lse: RowSums | None = None
    # That the indices which were followed are in range, as eager checks.
    checks: list[Expr] = dataclasses.field(default_factory=list)


def choose_frame(
    layout: Layout, query: Dim, key: Dim, features: tuple[Dim, Dim], keys: Operand, values: Operand
) -> Frame:
    """`layout` is the scores' at the softmax."""
    key, varying = axes.leaves(key), set(axes.leaves(*keys.layout, *values.layout))
    query = tuple(axis for axis in axes.leaves(query) if axis not in varying)
    lead = [axis for axis in axes.leaves(*layout) if axis not in key + query]
    own, group = (
        tuple(axis for axis in lead if (axis in varying) == side) for side in (True, False)
    )
    in_first_dim = len(layout) > 3 and bool(own) and own[-1] in axes.leaves(layout[0])
    split = len(own) if in_first_dim else max(len(own) - 1, 0)
    return Frame(own[:split], own[split:], group, query, key, *map(axes.leaves, features))


def assign_axes(root: Expr, frame: Frame, captures: Captures) -> Expr:
    """Replace the placeholders by arithmetic on b, h, q and k."""
    dims = [axes.leaves(dim) for dim in frame.score_dims]

    def position(wanted: Dim) -> Expr:
        which = next(i for i, dim in enumerate(dims) if wanted[0] in dim)
        dim = dims[which]
        start = stop = dim.index(wanted[0])
        while stop < len(dim) and stop - start < len(wanted) and dim[stop] is wanted[stop - start]:
            stop += 1
        found, rest = (
            E.AXES[which] // captures.number(axes.size_of(dim[stop:])),
            wanted[stop - start :],
        )
        found = found % captures.number(axes.size_of(dim[start:stop])) if start else found
        return found * captures.number(axes.size_of(rest)) + position(rest) if rest else found

    assigned = E.transform(root, lambda e: position(axes.leaves(e.value)) if e.op == "axes" else e)
    if any(map(captures.is_learned, E.slots_of(root) - E.slots_of(assigned))):
        raise Unsupported(UNUSED_PARAMETER)
    return assigned
