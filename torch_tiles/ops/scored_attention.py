"""Attention under a score program: the op behind `attention` and behind every fused site."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiles.cpu import attention as cpu
from torch_tiles.cpu import attention_backward as cpu_backward
from torch_tiles.cpu import bands
from torch_tiles.cpu.blocks import Result, Site
from torch_tiles.cpu.positions import with_counted_positions
from torch_tiles.kernels.plan import hint, known
from torch_tiles.kernels.target import target_of
from torch_tiles.ops.library import KERNEL_DTYPES, Gradient, Implementation, define, fold_into_batch
from torch_tiles.score import expr as E
from torch_tiles.score.evaluate import Box
from torch_tiles.score.expr import Expr
from torch_tiles.score.masking import masking_of
from torch_tiles.score.program import Program, parse
from torch_tiles.score.spans import key_span, query_span
from torch_tiles.score.tile_states import TILE, state_of, states_shape

LARGEST_HEAD = 256
_SHORT = 4 * TILE  # up to here, a map costs a kernel more than it saves


def suits_kernel(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> bool:
    sizes = (*query.shape, *value.shape)
    fits = query.shape[3] <= LARGEST_HEAD and value.shape[3] <= LARGEST_HEAD
    return query.dtype in KERNEL_DTYPES and fits and all(n != 0 for n in sizes)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    program: Program,
    captures: list[Tensor],
    sizes: list[int],
    sinks: Tensor | None,
    token_major: bool,
    exact_state: bool = False,
    share_map: Callable[[Callable[[], Tensor]], Tensor] = lambda make: make(),
) -> Result:
    """`scored_attention`, after a tile map if it needs one. `share_map` may reuse one."""
    learning = [t.requires_grad and torch.is_grad_enabled() for t in (key, value, query, *captures)]

    def make_map() -> Tensor:
        shape, detached = [*query.shape[:3], key.shape[2]], [t.detach() for t in captures]
        return tile_states(query.detach(), program.text, detached, sizes, shape)

    mapped = _needs_map(program.score, query, key, value, learns_keys=any(learning[:2]))
    states = share_map(make_map) if mapped else None
    # m + log(l) is too coarse for a backward, or to weigh a sink against
    exact_state = exact_state or any(learning) or sinks is not None
    return scored_attention(
        query, key, value, program.text, captures, sizes, states, sinks, token_major, exact_state
    )


def _needs_map(score: Expr, query: Tensor, key: Tensor, value: Tensor, learns_keys: bool) -> bool:
    """Whether skipping tiles takes a map, rather than index arithmetic alone."""
    if not masking_of(score).hides or query.numel() == 0 or key.numel() == 0:
        return False
    if target_of(query.device) and suits_kernel(query, key, value):
        short = known(query.shape[2] <= _SHORT) and known(key.shape[2] <= _SHORT)
        return not short and (not key_span(score) or (learns_keys and not query_span(score)))
    worth_cutting = not known(bands.is_little(query.shape, key.shape[2]))
    return query.is_cpu and state_of(score).has_loads and worth_cutting


def _allocate_states(
    anchor: Tensor, program: str, captures: Any, sizes: Any, shape: Sequence[int]
) -> Tensor:
    return anchor.new_empty(states_shape(parse(program).score, tuple(shape)), dtype=torch.int8)


def _portable_states(
    anchor: Tensor, program: str, captures: Any, sizes: Any, shape: Sequence[int]
) -> Tensor:
    return bands.tile_states(parse(program).score, Box.whole(shape, captures, sizes, anchor.device))


# `anchor` only names the device, since a mask may have no captures.
tile_states = define(
    "tile_states(Tensor anchor, str program, Tensor[] captures, SymInt[] sizes, SymInt[] shape)"
    " -> Tensor",
    Implementation(
        _allocate_states, _portable_states, "tile_map:plan_tile_states", lambda *_: True
    ),
    gradient=None,
)


def _allocate(
    query: Tensor, key: Tensor, value: Tensor, program: str, captures: Any, sizes: Any, *rest: Any
) -> Result:
    parse(program).check_inputs(captures, sizes, query.dtype)
    batch, heads, height, _ = query.shape
    width, token_major = value.shape[3], rest[2]
    if token_major:
        strides = (height * heads * width, width, heads * width, 1)
        out = query.new_empty_strided((batch, heads, height, width), strides)
    else:
        out = query.new_empty(batch, heads, height, width)
    m = query.new_empty(batch, heads, height, dtype=E.wide(query.dtype))
    return out, m, torch.empty_like(m)


def _portable(*args: Any) -> Result:
    query, key, value, program, captures, sizes, states, sinks, _, exact_state = args
    results = _allocate(*args)
    site = with_counted_positions(Site(query, key, value, parse(program), captures, sizes, states))
    cpu.attention(site, sinks, exact_state, results)
    return results


def _save(ctx: Any, args: Any, results: Result) -> list[Tensor | None]:
    query, key, value, ctx.program, captures, ctx.sizes, states, sinks, *_ = args
    ctx.mark_non_differentiable(results[1])  # m is a shift; l carries the gradient of the lse
    ctx.set_materialize_grads(False)
    return [*results, query, key, value, states, sinks, *captures]


def _backward(ctx: Any, d_out: Tensor | None, _: Any, d_l: Tensor | None) -> list[Any]:
    out, m, l, query, key, value, states, sinks, *captures = ctx.saved_tensors
    d_out = torch.zeros_like(out) if d_out is None else d_out
    learned = [slot for slot, needed in enumerate(ctx.needs[4]) if needed]
    want_query, want_keys = ctx.needs[0], ctx.needs[1] or ctx.needs[2]
    *found, pull = scored_attention_backward(
        d_out, d_l, out, m, l, query, key, value, ctx.program, captures, ctx.sizes, states,
        learned, want_query, want_keys,
    )  # fmt: skip
    d_captures: list[Tensor | None] = [None] * len(captures)
    for slot, gradient in zip(learned, found[3:]):
        d_captures[slot] = gradient.to(captures[slot].dtype)
    d_sinks = None
    if ctx.needs[7]:
        weight = (sinks - m.masked_fill(m == -math.inf, 0.0)).exp()
        d_total = -pull / l.masked_fill(l == 0, 1.0)
        d_total = d_total if d_l is None else d_total + d_l
        d_sinks = (weight * d_total).sum_to_size(sinks.shape).to(sinks.dtype)
    wanted = [gradient if needed else None for gradient, needed in zip(found, ctx.needs[:3])]
    return [*wanted, None, d_captures, None, None, d_sinks, None, None]


def _vmap(op: Any, size: int, dims: Any, *args: Any) -> Any:
    by_batch = any("b" in root.reads for root in parse(args[3]).roots)
    return None if by_batch else fold_into_batch(op, size, dims, *args)


# Query is [batch, heads, rows, size]; head h reads key head h // (heads / key heads). `sinks` is
# [batch, heads, rows]. Without `exact_state`, m and l are only meaningful together.
scored_attention = define(
    "scored_attention(Tensor query, Tensor key, Tensor value, str program, Tensor[] captures,"
    " SymInt[] sizes, Tensor? states, Tensor? sinks, bool token_major, bool exact_state)"
    " -> (Tensor, Tensor, Tensor)",
    Implementation(_allocate, _portable, "attention:plan_attention", suits_kernel),
    Gradient(_save, _backward),
    _vmap,
)


def _allocate_gradients(*args: Any) -> list[Tensor]:
    query, key, value, _, captures, _, _, learned, _, want_keys = args[5:]
    operands = [_like(query), *(_like(x) if want_keys else x.new_empty(0) for x in (key, value))]
    shapes = [*(captures[slot].shape for slot in learned), query.shape[:3]]
    return operands + [query.new_empty(shape, dtype=E.wide(query.dtype)) for shape in shapes]


def _like(x: Tensor) -> Tensor:
    """Token-major if `x` is, so that a projection's backward needs no copy."""
    batch, heads, length, width = x.shape
    if 0 < hint(x.stride(1)) < hint(x.stride(2)):
        return x.new_empty_strided(x.shape, (length * heads * width, width, heads * width, 1))
    return x.new_empty(batch, heads, length, width)


