"""Attention under a score program: the op behind `attention` and behind every fused site."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiles.cpu.processor import FEW_ROWS
from torch_tiles.kernels.alignment import guard_on_alignment
from torch_tiles.kernels.plan import hint, is_empty, known
from torch_tiles.kernels.target import target_of
from torch_tiles.ops import checks
from torch_tiles.ops.functions import Call, Step
from torch_tiles.ops.library import Gradient, Implementation, define, fold_into_batch
from torch_tiles.portable import attention as portable
from torch_tiles.portable.pages import gathered, scattered
from torch_tiles.routes import Route, Work, choose_route, machine_of
from torch_tiles.score import expr as E
from torch_tiles.score.evaluate import Box
from torch_tiles.score.expr import Expr
from torch_tiles.score.masking import masking_of
from torch_tiles.score.program import Program, parse
from torch_tiles.score.spans import key_span, query_span
from torch_tiles.score.tile_states import TILE, states_shape

Result = tuple[Tensor, Tensor, Tensor]  # output, m, l

_SHORT = 4 * TILE  # up to here, a map costs a kernel more than it saves


def work_of(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Work:
    # Triton compiles the head size in. Elsewhere, asking for it would add a guard for nothing.
    sizes = (int(x.shape[3]) for x in (query, value) if target_of(query.device))
    return Work(query.dtype, is_empty(*query.shape, *value.shape), max(sizes, default=0))


def arrange_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    program: Program,
    captures: list[Tensor],
    sizes: list[int],
    sinks: Tensor | None,
    token_major: bool,
    share_map: Callable[[Callable[[], Tensor]], Tensor] = lambda make: make(),
    pages: Tensor | None = None,
) -> Call:
    """`scored_attention`, after a tile map if it needs one. `share_map` may reuse one."""
    length = length_of(key, pages)
    route = choose_route(work_of(query, key, value), machine_of(query.device)).route
    if pages is not None and route is Route.TRITON:  # which reads no such page, but can't raise
        check_pages(pages, key)
    learning = [t.requires_grad and torch.is_grad_enabled() for t in (key, value, query, *captures)]
    if target_of(query.device):
        for x in (query, key, value):
            guard_on_alignment(x)
    steps = []

    def make_map() -> Tensor:
        shape, detached = [*query.shape[:3], length], [t.detach() for t in captures]
        if not all(isinstance(n, int) for n in shape[2:]):
            # PyTorch guards on whether a size is 1, and short inputs would then compile apart.
            tiles = states_shape(program.analysed, tuple(shape))[2:]
            shape += [n if isinstance(n, int) else torch.sym_max(n, 2) for n in tiles]
        args = query.detach(), program.text, detached, sizes, shape
        steps.append(Step(tile_states(*args), tile_states, args, [0, *range(3, 3 + len(captures))]))
        return steps[0].result

    mapped = _needs_map(
        program.analysed, route, query.shape[2], length, learns_keys=any(learning[:2])
    )
    states = share_map(make_map) if mapped else None
    args = query, key, value, program.text, captures, sizes, states, sinks, token_major
    return Call(scored_attention, (*args, any(learning), pages), tuple, steps)


def attend(*args: Any, **kwargs: Any) -> Result:
    return arrange_attention(*args, **kwargs).run()


def length_of(key: Tensor, pages: Tensor | None) -> int:
    return key.shape[2] * (1 if pages is None else pages.shape[1])


def check_pages(pages: Tensor, key: Tensor) -> None:
    in_range = ((pages >= 0) & (pages < key.shape[0])).all()
    checks.require(in_range, "page index out of range", pages)


def _needs_map(score: Expr, route: Route, height: int, length: int, learns_keys: bool) -> bool:
    """Whether skipping tiles takes a map, rather than index arithmetic alone."""
    short = known(height <= _SHORT) and known(length <= _SHORT)
    if route is Route.PORTABLE or short or not masking_of(score).hides:
        return False
    if route is Route.CPU:  # a few rows look at their mask as quickly as a map could
        return not key_span(score) and not known(height <= FEW_ROWS)
    return not key_span(score) or (learns_keys and not query_span(score))


def _allocate_states(
    anchor: Tensor, program: str, captures: Any, sizes: Any, shape: Sequence[int]
) -> Tensor:
    least = states_shape(parse(program).analysed, tuple(shape[:4]))
    _, heads, rows, columns = tiles = (*least[:2], *(shape[4:] or least[2:]))
    # With any other stride for a lone head, torch 2.11 guards on whether there is one tile.
    strides = heads * rows * columns, 0 if known(heads == 1) else rows * columns, columns, 1
    return anchor.new_empty_strided(tiles, strides, dtype=torch.int8)


def _portable_states(
    anchor: Tensor, program: str, captures: Any, sizes: Any, shape: Sequence[int]
) -> Tensor:
    return portable.tile_states(
        parse(program).analysed, Box.whole(shape[:4], captures, sizes, anchor.device)
    )


# `anchor` only names the device, since a mask may have no captures. `shape` is that of the scores,
# and then perhaps the map's rows and columns: two where there is one tile, which is then repeated.
tile_states = define(
    "tile_states(Tensor anchor, str program, Tensor[] captures, SymInt[] sizes, SymInt[] shape)"
    " -> Tensor",
    Implementation(
        _allocate_states,
        lambda *args: Work(torch.int8, is_empty(*args[-1])),
        _portable_states,
        "tile_map:plan_tile_states",
        "attention:tile_states",
    ),
    gradient=None,
)


def _allocate(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    program: str,
    captures: Sequence[Tensor],
    sizes: Sequence[int],
    states: Tensor | None,
    sinks: Tensor | None,
    token_major: bool,
    exact_state: bool = False,
    pages: Tensor | None = None,
) -> Result:
    parse(program).check_inputs(captures, sizes, query.dtype)
    if sinks is not None and not parse(program).normalises:
        raise ValueError("sinks need a softmax, and this score program has none")
    batch, heads, height, _ = query.shape
    if pages is not None:
        checks.tensor("pages", pages, (torch.int32, torch.int64), query)
        if pages.dim() != 2 or pages.shape[0] != batch or key.shape[:3] != value.shape[:3]:
            raise ValueError(
                f"pages must be [{batch}, n], and key and value [pages, heads, page size, size]; "
                f"got {list(pages.shape)}, {list(key.shape)} and {list(value.shape)}"
            )
    width = value.shape[3]
    if token_major:
        strides = (height * heads * width, width, heads * width, 1)
        out = query.new_empty_strided((batch, heads, height, width), strides)
    else:
        out = query.new_empty(batch, heads, height, width)
    m = query.new_empty(batch, heads, height, dtype=E.wide(query.dtype))
    return out, m, torch.empty_like(m)


def _pages_in(args: Sequence[Any]) -> Tensor | None:
    return args[10] if len(args) > 10 else None


def _work(*args: Any) -> Work:
    work = work_of(*args)
    pages = _pages_in(args)
    return (
        work._replace(is_empty=True) if pages is not None or not parse(args[3]).normalises else work
    )


def _portable(*args: Any) -> Result:
    query, key, value, program, captures, sizes, _, sinks, *_ = args
    key, value = (gathered(x, _pages_in(args)) for x in (key, value))
    return portable.attention(query, key, value, program, captures, sizes, sinks)


def _save(ctx: Any, args: Any, results: Result) -> list[Tensor | None]:
    query, key, value, ctx.program, captures, ctx.sizes, states, sinks, *_ = args
    ctx.mark_non_differentiable(results[1])  # m is a shift; l carries the gradient of the lse
    ctx.set_materialize_grads(False)
    return [*results, query, key, value, states, sinks, _pages_in(args), *captures]


def _backward(ctx: Any, d_out: Tensor | None, _: Any, d_l: Tensor | None) -> list[Any]:
    out, m, l, query, key, value, states, sinks, pages, *captures = ctx.saved_tensors
    d_out = torch.zeros_like(out) if d_out is None else d_out
    learned = [slot for slot, needed in enumerate(ctx.needs[4]) if needed]
    want_query, want_keys = ctx.needs[0], ctx.needs[1] or ctx.needs[2]
    *found, pull = scored_attention_backward(
        d_out, d_l, out, m, l, query, gathered(key, pages), gathered(value, pages), ctx.program,
        captures, ctx.sizes, states, learned, want_query, want_keys,
    )  # fmt: skip
    if want_keys:
        found[1:3] = scattered(found[1], key, pages), scattered(found[2], value, pages)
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
    return [*wanted, None, d_captures, None, None, d_sinks, None, None, None]


def _vmap(op: Any, size: int, dims: Any, *args: Any) -> Any:
    by_batch = any("b" in root.reads for root in parse(args[3]).roots)
    return (
        None if by_batch or _pages_in(args) is not None else fold_into_batch(op, size, dims, *args)
    )


# Query is [batch, heads, rows, size]; head h reads key head h // (heads / key heads). `sinks` is
# [batch, heads, rows]. `exact_state` says that a backward will start from m and l.
# With `pages`, [batch, n], key and value are [pages, key heads, page size, size], and key k of entry
# b is `key[pages[b, k // page size], h, k % page size]`. Without a softmax, m is 0 and l is 1.
scored_attention = define(
    "scored_attention(Tensor query, Tensor key, Tensor value, str program, Tensor[] captures,"
    " SymInt[] sizes, Tensor? states, Tensor? sinks, bool token_major, bool exact_state,"
    " Tensor? pages=None) -> (Tensor, Tensor, Tensor)",
    Implementation(_allocate, _work, _portable, "attention:plan_attention", "attention:attention"),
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
    d_out, d_l, _, m, l, *operands, program, captures, sizes, _, learned, _, want_keys = args
    found = portable.attention_backward(
        d_out, d_l, m, l, operands, program, captures, sizes, learned
    )
    found[1:3] = found[1:3] if want_keys else [m.new_empty(0)] * 2
    return found


# Returns the gradients of query, key, value and the `learned` captures, then each row's pull: the
# inner product of its output and `d_out`, from the unrounded terms where the route has them.
scored_attention_backward = define(
    "scored_attention_backward(Tensor d_out, Tensor? d_l, Tensor out, Tensor m, Tensor l,"
    " Tensor query, Tensor key, Tensor value, str program, Tensor[] captures, SymInt[] sizes,"
    " Tensor? states, int[] learned, bool want_query, bool want_keys) -> Tensor[]",
    Implementation(
        _allocate_gradients,
        lambda *args: _work(*args[5:9]),
        _portable_gradients,
        "attention_backward:plan_attention_backward",
        "attention_backward:attention_backward",
    ),
    gradient=None,
)
