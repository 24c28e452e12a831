"""Follow a query, key or value back past the ops that the kernel does for free."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from inductor_ext.match import axes
from inductor_ext.match.axes import Axis, Dim, Layout
from inductor_ext.match.captures import Captures, Read
from inductor_ext.match.reader import Declined, Reader, Step, Value
from torch_tiles.score import expr as E

_LARGEST_FACTOR = 2**20  # a more extreme one may be what keeps the product in range
_GATHERS = ("index", "index_select", "gather", "embedding")


class Cut(NamedTuple):
    """A slice that is yet to be taken: one output of `step`, along the axis `whole`."""

    step: Step
    output: int
    whole: Axis
    part: Dim  # the axes that it leaves


class AttentionOperand(NamedTuple):
    read: Read
    layout: Layout  # it is shared along the axes that this lacks
    dtype: torch.dtype  # the narrowest that it had on the way
    factor: float  # that was applied on the way
    gather: tuple[Step, Layout] | None = None  # that made it, and the layout of its output
    cuts: Sequence[Cut] = ()


def _constant_factor(step: Step, captures: Captures) -> float | None:
    other = step.args.get("other")
    if (
        step.name not in ("mul", "div")
        or isinstance(other, Value)
        or step.args.get("rounding_mode")
    ):
        return None
    if not isinstance(step.first, Value) or step.first.dtype != step.output.dtype:
        return None
    number = captures.number(other, may_vary=True)
    if not number.is_const or number.value == 0:
        return None
    return number.value if step.name == "mul" else 1 / number.value


def trace_operand(
    reader: Reader,
    captures: Captures,
    value: Value,
    layout: Layout,
    by: Node,
    scalable: bool,
    training: bool,
) -> AttentionOperand:
    """Stops at the first node before the last repeat, widening or (if `scalable`) scale.

    A scale is never moved past a cast, which would then round or overflow other values.
    """
    best, gained, factor, dtype = None, True, 1.0, value.dtype
    while True:
        if value.is_result and gained:
            best, gained = AttentionOperand(Read(value.node, by), layout, dtype, factor), False
        step = reader.source(value, by)
        if step is None or (training and value.cuts_gradient):
            break
        if axes.is_view(step) or step.name == "repeat":
            before = axes.backward(step, layout)
            if before is None:
                break
            gained |= len(axes.leaves(*before)) < len(axes.leaves(*layout))
            layout = before
        elif (
            step.name == "_to_copy"
            and step.first.fake.device == value.fake.device
            and step.first.fake.is_floating_point()
        ):
            if E.wide(step.first.dtype) == value.dtype == dtype != step.first.dtype:
                gained, dtype = True, step.first.dtype
            elif step.first.dtype != value.dtype and value.dtype != dtype:
                break
            scalable &= step.first.dtype == value.dtype
        elif scalable and (found := _constant_factor(step, captures)):
            if not 1 / _LARGEST_FACTOR < abs(factor * found) < _LARGEST_FACTOR:
                break
            gained, factor = True, factor * found
        else:
            if best and not gained and step.name in _GATHERS:
                best = best._replace(gather=(step, layout))
            break
        value, by = step.first, step.node
    if best is None:
        raise Declined("an operand is computed inside the same call as the product")
    return best
