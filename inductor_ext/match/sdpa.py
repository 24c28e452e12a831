"""A call of `scaled_dot_product_attention` as a site."""

from __future__ import annotations

import functools

import torch

from inductor_ext.match import axes, pages
from inductor_ext.match.axes import Dim, Layout
from inductor_ext.match.captures import Captures
from inductor_ext.match.indexing import Follower
from inductor_ext.match.operands import trace_operand
from inductor_ext.match.reader import Declined, Reader, Step, Value
from inductor_ext.match.site import Site, choose_frame
from inductor_ext.match.sums import Sum
from torch_tiles.score import expr as E
from torch_tiles.score import variants


def match_sdpa(reader: Reader, captures: Captures, step: Step) -> Site:
    args, out = step.args, step.output
    if any(n == 0 for x in step.inputs for n in x.shape):
        raise Declined("a tensor is empty")
    head_size, training = captures.head_size(args["query"], -1), out.fake.requires_grad
    *lead, rows = (axes.fresh(n) for n in out.shape[:-1])
    columns, features = (
        axes.fresh(args["key"].shape[-2]),
        (axes.fresh(head_size), axes.fresh(captures.head_size(out, -1))),
    )

    def layout(x: Value, *matrix: Dim) -> Layout:
        own = axes.broadcast_from(lead, x.shape[:-2])
        if own and own[-1] and x.shape[-3] != out.shape[-3]:  # `enable_gqa`
            split = axes.regroup(own[-1:], [x.shape[-3], out.shape[-3] // x.shape[-3]])
            if split is None:
                raise Declined("keys and values group the heads in ways that don't nest")
            own[-1] = split[0]
        return [*own, *matrix]

    trace = functools.partial(trace_operand, reader, captures, by=step.node, training=training)
    key = trace(args["key"], layout(args["key"], columns, features[0]), scalable=True)
    value = trace(args["value"], layout(args["value"], columns, features[1]), scalable=False)
    query = trace(args["query"], layout(args["query"], rows, features[0]), scalable=True)

    if args["scale"] is None and isinstance(head_size, torch.SymInt):
        scale = E.apply("rsqrt", E.cast(captures.number(head_size), torch.float64))
    else:
        scale = captures.number(head_size**-0.5 if args["scale"] is None else args["scale"])
    score = E.score(out.dtype) * (E.cast(scale, E.wide(out.dtype)) * (query.factor * key.factor))
    scores = [*lead, rows, columns]
    follower = Follower(reader, captures, rows, columns, training)
    total, bias = Sum(follower, step, 1.0, out.dtype), args["attn_mask"]
    if bias is not None and not total.absorb(bias, scores, step.node, score, 1.0):
        mask = follower.operand(args["attn_mask"], scores, step.node)
        score = variants.with_mask(
            score,
            mask
            if mask.dtype == torch.bool
            else E.rounded(mask, out.dtype)
            if args["attn_mask"].dtype != out.dtype and args["query"].dtype != out.dtype
            else mask,
        )
    if args["is_causal"]:
        score = variants.hide(score, axes.placeholder(columns) <= axes.placeholder(rows))
    keys = [key, *(addend.key for addend in total.addends)]
    frame = choose_frame(scores, rows, columns, features, [*keys, value])
    site = Site(
        step.node, step.node, [*lead, rows, features[1]], frame, query, key, value, out.dtype,
        score, dropout=float(args["dropout_p"]), nan_rows=False, addends=total.addends,
        checks=follower.checks,
    )  # fmt: skip
    return pages.finish(reader, captures, site)
