"""The way back from a softmax to the product that makes its scores."""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

from torch.fx import Node

from inductor_ext.match import axes, pointwise
from inductor_ext.match.axes import Layout
from inductor_ext.match.calls import label_of
from inductor_ext.match.indexing import TRIANGLES
from inductor_ext.match.reader import Declined, Reader, Step, Value, describe_use
from inductor_ext.match.softmax import Softmax
from inductor_ext.match.sums import Sum, is_plain_sum
from inductor_ext.match.tails import PRODUCTS, ends_of, feeds
from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr

_PRODUCTS = (*PRODUCTS, "baddbmm")
_LONGEST_CHAIN = 100


class Head(NamedTuple):
    """From the first product to the softmax."""

    product: Step
    chain: list[Step]
    layouts: dict[Value, Layout]
    side: int  # which factor the keys are


def find_head(reader: Reader, softmax: Softmax, result: Node, training: bool) -> Head:
    """Of several products, the first that can be the query-key one; the others join it, or
    are captured."""
    steps = _upstream(reader, softmax, training)
    products = [step for step in steps if step.name in _PRODUCTS]
    objection = Declined(
        "the scores don't come from a matrix product through pointwise ops and views alone"
    )
    for i, product in enumerate(
        sorted(products, key=lambda step: (step.name == "mm", reader.writes.position[step.node]))
    ):
        try:
            head = _lay_out(reader, product, steps, softmax)
            for use in other_uses(reader, head, softmax):
                if not _may_share(reader, use, softmax, result):
                    raise Declined(f"the scores {describe_use(use)} as well")
            return head
        except Declined as declined:
            objection = objection if i else declined
    raise objection


def other_uses(reader: Reader, head: Head, softmax: Softmax) -> list[Step | Node]:
    """Of the scores, anywhere between the product and the probabilities."""
    inside = {head.product, *head.chain, *softmax.steps, softmax.lse}
    held = [*head.layouts, *(x for step in softmax.steps for x in step.outputs)]
    scores = [x for x in held if not _carries_probs(x, softmax)]
    return [use for x in scores for use in reader.uses(x) if use not in inside]


def _may_share(reader: Reader, use: Step | Node, softmax: Softmax, result: Node) -> bool:
    """Whether the scores are only returned, or their maximum is taken, apart from the site.

    What came back into it, as a top-k threshold does, would be rounded unlike our own scores.
    """

    def is_harmless(end: Step | Node) -> bool:
        if not isinstance(end, Step):
            return end.op == "output"
        is_site = not softmax.normalises and end.name in (*PRODUCTS, "sum")
        return is_site or (end.name in ("amax", "max") and not feeds(end, result))

    return all(map(is_harmless, ends_of(reader, use)))


def score_of(head: Head, softmax: Softmax, total: Sum) -> Expr:
    """Further products that are added to the first join the `total`."""
    step, layout = head.product, head.layouts[head.product.output]
    follower, product = total.follower, total.product
    if step.name == "baddbmm":
        alpha, beta = (
            E.cast(follower.captures.number(step.args[name]), product.dtype)
            for name in ("alpha", "beta")
        )
        product = product * alpha
        needs_input = not (beta.is_const and beta.value == 0)
        if needs_input and not (
            beta.is_const and total.absorb(step.first, layout, step.node, product, beta.value)
        ):
            added = E.cast(follower.operand(step.first, layout, step.node), product.dtype)
            product = E.narrow(product + added * beta, step.output.dtype)
    found, has_forked = {step.output: product}, False
    readers = collections.Counter(x for step in head.chain for x in step.inputs)
    for step in head.chain:
        has_forked |= any(readers[x] > 1 for x in step.inputs if x in head.layouts)
        if is_plain_sum(step) and not has_forked:
            scores, other = step.inputs if step.first in found else step.inputs[::-1]
            sign = 1.0 if step.name == "add" else -1.0
            if total.absorb(other, head.layouts[step.output], step.node, found[scores], sign):
                sign = 1.0 if scores is step.first else sign
                found[step.output] = E.cast(found[scores], E.wide(step.output.dtype)) * sign
                continue

        def operand(x: Any, step: Step = step) -> Expr:
            known = found.get(x) if isinstance(x, Value) else None
            return known or follower.operand_of(step, x, head.layouts[step.output])

        if step.name in TRIANGLES:
            kept = follower.triangle(step, head.layouts[step.output])
            found[step.output] = E.where(kept, found[step.first], 0)
        elif axes.is_view(step):
            found[step.output] = found[step.first]
        else:
            found[step.output] = pointwise.translate(step, operand)
    return found[softmax.logits]


def _upstream(reader: Reader, softmax: Softmax, training: bool) -> list[Step]:
    """The views, pointwise steps and products that lead to the logits, in their order."""
    found: dict[Step, None] = {}

    def visit(value: Value, by: Node, depth: int) -> None:
        step = reader.source(value, by)
        if (
            step is None
            or step in found
            or depth > _LONGEST_CHAIN
            or (training and value.cuts_gradient)
        ):
            return
        if axes.is_view(step) or pointwise.is_pointwise(step) or step.name in TRIANGLES:
            for operand in step.inputs:
                visit(operand, step.node, depth + 1)
        elif step.name not in _PRODUCTS:
            return
        found[step] = None

    visit(softmax.logits, softmax.reader, 0)
    return list(found)


def _lay_out(reader: Reader, product: Step, steps: list[Step], softmax: Softmax) -> Head:
    layouts = {product.output: [axes.fresh(n) for n in product.output.shape]}
    chain = []
    for step in steps:
        scored = [x for x in step.inputs if x in layouts]
        if not scored:
            continue
        if any(reader.source(x, step.node) is None for x in scored):
            raise Declined("the scores are written in place through another view")
        if axes.is_view(step):
            layout = axes.forward(step, layouts[scored[0]])
        else:
            layout = _merge([layouts[x] for x in scored], step.output.shape)
        if layout is None:
            raise Declined(f"`{label_of(step.node)}` mixes the axes of the scores")
        layouts[step.output] = layout
        chain.append(step)
    if softmax.logits not in layouts:
        raise Declined("the scores are written in place through another view")
    keys = axes.leaves(layouts[softmax.logits][softmax.dim])
    for side in (1, 0):
        if set(keys) == set(axes.leaves(layouts[product.output][side - 2])):
            return Head(product, chain, layouts, side)
    raise Declined("the softmax is not along the keys of a product")


def _merge(layouts: list[Layout], shape: tuple[int, ...]) -> Layout | None:
    """Of a pointwise op's result, if all its operands that hold scores hold them in one order."""
    padded = [[()] * (len(shape) - len(layout)) + layout for layout in layouts]
    options = [{axes.leaves(dim) for dim in dims if dim} for dims in zip(*padded)]
    merged = [next(iter(option), ()) for option in options]
    distinct = axes.leaves(*merged)
    if any(len(option) > 1 for option in options) or len(set(distinct)) < len(distinct):
        return None
    return axes.broadcast_to(merged, shape)


def _carries_probs(value: Value, softmax: Softmax) -> bool:
    while value is not softmax.probs and value is not softmax.total:
        step = value.made_by
        if step is None or not (axes.is_copy(step) or step.name == "_to_copy"):
            return False
        value = step.first
    return True