def _portable_gradients(*args: Any) -> list[Tensor]:
    d_out, d_l, _, m, l, query, key, value, program, captures, sizes, states = args[:12]
    learned, want_query, want_keys = args[12:]
    site = with_counted_positions(Site(query, key, value, parse(program), captures, sizes, states))
    *results, pull = _allocate_gradients(*args)
    totals = [x.zero_().to(site.dtype) for x in results]
    sums = cpu_backward.Sums(
        totals[0] if want_query else None,
        totals[1] if want_keys else None,
        totals[2] if want_keys else None,
        cpu_backward.tables_of(site, learned, totals[3:]),
    )
    pull.copy_(cpu_backward.attention_backward(site, d_out, d_l, m, l, sums))
    return [*(result.copy_(total) for result, total in zip(results, totals)), pull]


# Returns the gradients of query, key, value and the `learned` captures, then each row's pull: the
# inner product of its output and `d_out`, from the unrounded terms where the route has them.
scored_attention_backward = define(
    "scored_attention_backward(Tensor d_out, Tensor? d_l, Tensor out, Tensor m, Tensor l,"
    " Tensor query, Tensor key, Tensor value, str program, Tensor[] captures, SymInt[] sizes,"
    " Tensor? states, int[] learned, bool want_query, bool want_keys) -> Tensor[]",
    Implementation(
        _allocate_gradients,
        _portable_gradients,
        "attention_backward:plan_attention_backward",
        lambda *args: suits_kernel(*args[5:8]),
    ),
    gradient=None,
)
