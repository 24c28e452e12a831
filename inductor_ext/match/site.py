"""A recognised site, and how its axes become the kernel's batch, head, query and key."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from inductor_ext.match import axes
from inductor_ext.match.axes import Axis, Dim, Layout
from inductor_ext.match.captures import Captures
from inductor_ext.match.operands import AttentionOperand
from inductor_ext.match.pointwise import UNUSED_PARAMETER, Unsupported
from inductor_ext.match.sums import Addend
from torch_tiles.score import expr as E
from torch_tiles.score.dequantization import CACHE_DTYPES
from torch_tiles.score.expr import Expr
from torch_tiles.score.program import Program


class AttentionAxes(NamedTuple):
    batch: Dim
    heads: Dim
    group: Dim  # keys and values are shared along these
    query: Dim
    key: Dim
    key_features: Dim
    value_features: Dim
    pinned: Mapping[Axis, int]  # only one position along each of these is wanted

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


class Maximum(NamedTuple):
    """A maximum of the logits over all keys and perhaps more, which that state replaces too."""

    node: Node
    layout: Layout  # of what it reduces, less the keys
    dims: list[int]


class Pages(NamedTuple):
    """Where keys and values lie in the tensors that they were gathered from."""

    table: Expr  # the page that holds the k-th run of entry b's keys
    shape: list[int]  # the table's
    checks: list[Expr]  # over the same shape
    of_keys: Dim  # the axes that number the pages
    of_values: Dim
    within: Dim  # one page


@dataclasses.dataclass
class Site:
    anchor: Node  # the softmax, the SDPA call, or else the second product
    result: Node  # what the fused op replaces; several sites with one result are summed
    result_layout: Layout
    frame: AttentionAxes
    query: AttentionOperand
    key: AttentionOperand
    value: AttentionOperand
    dtype: torch.dtype  # of the kernel's inputs
    score: Expr  # its slots are the graph's `Captures`
    weight: Expr | None = None
    row_factor: Expr | None = None  # a weight that is the same for all keys, and may be learned
    sinks: Expr | None = None
    late_sinks: bool = False  # they have no part in the rows' maxima
    normalises: bool = True
    sums_rows: bool = False  # every value is one, and `value` is not read
    dropout: float = 0.0
    nan_rows: bool = True
    wipes_nan: bool = False  # a row with a NaN score is zero too
    lse: RowSums | None = None
    maxima: Sequence[Maximum] = ()
    addends: Sequence[Addend] = ()
    pages: Pages | None = None  # then `key` and `value` are all pages
    product: Node | None = None  # that makes the scores in the original
    # That the indices which were followed are in range, as eager checks.
    checks: list[Expr] = dataclasses.field(default_factory=list)

    def dtype_of(self, operand: AttentionOperand) -> torch.dtype:
        """That the kernel takes it in."""
        return operand.dtype if operand.dtype in CACHE_DTYPES else self.dtype

    def analysed(self, score: Expr) -> Expr:
        """As the analysis of masks takes it."""
        return Program(score, normalises=self.normalises).analysed


def choose_frame(
    layout: Layout,
    query: Dim,
    key: Dim,
    features: tuple[Dim, Dim],
    keys_and_values: Sequence[AttentionOperand],
    parts: Sequence[tuple[Dim, int]] = (),
) -> AttentionAxes:
    """`layout` is the scores' at the softmax. Along each of `parts`, one position is wanted."""
    pinned = {}
    for dim, number in parts:
        outer, *inner = axes.leaves(dim) or (Axis(1),)
        for axis in reversed(inner):
            number, pinned[axis] = number // axis.size, number % axis.size
        pinned[outer] = number
    query, *layout = axes.without([query, *layout], pinned)
    key, varying = axes.leaves(key), {x for op in keys_and_values for x in axes.leaves(*op.layout)}
    query = tuple(axis for axis in query if axis not in varying)
    lead = [axis for axis in axes.leaves(*layout) if axis not in key + query]
    own, group = (
        tuple(axis for axis in lead if (axis in varying) == side) for side in (True, False)
    )
    in_first_dim = len(layout) > 3 and bool(own) and own[-1] in axes.leaves(layout[0])
    split = len(own) if in_first_dim else max(len(own) - 1, 0)
    key_features, value_features = map(axes.leaves, features)
    return AttentionAxes(
        own[:split], own[split:], group, query, key, key_features, value_features, pinned
    )


def with_frame(site: Site, captures: Captures) -> Site:
    """With the axes of all its expressions assigned."""

    def assign(e: Expr) -> Expr:
        return assign_axes(e, site.frame, captures)

    weight = site.weight and assign(site.weight)
    return dataclasses.replace(
        site,
        score=assign(site.score),
        weight=None if weight and weight.is_const and weight.value == 1 else weight,
        row_factor=site.row_factor and assign(site.row_factor),
        sinks=site.sinks and assign(site.sinks),
        checks=[*map(assign, site.checks)],
    )


def assign_axes(root: Expr, frame: AttentionAxes, captures: Captures) -> Expr:
    """Replace the placeholders by arithmetic on b, h, q and k."""
    dims = [axes.leaves(dim) for dim in frame.score_dims]

    def leading(wanted: Dim) -> tuple[Expr, Dim]:
        """The position along as many of the first axes as lie together, and the other axes."""
        if wanted[0] in frame.pinned:
            return captures.number(frame.pinned[wanted[0]]), wanted[1:]
        which = next(i for i, dim in enumerate(dims) if wanted[0] in dim)
        dim = dims[which]
        start = stop = dim.index(wanted[0])
        while stop < len(dim) and stop - start < len(wanted) and dim[stop] is wanted[stop - start]:
            stop += 1
        found = E.AXES[which] // captures.number(axes.size_of(dim[stop:]))
        found = found % captures.number(axes.size_of(dim[start:stop])) if start else found
        return found, wanted[stop - start :]

    def position(wanted: Dim) -> Expr:
        found, rest = leading(wanted)
        return found * captures.number(axes.size_of(rest)) + position(rest) if rest else found

    assigned = E.transform(root, lambda e: position(axes.leaves(e.value)) if e.op == "axes" else e)
    if any(map(captures.is_learned, E.slots_of(root) - E.slots_of(assigned))):
        raise Unsupported(UNUSED_PARAMETER)
    return assigned
