"""Follow keys and values back through casts and scales, to a cache of 8 bits."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

import torch
from torch.fx import Node

from inductor_ext.match import axes, forward_mode
from inductor_ext.match.axes import Axis, Dim, Layout
from inductor_ext.match.captures import Captures
from inductor_ext.match.indexing import Follower
from inductor_ext.match.operands import AttentionOperand, Cut, trace_operand
from inductor_ext.match.pointwise import Unsupported
from inductor_ext.match.reader import Declined, Reader, Step, Value
from inductor_ext.match.site import Site, choose_frame
from inductor_ext.match.state import example
from torch_tiles.ops.quantized_cache import is_readable
from torch_tiles.score import expr as E
from torch_tiles.score.dequantization import CACHE_DTYPES
from torch_tiles.score.expr import Expr

_FARTHEST = 60  # steps
_Path = list[tuple[Step, Value]]  # each step, last first, and its input that the cache went into


def fold_scales(reader: Reader, captures: Captures, site: Site) -> Site:
    """The site over its stored keys and values, with their scales on its scores and weights.

    What is no more than cast and scaled alike along the head is folded, and only in inference.
    """
    learns = example(site.result).requires_grad or forward_mode.is_inside(site.result)
    if learns or site.sums_rows or not site.normalises or site.dtype == torch.float64:
        return site
    frame, follower = site.frame, _CacheFollower(reader, captures, site)
    keys = None if site.addends else follower.stored(site.key, frame.key_features)
    values = follower.stored(site.value, frame.value_features)
    if not keys and not values:
        return site
    site = dataclasses.replace(site, checks=site.checks + follower.checks)
    if keys:
        product = E.score(site.dtype)
        site.key, site.score = keys[0], E.substitute(site.score, {product: product * keys[1]})
    if values:
        site.value, site.weight = values[0], values[1] * (site.weight or 1.0)
    # The cache may be shared by heads that its dequantised copy was not.
    operands = [site.key, site.value, *(addend.key for addend in site.addends)]
    spread = [x._replace(layout=[*x.layout, *(cut.part for cut in x.cuts)]) for x in operands]
    features = frame.key_features, frame.value_features
    shared = choose_frame(frame.score_dims, frame.query, frame.key, features, spread)
    site.frame = shared._replace(pinned=frame.pinned)
    return site


class _CacheFollower(Follower):
    def __init__(self, reader: Reader, captures: Captures, site: Site) -> None:
        super().__init__(reader, captures, site.frame.query, site.frame.key, training=False)
        self.dtype = site.dtype

    def stored(
        self, operand: AttentionOperand, features: Dim
    ) -> tuple[AttentionOperand, Expr] | None:
        """The tensor of 8 bits that the operand is made from, and what multiplies it."""
        value = self.reader.value(operand.read.node)
        for path in self._paths(value, operand.read.reader, set()):
            with contextlib.suppress(Unsupported, Declined):
                return self._along(path, operand, features)
        return None

    def _paths(self, value: Value, by: Node, seen: set[Value]) -> Iterator[_Path]:
        """A quick look, which splits no axis and adds no guard."""
        if value.dtype in CACHE_DTYPES:
            yield []
            return
        is_new = value not in seen and len(seen) < _FARTHEST and value.dtype.is_floating_point
        seen.add(value)
        step = self.reader.source(value, by) if is_new else None
        for x in _carriers(step) if step else ():
            if step and x.fake.device == value.fake.device:
                yield from ([(step, x), *rest] for rest in self._paths(x, step.node, seen))

    def _along(
        self, path: _Path, operand: AttentionOperand, features: Dim
    ) -> tuple[AttentionOperand, Expr]:
        value, by = self.reader.value(operand.read.node), operand.read.reader
        layout, cuts = operand.layout, list[Cut]()
        scale, coarsest = E.const(1.0, E.wide(self.dtype)), _epsilon(operand.dtype)
        for step, source in path:
            coarsest = max(coarsest, _epsilon(value.dtype))
            if step.name in ("mul", "div"):
                if coarsest > _epsilon(self.dtype):
                    raise Unsupported("a rounding that would show in the result")
                other = step.args["other"] if source is step.first else step.first
                factor = E.cast(self.operand_of(step, other, layout), scale.dtype)
                scale = E.apply(step.name, scale, factor)
                layout = axes.broadcast_from(layout, source.shape)
            elif step.name != "_to_copy":
                layout = self._before(step, value, layout, cuts)
            value, by = source, step.node
        if not axes.read_by(scale).isdisjoint(axes.leaves(features)):
            raise Unsupported("scales along the head")
        if not is_readable(value.dtype, value.fake.device):
            raise Unsupported("a dtype that this card can't read")
        found = trace_operand(self.reader, self.captures, value, layout, by, False, False)
        return found._replace(factor=operand.factor, cuts=cuts[::-1]), scale

    def _before(self, step: Step, value: Value, layout: Layout, cuts: list[Cut]) -> Layout:
        """Through a view, or a slice, which is noted in `cuts`."""
        if axes.is_view(step) or step.name == "repeat":
            if (before := axes.backward(step, layout)) is None:
                raise Unsupported("a reshape that mixes axes")
            return before
        before = self._before_view(step, value, layout)
        d, keeps_dim = step.args["dim"] % len(before), len(before) == len(layout)
        if before[d] and not (keeps_dim and before[d] == layout[d]):
            whole = Axis(step.first.shape[d], position=self._position(before[d]))
            before[d] = (whole,)
            cuts.append(Cut(step, step.outputs.index(value), whole, layout[d] if keeps_dim else ()))
        return before


def _carriers(step: Step) -> list[Value]:
    """The inputs whose elements the step only moves, casts or scales."""
    if step.name == "mul":
        return step.inputs
    divides = step.name == "div" and not step.args.get("rounding_mode")
    moves = axes.is_view(step) or step.name in (*axes.PARTS, "repeat", "_to_copy")
    return [step.first] if (divides or moves) and isinstance(step.first, Value) else []


def _epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point else 1.0
