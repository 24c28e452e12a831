"""The way on from a softmax to the product that takes its weights."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch

from inductor_ext.match import axes, pointwise
from inductor_ext.match.axes import Dim, Layout
from inductor_ext.match.calls import label_of
from inductor_ext.match.indexing import Follower
from inductor_ext.match.reader import Declined, Reader, Step, Value, describe_use
from inductor_ext.match.softmax import Softmax
from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr


class Tail(NamedTuple):
    """From the softmax to the node that holds the second product."""

    before: list[tuple[Step, Value]]  # each step, and its input that is the probabilities
    product: Step
    side: int  # which factor the probabilities are
    after: list[Step]


class Weighting(NamedTuple):
    """What happens to the probabilities before the second product."""

    factor: Expr
    zeroed: Expr = E.FALSE  # where it is zero by a selection, which wipes a NaN too
    kept: float = 1.0  # by dropout
    wipes_nan: bool = False


def _cannot_fuse(use: Any) -> Declined:
    return Declined(f"the probabilities {describe_use(use)}, which we can't fuse")


def find_tail(reader: Reader, softmax: Softmax) -> Tail:
    value, before = softmax.probs, []
    while (step := _sole_use(reader, softmax, value)).name not in ("bmm", "mm"):
        if not (axes.is_view(step) or pointwise.is_pointwise(step) or step.name == "dropout"):
            raise _cannot_fuse(step)
        before.append((step, value))
        value = step.output
    after, result, onward = [], step.output, reader.sole_path(step.output)
    while not result.is_result:
        view = next(onward, None)
        if view is None or not axes.is_view(view):
            raise Declined("the second product is part of a larger contraction")
        after.append(view)
        result = view.output
    return Tail(before, step, step.inputs.index(value), after)


def _sole_use(reader: Reader, softmax: Softmax, value: Value) -> Step:
    uses = [use for use in reader.uses(value) if _leads_on(reader, use, softmax)]
    if not uses:
        raise Declined("the probabilities are not used")
    if len(uses) > 1:
        other = next((use for use in uses if not isinstance(use, Step)), uses[-1])
        raise Declined(f"the probabilities {describe_use(other)} as well")
    (step,) = uses
    if not isinstance(step, Step) or not reader.source(value, step.node):
        raise _cannot_fuse(step)
    return step


def _leads_on(reader: Reader, use: Any, softmax: Softmax) -> bool:
    """Whether a use takes the probabilities out of the softmax, as one of its own copies may."""
    if use not in softmax.steps:
        return True
    copies = axes.is_copy(use) or use.name == "_to_copy"
    return copies and any(_leads_on(reader, later, softmax) for later in reader.uses(use.output))


def lay_out_tail(tail: Tail, layout: Layout) -> list[Layout]:
    """The layout of the probabilities before each step, and at the product."""
    layouts = [layout]
    for step, _ in tail.before:
        found = axes.forward(step, layouts[-1])
        if found is None:
            raise Declined(f"`{label_of(step.node)}` mixes the axes of the probabilities")
        layouts.append(found)
    return layouts


def weighting_of(
    tail: Tail, layouts: list[Layout], follower: Follower, dtype: torch.dtype
) -> Weighting:
    found = Weighting(E.const(1.0, dtype))
    for (step, probs), layout in zip(tail.before, layouts[1:]):
        if follower.training and step.output.cuts_gradient:
            raise Declined("the probabilities are detached")
        if follower.training and any(x.fake.requires_grad for x in step.inputs if x is not probs):
            raise Declined("the probabilities meet a tensor that needs a gradient")
        if axes.is_view(step):
            continue
        if step.name == "dropout":
            found = found._replace(kept=found.kept * (1 - float(step.args["p"])))
        elif step.name == "nan_to_num" and not step.args["nan"]:
            if not _is_finite(found.factor):
                raise Declined("`nan_to_num` follows a factor that may not be finite")
            found = found._replace(wipes_nan=True)
        else:
            operand = functools.partial(_operand, follower, step, probs, layout)
            found = _scaled_by(pointwise.translate(step, operand), found, step)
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
        raise _cannot_fuse(step)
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
    raise _cannot_fuse(step)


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
