"""Join the products of attention that takes its keys in parts, such as global and local ones.

cat([q @ k1.mT, q @ k2.mT], -1)      becomes   q @ cat([k1, k2], -2).mT
p[..., :n] @ v1 + p[..., n:] @ v2    becomes   p @ cat([v1, v2], -2)
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from inductor_ext.match import axes, forward_mode
from inductor_ext.match.axes import Axis, Dim, Layout
from inductor_ext.match.captures import Captures, Read
from inductor_ext.match.indexing import Follower
from inductor_ext.match.operands import AttentionOperand
from inductor_ext.match.reader import Reader, Step, Value
from inductor_ext.match.saved import Saved
from inductor_ext.match.state import example
from inductor_ext.match.sums import Addend, Sum, is_plain_sum
from inductor_ext.rewrite.emitter import Emitter
from inductor_ext.rewrite.layouts import rearrange, stored_like
from inductor_ext.rewrite.tables import OpInputs


class _Joined(NamedTuple):
    """One left factor, and a right one in parts."""

    left: AttentionOperand
    inner: Dim
    parts: list[tuple[AttentionOperand, Dim, Dim]]  # each with its inner and its outer axes
    along: int  # which of those two they are joined along: -2 or -1
    outer: Dim
    layout: Layout  # of the result
    factor: float


def join_products(reader: Reader, emitter: Emitter, node: Node) -> bool:
    """Whether the node was of either form, and has been replaced."""
    steps = reader.steps(node)
    if len(steps) != 2 or node in reader.writes.writers or not example(node).numel():
        return False
    captures = Captures(reader, compiles_head_size=lambda _: False)
    read = {"cat": _concatenated_scores, "add": _summed_results}.get(steps[0].name)
    joined = read and read(reader, captures, steps[0])
    if not joined:
        return False
    operands = [joined.left, *(part[0] for part in joined.parts)]
    if any(reader.autocasts[x.read.reader] != reader.autocasts[node] for x in operands):
        return False
    saved = Saved(reader, node) if forward_mode.records_gradient(node) else None
    with emitter.before(node, example(node).requires_grad):
        out = _multiplied(
            joined, OpInputs(reader, captures, emitter, node, {}, saved), example(node)
        )
    emitter.replace(node, out)
    return True


def _products(
    reader: Reader, captures: Captures, step: Step, terms: Sequence[tuple[Value, Layout, Dim]]
) -> list[Addend]:
    """All that the terms sum, if they are products of one scale. Each term comes with its
    layout and its columns."""
    out = reader.value(step.node)
    if out.cuts_gradient or any(x.dtype != out.dtype or not x.fake.numel() for x, *_ in terms):
        return []
    _, layout, columns = terms[0]
    for rows in [dim for dim in layout[::-1] if dim and dim is not columns]:
        found: list[Addend] = []
        for x, at, own in terms:
            follower = Follower(reader, captures, rows, own, out.fake.requires_grad)
            total = Sum(follower, step, 1.0, out.dtype)
            if not total.absorb(x, at, step.node, total.product, 1.0):
                break
            found += total.addends
        else:
            return found if len({addend.factor for addend in found}) == 1 else []
    return []


def _query_layout(x: Addend) -> list[tuple[Axis | None, ...]]:
    """With None for the features, since each product has its own axis for them."""
    features = axes.leaves(x.features)
    return [tuple(None if a in features else a for a in axes.leaves(d)) for d in x.query.layout]


def _concatenated_scores(reader: Reader, captures: Captures, step: Step) -> _Joined | None:
    layout = [axes.fresh(n) for n in step.output.shape]
    d = step.args["dim"] % len(layout)
    keys = [axes.fresh(x.shape[d]) if x.fake.numel() else () for x in step.first]
    terms = [(x, [*layout[:d], own, *layout[d + 1 :]], own) for x, own in zip(step.first, keys)]
    found = _products(reader, captures, step, terms)
    if len(found) != len(terms):
        return None

    def identity(x: Addend) -> object:
        node, by = x.query.read[:2]
        return node, reader.writes.before(node, by), x.query.dtype, _query_layout(x)

    if any(identity(x) != identity(found[0]) for x in found):
        return None
    parts = [(x.key, x.features, own) for x, own in zip(found, keys)]
    return _Joined(found[0].query, found[0].features, parts, -1, layout[d], layout, found[0].factor)


def _summed_results(reader: Reader, captures: Captures, step: Step) -> _Joined | None:
    layout = [axes.fresh(n) for n in step.output.shape]
    if not layout or not is_plain_sum(step):
        return None
    terms = [(x, axes.broadcast_from(layout, x.shape), layout[-1]) for x in step.inputs]
    found = _products(reader, captures, step, terms)
    layouts = [_query_layout(x) for x in found]
    if not found or (None,) not in layouts[0] or any(each != layouts[0] for each in layouts):
        return None
    d = layouts[0].index((None,))
    cuts = [cut for x in found if (cut := _cut_of(reader, x.query.read, d))]
    if len(cuts) < len(found) or len({x.query.dtype for x in found}) > 1:
        return None
    ordered = sorted(zip(cuts, found), key=lambda pair: pair[0][1])
    whole = cuts[0][0].first
    edges = itertools.accumulate((axes.size_of(x.features) for _, x in ordered), initial=0)
    starts = [*(start for (_, start), _ in ordered), whole.shape[d]]
    if any(cut.first is not whole for cut, _ in cuts) or not all(map(axes.equal, edges, starts)):
        return None
    inner = axes.fresh(whole.shape[d])
    first = found[0].query
    left = first._replace(
        read=Read(whole.node, first.read.reader),
        layout=[*first.layout[:d], inner, *first.layout[d + 1 :]],
    )
    parts = [(x.key, x.features, layout[-1]) for _, x in ordered]
    return _Joined(left, inner, parts, -2, layout[-1], layout, found[0].factor)


def _cut_of(reader: Reader, read: Read, dim: int) -> tuple[Step, int] | None:
    """The step that cuts this out of a tensor which is not written afterwards, and where."""
    value = reader.value(read.node)
    step, cuts_gradient = reader.step(value), value.cuts_gradient
    while step and step.name == "alias":
        value, step = step.first, reader.step(step.first)
    if not step or step.name not in axes.PARTS - {"select", "unbind"} or cuts_gradient:
        return None
    is_run = step.args["dim"] % len(value.shape) == dim and step.args.get("step", 1) == 1
    if not is_run or reader.writes.is_written_after(step.first.fake, step.node):
        return None
    return (step, axes.start_of(step, value)) if step.first.is_result else None


def _multiplied(joined: _Joined, inputs: OpInputs, eager: Tensor) -> Tensor:
    def arranged(operand: AttentionOperand, *matrix: Dim) -> Tensor:
        x = inputs.fetch(operand.read, operand.dtype)
        return rearrange(x, operand.layout, [*lead, *matrix]).to(eager.dtype)

    varying = axes.leaves(*(dim for x, *_ in joined.parts for dim in x.layout))
    rest = [axis for axis in axes.leaves(*joined.layout) if axis not in axes.leaves(joined.outer)]
    lead: Layout = [(axis,) for axis in rest if axis in varying]
    rows = tuple(axis for axis in rest if axis not in varying)
    if joined.along == -1:  # stored as keys usually are, with their features together
        right = torch.cat([arranged(x, outer, inner) for x, inner, outer in joined.parts], -2)
        right = right.transpose(-1, -2)
    else:
        right = torch.cat([arranged(*part) for part in joined.parts], -2)
    out = torch.matmul(arranged(joined.left, rows, joined.inner), right)
    out = out if joined.factor == 1 else out * joined.factor
    return stored_like(rearrange(out, [*lead, rows, joined.outer], joined.layout), eager)
