"""Attention's reverse-mode derivative."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiles.arguments import BackwardArguments, ForwardArguments
from torch_tiles.ops import higher_derivatives as higher
from torch_tiles.ops.attention_layouts import work_of
from torch_tiles.ops.library import Gradient, Implementation, define
from torch_tiles.ops.quantized_cache import derivative_dtype
from torch_tiles.portable import attention as portable
from torch_tiles.portable.chunks import Chunked
from torch_tiles.portable.pages import gathered, scattered
from torch_tiles.portable.softmax import weigh
from torch_tiles.routes import Work
from torch_tiles.score import expr as E
from torch_tiles.sizes import hint


def gradients_of(
    args: ForwardArguments,
    needs: ForwardArguments,
    results: Sequence[Tensor],
    d_out: Tensor | None,
    d_l: Tensor | None,
) -> list[Any]:
    """One for each of `scored_attention`'s arguments up to `sinks`. Paged keys are gathered, and
    quantised ones converted."""
    query, key, value, program, captures, sizes, states, sinks, *_, pages = args
    out, m, l = results
    d_out = torch.zeros_like(out) if d_out is None else d_out
    learned = [slot for slot, needed in enumerate(needs.captures) if needed]
    want_query, want_keys = needs.query, needs.key or needs.value
    operands = [query, gathered(key, pages), gathered(value, pages)]
    if not query.dtype == key.dtype == value.dtype:
        dtype = derivative_dtype(query, key, value)
        d_out, out, *operands = (x.to(dtype) for x in (d_out, out, *operands))
    *found, row_delta = scored_attention_backward(
        d_out, d_l, out, m, l, *operands, program, captures, sizes, states, learned, want_query,
        want_keys,
    )  # fmt: skip
    if want_keys:
        found[1:3] = scattered(found[1], key, pages), scattered(found[2], value, pages)
    d_captures: list[Tensor | None] = [None] * len(captures)
    for slot, gradient in zip(learned, found[3:]):
        d_captures[slot] = gradient.to(captures[slot].dtype)
    d_sinks = None
    if needs.sinks:
        weight = weigh(sinks, m)
        d_total = -row_delta / l.masked_fill(l == 0, 1.0)
        d_total = d_total if d_l is None else d_total + d_l
        d_sinks = (weight * d_total).sum_to_size(sinks.shape).to(sinks.dtype)
    wanted = [
        d if needed else None for d, needed in zip(found, (needs.query, needs.key, needs.value))
    ]
    return [*wanted, None, d_captures, None, None, d_sinks]


def _allocate_gradients(*args: Any) -> list[Tensor]:
    a = BackwardArguments(*args)
    keys = [_like(x) if a.want_keys else x.new_empty(0) for x in (a.key, a.value)]
    shapes = [*(a.captures[slot].shape for slot in a.learned), a.query.shape[:3]]
    sums = [a.query.new_empty(shape, dtype=E.wide(a.query.dtype)) for shape in shapes]
    return [_like(a.query), *keys, *sums]


def _work(*args: Any) -> Work:
    a = BackwardArguments(*args)
    return work_of(a.query, a.key, a.value)


def _like(x: Tensor) -> Tensor:
    """Token-major if `x` is, so that a projection's backward needs no copy."""
    batch, heads, length, width = x.shape
    if 0 < hint(x.stride(1)) < hint(x.stride(2)):
        return x.new_empty_strided(x.shape, (length * heads * width, width, heads * width, 1))
    return x.new_empty(batch, heads, length, width)


def _portable(*args: Any) -> Chunked:
    a = BackwardArguments(*args)
    whole = portable.attention_backward(a.query, a.key, len(a.learned))

    def of_rows(rows: slice, *args: Any) -> list[Tensor]:
        d_out, d_l, _, m, l, *operands, program, captures, sizes, _, learned, _, want_keys = args
        found = whole.function(rows, d_out, d_l, m, l, operands, program, captures, sizes, learned)
        found[1:3] = found[1:3] if want_keys else [m.new_empty(0)] * 2
        return found

    return whole._replace(function=of_rows)


def _backward(ctx: Any, *upstream: Tensor | None) -> list[Any]:
    args = higher.saved_arguments(ctx, ctx.saved_tensors)
    return higher.pull_back(_portable, args, ctx.needs, upstream)


def _tangent(args: Sequence[Any], tangents: Sequence[Any]) -> Any:
    outputs = scored_attention_backward(*args)
    return outputs, higher.push_forward(_portable, args, tangents, outputs)


# Returns the gradients of query, key, value and the `learned` captures, then each row's delta: the
# inner product of its output and `d_out`, from the unrounded terms where the route has them.
scored_attention_backward = define(
    "scored_attention_backward(Tensor d_out, Tensor? d_l, Tensor out, Tensor m, Tensor l,"
    " Tensor query, Tensor key, Tensor value, str program, Tensor[] captures, SymInt[] sizes,"
    " Tensor? states, int[] learned, bool want_query, bool want_keys) -> Tensor[]",
    Implementation(
        _allocate_gradients,
        _work,
        lambda *args: _portable(*args)(*args),
        "attention_backward:plan_attention_backward",
        "attention_backward:attention_backward",
    ),
    Gradient(lambda ctx, args, _: higher.save_arguments(ctx, args), _backward, _tangent),
)
