"""What becomes of a softmax's weights on the way to the product that takes them."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch

from inductor_ext.match import axes, pointwise
from inductor_ext.match.axes import Dim, Layout
from inductor_ext.match.calls import label_of
from inductor_ext.match.indexing import Follower
from inductor_ext.match.reader import Declined, Reader, Step, Value
from inductor_ext.match.softmax import Softmax
from inductor_ext.match.tails import Tail, cannot_fuse
from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr


class Weighting(NamedTuple):
    """What happens to the probabilities before the second product."""

    factor: Expr
    zeroed: Expr = E.FALSE  # where it is zero by a selection, which wipes a NaN too
    kept: float = 1.0  # by dropout
    wipes_nan: bool = False
    row_factor: Expr | None = None  # the same for all keys, so it may follow the product


def lay_out_tail(tail: Tail, layout: Layout) -> tuple[list[Layout], list[tuple[Dim, int]]]:
    """The layout of the probabilities before each step and at the product, and the parts of them
    that are taken on the way."""
    layouts, parts = [layout], []
    for step, _, output, _ in tail.before:
        if step.name not in axes.PARTS or axes.is_view(step):
            found = axes.forward(step, layouts[-1])
        elif output.fake.numel() and (part := axes.part_of(step, output, layouts[-1])):
            found = part[0]
            parts.append(part[1:])
        else:
            raise cannot_fuse(step)
        if found is None:
            raise Declined(f"`{label_of(step.node)}` mixes the axes of the probabilities")
        layouts.append(found)
    return layouts, parts


def weighting_of(
    tail: Tail, layouts: list[Layout], follower: Follower, dtype: torch.dtype
) -> Weighting:
    one = E.const(1.0, dtype)
    found, is_summed = Weighting(one), False
    for (step, probs, output, is_sum), layout in zip(tail.before, layouts[1:]):
        if follower.training and output.cuts_gradient:
            raise Declined("the probabilities are detached")
        if axes.is_view(step) or step.name in axes.PARTS:
            continue
        others = [x for x in step.inputs if x is not probs]
        operand = functools.partial(_operand, follower, step, probs, layout)
        if is_sum:
            is_summed = True
            if probs is not step.first:
                alpha = E.cast(follower.captures.number(step.args["alpha"]), dtype)
                sign = alpha if step.name == "add" else -alpha
                found = found._replace(factor=found.factor * sign)
        elif follower.training and any(x.fake.requires_grad for x in others):
            learned = Weighting(found.row_factor or one)
            factor = _scaled_by(pointwise.translate(step, operand), learned, step).factor
            if step.name not in ("mul", "div") or not axes.read_by(factor).isdisjoint(
                axes.leaves(follower.key)
            ):
                raise Declined("the probabilities meet a tensor that needs a gradient")
            found = found._replace(row_factor=factor)
        elif step.name == "dropout":
            found = found._replace(kept=found.kept * (1 - float(step.args["p"])))
        elif step.name == "nan_to_num" and not step.args["nan"] and not is_summed:
            if found.row_factor or not _is_finite(found.factor):
                raise Declined("`nan_to_num` follows a factor that may not be finite")
            found = found._replace(wipes_nan=True)
        else:
            found = _scaled_by(pointwise.translate(step, operand), found, step)
    if is_summed and not axes.read_by(found.factor):  # cheaper on the result than on each weight
        return found._replace(factor=one, row_factor=found.factor * (found.row_factor or one))
    return found


def _is_finite(factor: Expr) -> bool:
    """Whether it is made of finite constants, by selecting and multiplying."""
    finite: dict[Expr, bool] = {}
    for e in E.walk(factor):
        values = e.args[1:] if e.op == "where" else e.args
        combines = e.op in ("where", "mul") or (e.op == "div" and e.args[1].is_const)
        is_whole = e.op == "cast" and not e.args[0].dtype.is_floating_point
        finite[e] = (
            math.isfinite(e.value)
            if e.is_const
            else is_whole or (combines and all(map(finite.get, values)))
        )
        finite[e] &= not (e.op == "div" and e.args[1].value == 0)
    return finite[factor]


def _operand(follower: Follower, step: Step, probs: Value, layout: Layout, x: Any) -> Expr:
    """The probabilities stand in as the score."""
    return E.score(probs.dtype) if x is probs else follower.operand_of(step, x, layout)


def _scaled_by(e: Expr, found: Weighting, step: Step) -> Weighting:
    """`found`, and then `e`, which may only scale its input or zero it."""
    if e.op == "score":
        return found
    varying = [x for x in e.args if "score" in x.reads]
    if len(varying) != 1 or not varying[0].dtype.is_floating_point:
        raise cannot_fuse(step)
    (inner,), others = varying, [x for x in e.args if "score" not in x.reads]
    found = _scaled_by(inner, found, step)
    if e.op in ("cast", "narrow") and e.dtype.is_floating_point:
        return found
    if e.op == "mul" or (e.op == "div" and inner is e.args[0]):
        other = E.cast(others[0], found.factor.dtype)
        return found._replace(factor=E.apply(e.op, found.factor, other))
    if e.op == "where" and others[1].is_const and others[1].value == 0:
        condition = others[0] if inner is e.args[2] else ~others[0]
        return found._replace(
            factor=E.where(condition, 0.0, found.factor), zeroed=found.zeroed | condition
        )
    raise cannot_fuse(step)


def final_division(
    reader: Reader, product: Value, layout: Layout, scores: Layout, softmax: Softmax
) -> Value:
    """The division by the rows' sums that completes a softmax after the second product."""
    assert softmax.total is not None
    uses, (*others, division) = reader.uses(product), [*reader.uses(softmax.total)]
    rows: list[Dim] = [axes.leaves(dim) for i, dim in enumerate(scores) if i != softmax.dim]
    aligned = rows == [axes.leaves(dim) for i, dim in enumerate(layout) if i != softmax.dim]
    if (
        others
        or uses != [division]
        or not isinstance(division, Step)
        or division.first is not product
        or not aligned
    ):
        raise Declined("the exponentials are not divided by their sum alone")
    if reader.source(product, division.node) is None:
        raise Declined("the unnormalised result is written in place")
    return reader.value(division.node)
