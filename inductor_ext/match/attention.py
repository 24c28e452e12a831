"""Hand-written attention as a site: join the two ways from its softmax."""

from __future__ import annotations

import functools
import itertools
import math

import torch
from torch.fx import Node

from inductor_ext.match import axes, maxima, pages, scores, weights
from inductor_ext.match.axes import Dim, Layout
from inductor_ext.match.captures import Captures
from inductor_ext.match.indexing import Follower
from inductor_ext.match.operands import trace_operand
from inductor_ext.match.reader import Declined, Reader, Step, Value
from inductor_ext.match.site import Site, assign_axes, choose_frame
from inductor_ext.match.state import example
from inductor_ext.match.sums import Sum
from inductor_ext.match.tails import Tail, cannot_fuse
from torch_tiles.score import expr as E
from torch_tiles.score.derivative import gradients
from torch_tiles.score.expr import Expr
from torch_tiles.score.masking import masking_of


def match_attention(reader: Reader, captures: Captures, anchor: Node, tail: Tail) -> Site:
    softmax = tail.softmax
    if softmax.logits.fake.numel() == 0:
        raise Declined("a tensor is empty")
    result = reader.value(tail.product.node)
    training = result.fake.requires_grad
    head = scores.find_head(reader, softmax, result.node, training)
    if any(x.fake.numel() == 0 for step in (head.product, tail.product) for x in step.inputs):
        raise Declined("a tensor is empty")
    if not head.product.output.dtype.is_floating_point:
        raise Declined(f"the inputs are {head.product.output.dtype}")
    trace = functools.partial(trace_operand, reader, captures, training=training)

    factors = head.product.inputs[-2:]
    *batch, rows, columns = head.layouts[head.product.output]
    features = axes.fresh(captures.head_size(factors[0], -1))
    sides = [[*batch, rows, features], [*batch, features, columns]]
    key_dim, free = (columns, rows) if head.side else (rows, columns)
    layout = head.layouts[softmax.logits]
    tail_layouts, parts = weights.lay_out_tail(tail, layout)
    value_features, value_layout, result_layout = _lay_out_values(
        captures, tail, tail_layouts[-1], key_dim
    )
    key, query = (
        trace(factors[i], sides[i], head.product.node, True) for i in (head.side, 1 - head.side)
    )
    sums_rows = tail.product.name == "sum"
    if sums_rows:
        value = key._replace(gather=None)
    else:
        value = trace(tail.product.inputs[1 - tail.side], value_layout, tail.product.node, False)
    if softmax.total is not None:
        if parts or sums_rows or any(link.is_sum for link in tail.before):
            raise Declined("the exponentials are not divided by their sum alone")
        result = weights.final_division(reader, result, result_layout, layout, softmax)

    steps = [head.product, *head.chain, *softmax.steps, *(link.step for link in tail.before)]
    precision = _precision(reader, result, steps)
    dtype = functools.reduce(torch.promote_types, (query.dtype, key.dtype, value.dtype, precision))

    def follow(query_dim: Dim) -> tuple[Sum, Expr]:
        follower = Follower(reader, captures, query_dim, key_dim, training)
        total = Sum(follower, head.product, query.factor * key.factor, dtype)
        return total, scores.score_of(head, softmax, total)

    candidates = _row_dims(free, layout)
    total, score = follow(candidates[0])
    if (query_dim := _queries_among(candidates, key_dim, score)) is not candidates[0]:
        total, score = follow(query_dim)
    if score.dtype != E.wide(dtype):
        raise Declined(f"the scores become {score.dtype}, while the inputs are {dtype}")
    keys = [key, *(addend.key for addend in total.addends)]
    operands = [query, *keys, *(addend.query for addend in total.addends)]
    learns = training and any(example(x.read.node).requires_grad for x in operands)
    if learns and gradients(score, (E.score(dtype),))[0].is_const:
        raise Declined("no gradient flows from the softmax to the product")
    follower, sink = total.follower, softmax.sink
    weighting = weights.weighting_of(tail, tail_layouts, follower, score.dtype)
    sinks = sink and follower.operand(sink.logit, layout, sink.reader)

    scored = axes.leaves(*layout)
    extra = tuple(
        dict.fromkeys(x for at in tail_layouts for x in axes.leaves(*at) if x not in scored)
    )
    if extra and (weighting.kept < 1 or softmax.lse):
        raise Declined("one softmax, with its dropout or its sums, serves several sets of values")
    if parts and softmax.lse:
        raise Declined("the log-sum-exp of all rows is used, and the probabilities of some")
    whole = [*layout, extra] if extra else layout
    frame = choose_frame(
        whole, query_dim, key_dim, (features, value_features), [*keys, value], parts
    )
    has_state = softmax.normalises and not (
        extra or parts or sums_rows or (sink and not sink.is_late)
    )
    site = Site(
        anchor, result.node, result_layout, frame, query, key, value, dtype, score,
        weight=weighting.factor,
        row_factor=weighting.row_factor,
        sinks=sinks and (sinks if sinks.dtype.is_floating_point else E.cast(sinks, score.dtype)),
        late_sinks=bool(sink and sink.is_late),
        normalises=softmax.normalises,
        sums_rows=sums_rows,
        dropout=round(1 - weighting.kept, 12),
        wipes_nan=weighting.wipes_nan,
        lse=None if sums_rows else maxima.row_sums(reader, softmax, layout, result.node),
        maxima=[*maxima.find_maxima(reader, head, softmax, result.node)] if has_state else [],
        addends=total.addends,
        product=head.product.node,
        checks=follower.checks,
    )  # fmt: skip
    site = pages.finish(reader, captures, site)
    zeroed = assign_axes(weighting.zeroed, site.frame, captures)
    site.nan_rows = softmax.nan_rows and not site.wipes_nan and _keeps_nan_rows(site.score, zeroed)
    return site


