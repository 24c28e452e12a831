"""From a softmax, find the product that makes its scores and the one that takes its weights."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from inductor_ext.match import axes, pointwise
from inductor_ext.match.axes import Dim, Layout
from inductor_ext.match.captures import Captures
from inductor_ext.match.indexing import Follower, cuts_gradient
from inductor_ext.match.operands import Operand, trace_operand
from inductor_ext.match.reader import Declined, Reader, Step, Value
from inductor_ext.match.site import Site, assign_axes, choose_frame
from inductor_ext.match.softmax import Softmax
from inductor_ext.match.state import name_of
from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr
from torch_tiles.score.masking import masking_of

_PRODUCTS = ("bmm", "mm", "baddbmm")
_LONGEST_CHAIN = 100


def _factors(product: Step) -> list[Value]:
    return product.inputs[-2:]


def _describe(use: Step | Node) -> str:
    node = use.node if isinstance(use, Step) else use
    return "are returned" if node.op == "output" else f"are used by `{name_of(node)}`"


class _Tail(NamedTuple):
    """From the softmax to the node that holds the second product."""

    before: list[tuple[Step, Value]]  # each step, and its input that is the probabilities
    product: Step
    side: int  # which factor the probabilities are
    after: list[Step]


def _find_tail(reader: Reader, softmax: Softmax) -> _Tail:
    value, before = softmax.probs, []
    while True:
        uses = [
            use
            for use in reader.uses(value)
            if use not in softmax.steps or use.inputs != [value] or _leads_on(reader, use, softmax)
        ]  # type: ignore[union-attr]
        if len(uses) != 1:
            other = next(
                (u for u in uses if not isinstance(u, Step) or u.node.op == "output"),
                uses[-1] if uses else None,
            )
            raise Declined(
                f"the probabilities {_describe(other)} as well"
                if other
                else "the probabilities are not used"
            )
        (step,) = uses
        if (
            not isinstance(step, Step)
            or step.inputs.count(value) != 1
            or reader.source(value, step.node) is None
        ):
            raise Declined(f"the probabilities {_describe(step)}, which we can't fuse")
        if step.name in _PRODUCTS[:2]:
            break
        casts = step.name == "_to_copy" and step.output.dtype.is_floating_point
        if not (axes.is_view(step) or casts or step.name in ("dropout", "mul") or _zeroes(step)):
            raise Declined(f"the probabilities {_describe(step)}, which we can't fuse")
        before.append((step, value))
        value = step.output
    after, result = [], step.output
    while not result.is_result:
        onward = reader.uses(result)
        if len(onward) != 1 or not isinstance(onward[0], Step) or not axes.is_view(onward[0]):
            raise Declined("the second product is part of a larger contraction")
        after.append(onward[0])
        result = onward[0].output
    return _Tail(before, step, _factors(step).index(value), after)


def _zeroes(step: Step) -> bool:
    return (
        step.name == "masked_fill"
        and isinstance(step.args["value"], int | float)
        and step.args["value"] == 0
    )


def _leads_on(reader: Reader, step: Step, softmax: Softmax) -> bool:
    """Whether a step of the softmax also passes the probabilities on, as a copy may."""
    if not axes.is_copy(step) and step.name != "_to_copy":
        return False
    return any(
        use not in softmax.steps or _leads_on(reader, use, softmax)
        for use in reader.uses(step.output)
    )  # type: ignore[arg-type]


def _upstream(reader: Reader, softmax: Softmax, training: bool) -> list[Step]:
    """The views, pointwise steps and products that lead to the logits, in their order."""
    found: dict[Step, None] = {}

    def visit(value: Value, by: Node, depth: int) -> None:
        step = reader.source(value, by)
        if (
            step is None
            or step in found
            or depth > _LONGEST_CHAIN
            or (training and cuts_gradient(value))
        ):
            return
        if axes.is_view(step) or pointwise.is_pointwise(step):
            for operand in step.inputs:
                visit(operand, step.node, depth + 1)
        elif step.name not in _PRODUCTS:
            return
        found[step] = None

    visit(softmax.logits, softmax.reader, 0)
    return list(found)


class _Head(NamedTuple):
    """From the first product to the softmax."""

    product: Step
    chain: list[Step]
    layouts: dict[Value, Layout]
    side: int  # which factor the keys are


def _lay_out(reader: Reader, product: Step, steps: list[Step], softmax: Softmax) -> _Head:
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
            raise Declined(f"`{name_of(step.node)}` mixes the axes of the scores")
        layouts[step.output] = layout
        chain.append(step)
    if softmax.logits not in layouts:
        raise Declined("the scores are written in place through another view")
    keys = axes.leaves(layouts[softmax.logits][softmax.dim])
    for side in (1, 0):
        if keys == axes.leaves(layouts[product.output][side - 2]):
            return _Head(product, chain, layouts, side)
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


def _find_head(reader: Reader, softmax: Softmax, training: bool) -> _Head:
    """Of several products, the first that can be the query-key one; the others are captured."""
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
            inside = {product, *head.chain, *softmax.steps}
            held = [*head.layouts, *(x for step in softmax.steps for x in step.outputs)]
            for value in held:
                for use in reader.uses(value):
                    if use not in inside and not _carries_probs(value, softmax):
                        raise Declined(f"the scores {_describe(use)} as well")
            return head
        except Declined as declined:
            objection = objection if i else declined
    raise objection


def _carries_probs(value: Value, softmax: Softmax) -> bool:
    while value is not softmax.probs and value is not softmax.total:
        step = value.made_by
        if step is None or not (axes.is_copy(step) or step.name == "_to_copy"):
            return False
        value = step.first
    return True


def match_attention(reader: Reader, captures: Captures, anchor: Node, softmax: Softmax) -> Site:
    if softmax.logits.fake.numel() == 0:
        raise Declined("a tensor is empty")
    tail = _find_tail(reader, softmax)
    result = reader.value(tail.product.node)
    training = result.fake.requires_grad
    head = _find_head(reader, softmax, training)
    if training and any(cuts_gradient(step.output) for step, _ in tail.before):
        raise Declined("the probabilities are detached")
    if any(x.fake.numel() == 0 for step in (head.product, tail.product) for x in step.inputs):
        raise Declined("a tensor is empty")
    trace = functools.partial(trace_operand, reader, captures, training=training)

    *batch, rows, columns = head.layouts[head.product.output]
    features = axes.fresh(int(_factors(head.product)[0].shape[-1]))
    sides = [[*batch, rows, features], [*batch, features, columns]]
    key_dim, free = (columns, rows) if head.side else (rows, columns)

    scores_layout = head.layouts[softmax.logits]
    tail_layouts = _lay_out_tail(tail, scores_layout)
    *lead, outer, inner = tail_layouts[-1]
    if axes.leaves(outer if tail.side else inner) != axes.leaves(key_dim):
        raise Declined("the second product does not sum over the softmax's axis")
    values = _factors(tail.product)[1 - tail.side]
    value_features = axes.fresh(int(values.shape[-2 if tail.side else -1]))
    value_layout = (
        [*lead, value_features, key_dim] if tail.side else [*lead, key_dim, value_features]
    )
    out_layout: Any = (
        [*lead, value_features, inner] if tail.side else [*lead, outer, value_features]
    )
    for step in tail.after:
        out_layout = out_layout and axes.forward(step, out_layout)
    if out_layout is None:
        raise Declined("the result's axes are mixed")

    key, query = (
        trace(_factors(head.product)[i], sides[i], head.product.node, True)
        for i in (head.side, 1 - head.side)
    )
    value = trace(values, value_layout, tail.product.node, False)
    # A product may hold heads among its rows; the queries are the softmax's innermost of them.
    innermost = axes.leaves(free)[-1:]
    home = next(
        (
            axes.leaves(dim)
            for dim in scores_layout
            if innermost and innermost[0] in axes.leaves(dim)
        ),
        (),
    )
    query_dim = tuple(axis for axis in axes.leaves(free) if axis in home)

    follower = Follower(reader, captures, query_dim, key_dim, training)
    dtype = kernel_dtype(query, key, value)
    score = _score(head, follower, softmax, E.score(dtype) * (query.factor * key.factor))
    weight, dropout, zeroed = _weight(tail, tail_layouts, follower, score.dtype)
    if score.dtype != E.wide(dtype):
        raise Declined(f"the scores become {score.dtype}, while the inputs are {dtype}")
    if dropout and len(axes.leaves(*tail_layouts[-1])) > len(axes.leaves(*scores_layout)):
        raise Declined("one dropout mask serves several sets of values")
    sinks = softmax.sink and follower.operand(softmax.sink, scores_layout, softmax.reader)
    if softmax.total is not None:
        result = _divided(reader, result, out_layout, scores_layout, softmax)

    extra = tuple(
        axis for axis in axes.leaves(*tail_layouts[-1]) if axis not in axes.leaves(*scores_layout)
    )
    frame = choose_frame(
        [*scores_layout, extra] if extra else scores_layout,
        query_dim,
        key_dim,
        (features, value_features),
        key,
        value,
    )
    assigned: Callable[[Any], Any] = lambda e: e and assign_axes(e, frame, captures)  # noqa: E731
    score, weight, sinks, zeroed = map(assigned, (score, weight, sinks, zeroed))
    nan_rows = softmax.nan_rows and zeroed is E.FALSE
    # Zeroing differs from multiplying on a row of NaN, which is only known to be wiped whole if
    # the same mask made it.
    if zeroed is not E.FALSE and masking_of(score).visible not in (~zeroed, E.TRUE):
        raise Declined("the probabilities are zeroed under another mask than the scores")
    return Site(
        anchor,
        result.node,
        out_layout,
        frame,
        query,
        key,
        value,
        dtype,
        score,
        weight,
        sinks,
        dropout,
        nan_rows,
    )


def kernel_dtype(*operands: Operand) -> torch.dtype:
    dtype = functools.reduce(torch.promote_types, (operand.dtype for operand in operands))
    if not dtype.is_floating_point:
        raise Declined(f"the inputs are {dtype}")
    return dtype


def _lay_out_tail(tail: _Tail, layout: Layout) -> list[Layout]:
    """The layout of the probabilities before each step, and at the product."""
    layouts = [layout]
    for step, _ in tail.before:
        found = axes.forward(step, layouts[-1])
        if found is None:
            raise Declined(f"`{name_of(step.node)}` mixes the axes of the probabilities")
        layouts.append(found)
    return layouts


def _score(head: _Head, follower: Follower, softmax: Softmax, product: Expr) -> Expr:
    step, layout = head.product, head.layouts[head.product.output]
    if step.name == "baddbmm":
        alpha, beta = (
            E.cast(follower.captures.number(step.args[name]), product.dtype)
            for name in ("alpha", "beta")
        )
        product = product * alpha
        if not (beta.is_const and beta.value == 0):
            added = E.cast(follower.operand(step.first, layout, step.node), product.dtype)
            product = E.narrow(product + added * beta, step.output.dtype)
    found = {step.output: product}
    for step in head.chain:

        def operand(x: Any, step: Step = step) -> Expr:
            known = found.get(x) if isinstance(x, Value) else None
            return known or follower.operand(x, head.layouts[step.output], step.node)

        found[step.output] = (
            found[step.first] if axes.is_view(step) else pointwise.translate(step, operand)
        )
    return found[softmax.logits]


def _weight(
    tail: _Tail, layouts: list[Layout], follower: Follower, dtype: torch.dtype
) -> tuple[Expr | None, float, Expr]:
    """What multiplies the probabilities, the rate of dropout, and where they are zeroed."""
    weight, kept, zeroed = E.const(1.0, dtype), 1.0, E.FALSE
    for (step, probs), layout in zip(tail.before, layouts[1:]):
        if step.name == "dropout" and step.args["train"]:
            kept *= 1 - float(step.args["p"])
        elif step.name == "masked_fill":
            zeroed |= follower.operand(step.args["mask"], layout, step.node)
        elif step.name == "mul":
            other = next(x for x in step.args.values() if x is not probs)
            if isinstance(other, Value) and other.fake.requires_grad and follower.training:
                raise Declined("the probabilities are multiplied by a tensor that needs a gradient")
            weight = weight * E.cast(follower.operand(other, layout, step.node), dtype)
    weight = E.where(zeroed, 0.0, weight)
    return None if weight.is_const and weight.value == 1 else weight, round(1 - kept, 12), zeroed


def _divided(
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
