"""A sum of products in the scores is one product of wider queries and keys."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.fx import Node

from inductor_ext.match import axes, pointwise
from inductor_ext.match.axes import Dim, Layout
from inductor_ext.match.indexing import Follower
from inductor_ext.match.operands import AttentionOperand, trace_operand
from inductor_ext.match.pointwise import Unsupported
from inductor_ext.match.reader import Declined, Step, Value
from torch_tiles.cpu.processor import FEW_ROWS
from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr
from torch_tiles.score.masking import slope
from torch_tiles.sizes import known


class Addend(NamedTuple):
    """Further features of the queries and keys."""

    query: AttentionOperand
    key: AttentionOperand
    features: Dim
    factor: float  # on these queries


class Sum:
    """The products that join the `first`, whose own operands were scaled by `factor`."""

    def __init__(self, follower: Follower, first: Step, factor: float, dtype: torch.dtype) -> None:
        self.follower, self.first, self.factor, self.dtype = follower, first, factor, dtype
        self.product = E.score(dtype) * factor
        self.addends: list[Addend] = []

    def absorb(self, x: Value, layout: Layout, by: Node, beside: Expr, gain: float) -> bool:
        """Whether `beside + gain * x` is `beside` over wider operands, which are then noted."""
        # A few rows of scores are smaller than the copy of the keys that widening takes.
        if known(axes.size_of(self.follower.query) <= FEW_ROWS):
            return False
        try:
            terms = self._terms(x, axes.broadcast_from(layout, x.shape), by)
            found = [self._addend(step, at, gain * _ratio(e, beside)) for step, at, e in terms]
        except (Declined, Unsupported):
            return False
        self.addends += found
        return True

    def _terms(self, value: Value, layout: Layout, by: Node) -> list[tuple[Step, Layout, Expr]]:
        """Each product that the value sums, its layout, and how it is scaled."""
        reader, captures = self.follower.reader, self.follower.captures
        step = reader.source(value, by)
        cut = self.follower.training and value.cuts_gradient
        if step is None or cut or len(reader.uses(value)) > 1:
            raise Unsupported("a term that is built anyway")
        if step.name in ("bmm", "mm") and value.dtype == self.first.output.dtype:
            return [(step, layout, self.product)]
        widens = step.name == "_to_copy" and value.dtype == E.wide(step.first.dtype)
        if widens and step.first.fake.device == value.fake.device:
            return self._terms(step.first, layout, step.node)
        if axes.is_view(step) and (before := axes.backward(step, layout)) is not None:
            return self._terms(step.first, before, step.node)
        if step.name in ("mul", "div", "neg") and step.inputs == [step.first]:

            def scaled(e: Expr) -> Expr:
                return pointwise.translate(
                    step, lambda x: e if x is step.first else captures.number(x, may_vary=True)
                )

            return [(s, at, scaled(e)) for s, at, e in self._terms(step.first, layout, step.node)]
        if is_plain_sum(step):
            left, right = (
                self._terms(x, axes.broadcast_from(layout, x.shape), step.node) for x in step.inputs
            )
            return left + [(s, at, e if step.name == "add" else -e) for s, at, e in right]
        raise Unsupported("no product")

    def _addend(self, product: Step, layout: Layout, ratio: float) -> Addend:
        follower, (*batch, rows, columns) = self.follower, layout
        queries, keys = axes.leaves(follower.query), axes.leaves(follower.key)
        if keys not in (axes.leaves(rows), axes.leaves(columns)) or not product.first.fake.numel():
            raise Unsupported("a product of something else than keys")
        features = axes.fresh(follower.captures.head_size(product.first, -1))
        left, right = (
            trace_operand(
                follower.reader, follower.captures, x, at, product.node, True, follower.training
            )
            for x, at in zip(
                product.inputs, ([*batch, rows, features], [*batch, features, columns])
            )
        )
        query, key = (left, right) if axes.leaves(columns) == keys else (right, left)
        is_square = set(axes.leaves(follower.query)) <= set(axes.leaves(*query.layout))
        if not is_square or set(axes.leaves(queries)) & set(axes.leaves(*key.layout)):
            raise Unsupported("a bias for each key, or keys for each query")
        if any(torch.promote_types(x.dtype, self.dtype) != self.dtype for x in (query, key)):
            raise Unsupported("operands that are wider than the kernel's")
        factor = ratio * query.factor * key.factor / self.factor
        # Float16 has too little range for queries to carry any but a mild factor.
        limit = 16 if self.dtype == torch.float16 else 2**20
        if not 1 / limit <= abs(factor) <= limit:
            raise Unsupported("terms of very different scales")
        return Addend(query, key, features, factor)


def is_plain_sum(step: Step) -> bool:
    is_of_two = step.name in ("add", "sub") and len(set(step.inputs)) == 2
    return is_of_two and isinstance(step.args["alpha"], int | float) and step.args["alpha"] == 1


def _ratio(term: Expr, beside: Expr) -> float:
    if term is beside:  # even if their scale is only known at run time
        return 1.0
    ours, theirs = slope(term), slope(beside)
    if not ours or not theirs:
        raise Unsupported("terms that are not scaled by constants")
    return ours / theirs