def _lay_out_values(
    captures: Captures, tail: Tail, probs: Layout, keys: Dim
) -> tuple[Dim, Layout, Layout]:
    """The values' features, the values' layout, and the result's."""
    if tail.product.name == "sum":
        dims = {d % len(probs) for d in tail.product.args.get("dim") or ()}
        if not dims or set(axes.leaves(*(probs[d] for d in dims))) != set(axes.leaves(keys)):
            raise cannot_fuse(tail.product)
        kept = [dim for d, dim in enumerate(probs) if d not in dims or tail.product.args["keepdim"]]
        return (), [], _viewed(tail.after, axes.without(kept, axes.leaves(keys)))
    *lead, outer, inner = probs
    summed = outer if tail.side else inner  # an einsum may take an image's axes in any order
    if set(axes.leaves(summed)) != set(axes.leaves(keys)):
        raise Declined("the second product does not sum over the softmax's axis")
    features = axes.fresh(captures.head_size(tail.product.output, -2 if tail.side else -1))
    values = [*lead, features, summed] if tail.side else [*lead, summed, features]
    result = [*lead, features, inner] if tail.side else [*lead, outer, features]
    return features, values, _viewed(tail.after, result)


def _viewed(views: list[Step], layout: Layout) -> Layout:
    for step in views:
        if (viewed := axes.forward(step, layout)) is None:
            raise Declined("the result's axes are mixed")
        layout = viewed
    return layout


def _row_dims(rows: Dim, layout: Layout) -> list[Dim]:
    """A product may hold heads among its rows. These are its rows' axes by the softmax's
    dimensions, the innermost first."""
    rows = axes.leaves(rows)
    dims = [tuple(axis for axis in rows if axis in axes.leaves(dim)) for dim in layout]
    return sorted(filter(None, dims), key=lambda dim: -rows.index(dim[-1])) or [()]


def _queries_among(candidates: list[Dim], keys: Dim, score: Expr) -> Dim:
    """The innermost, unless only another is paired with the keys, as a mask pairs positions."""
    used: dict[Expr, set[axes.Axis]] = {}
    for e in E.walk(score) if len(candidates) > 1 else ():
        own = set(axes.leaves(e.value)) if e.op == "axes" else set()
        used[e] = own.union(*(used[x] for x in e.args))
    rows = set(axes.leaves(*candidates))

    def is_paired(dim: Dim) -> bool:
        own = set(axes.leaves(dim))
        # What varies with the head and the key, such as ALiBi, is no evidence of a mask.
        may_be_positions = axes.equal(axes.size_of(dim), axes.size_of(keys))
        return any(
            not found.isdisjoint(axes.leaves(keys)) and set() < found & rows <= own
            for e, found in used.items()
            if may_be_positions or dim is candidates[0] or e.op in ("lt", "le")
        )

    return next(filter(is_paired, candidates), candidates[0])


def _precision(reader: Reader, result: Value, steps: list[Step]) -> torch.dtype:
    """The narrowest dtype that the result has before anything reads it.

    Our kernels leave out the roundings on the way, so none may be coarser than that.
    """
    casts = itertools.takewhile(
        lambda step: axes.is_view(step) or step.name == "_to_copy", reader.sole_path(result)
    )

    def coarsest(*values: Value) -> torch.dtype:
        dtypes = (x.dtype for x in values if x.dtype.is_floating_point)
        return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)

    kept = [result, *(step.output for step in casts if step.output.dtype.itemsize > 1)]
    precision = coarsest(*kept)
    if (rounding := coarsest(*kept, *(step.output for step in steps))) != precision:
        raise Declined(f"a rounding to {rounding} on the way would show in the {precision} result")
    return precision


def _keeps_nan_rows(score: Expr, zeroed: Expr) -> bool:
    """A row of NaN is only known to be wiped whole, or not at all, under the scores' own mask."""
    if zeroed is E.FALSE:
        return True
    if score.op == "where":
        for hidden, fill in ((score.args[0], score.args[1]), (~score.args[0], score.args[2])):
            if hidden is zeroed and fill.is_const and math.isfinite(fill.value):
                return True
    if masking_of(score).visible is not ~zeroed:
        raise Declined("the probabilities are zeroed under another mask than the scores")
    return False
