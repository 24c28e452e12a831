"""Attention under a score program: the op behind `attention` and behind every fused site."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiles.arguments import ForwardArguments
from torch_tiles.cpu.processor import FEW_ROWS
from torch_tiles.ops.attention_backward import gradients_of, scored_attention_backward
from torch_tiles.ops.attention_jvp import with_tangents
from torch_tiles.ops.attention_layouts import Result, allocate_results, work_of
from torch_tiles.ops.functions import OpCall, Preparation
from torch_tiles.ops.library import Gradient, Implementation, define, fold_into_batch
from torch_tiles.ops.quantized_cache import is_readable
from torch_tiles.portable import attention as portable
from torch_tiles.portable.pages import gathered
from torch_tiles.routes import Route, Work, choose_route, machine_of
from torch_tiles.score.evaluate import Box
from torch_tiles.score.expr import Expr
from torch_tiles.score.masking import masking_of
from torch_tiles.score.program import Program, parse
from torch_tiles.score.spans import key_span, query_span
from torch_tiles.score.tile_states import TILE, states_shape
from torch_tiles.sizes import is_empty, known
from torch_tiles.triton_host.alignment import guard_on_alignment
from torch_tiles.triton_host.target import target_of

__all__ = [
    "arrange_attention",
    "attend",
    "scored_attention",
    "scored_attention_backward",
    "tile_states",
    "work_of",
]

_SHORT = 4 * TILE  # up to here, a map costs a kernel more than it saves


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
) -> OpCall:
    """`scored_attention`, after a tile map if it needs one. `share_map` may reuse one."""
    key, value = (x if is_readable(x.dtype, x.device) else x.to(query.dtype) for x in (key, value))
    length = length_of(key, pages)
    route = route_of(query, key, value)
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
            # So would they with `max(n, 2)`, which a graph from 2.11's cache guards on.
            tiles = states_shape(program.analysed, tuple(shape))[2:]
            shape += [n if isinstance(n, int) else n + 1 for n in tiles]
        args = query.detach(), program.text, detached, sizes, shape
        steps.append(
            Preparation(tile_states(*args), tile_states, args, [0, *range(3, 3 + len(captures))])
        )
        return steps[0].result

    mapped = _needs_map(
        program.analysed, route, query.shape[2], length, learns_keys=any(learning[:2])
    )
    states = share_map(make_map) if mapped else None
    args = query, key, value, program.text, captures, sizes, states, sinks, token_major
    return OpCall(scored_attention, (*args, any(learning), pages), tuple, steps)


def attend(*args: Any, **kwargs: Any) -> Result:
    return arrange_attention(*args, **kwargs).run()


def route_of(query: Tensor, key: Tensor, value: Tensor) -> Route:
    return choose_route(work_of(query, key, value), machine_of(query.device)).route


def length_of(key: Tensor, pages: Tensor | None) -> int:
    return key.shape[-2] * (1 if pages is None else pages.shape[1])


def check_pages(pages: Tensor, key: Tensor) -> None:
    in_range = ((pages >= 0) & (pages < key.shape[0])).all()
    torch.ops.aten._assert_async.msg(in_range, "page index out of range")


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
    box = Box.whole(shape[:4], captures, sizes, anchor.device)
    states = portable.tile_states(parse(program).analysed, box)
    for axis, n in enumerate(shape[4:], 2):
        tiles = torch.arange(n, device=anchor.device).clamp(max=states.shape[axis] - 1)
        states = states.index_select(axis, tiles)
    return states


# `anchor` only names the device, since a mask may have no captures. `shape` is that of the scores,
# and then perhaps the map's rows and columns. Past the scores, it repeats their last tile.
tile_states = define(
    "tile_states(Tensor anchor, str program, Tensor[] captures, SymInt[] sizes, SymInt[] shape)"
    " -> Tensor",
    Implementation(
        _allocate_states,
        lambda anchor, program, captures, sizes, shape: Work(torch.int8, is_empty(*shape)),
        _portable_states,
        "tile_map:plan_tile_states",
        "attention:tile_states",
    ),
    gradient=None,
)


def _work(*args: Any) -> Work:
    work, pages = work_of(*args), ForwardArguments(*args).pages
    return (
        work if pages is None else work._replace(is_empty=work.is_empty or is_empty(*pages.shape))
    )


def _portable(*args: Any) -> list[Tensor]:
    a = ForwardArguments(*args)
    key, value = (gathered(x, a.pages) for x in (a.key, a.value))
    in_chunks = portable.attention(a.query, key)
    return in_chunks(a.query, key, value, a.program, a.captures, a.sizes, a.sinks)


def _save(ctx: Any, args: Any, results: Result) -> list[Tensor | None]:
    a = ForwardArguments(*args)
    ctx.program, ctx.sizes = a.program, a.sizes
    ctx.mark_non_differentiable(results[1])  # m is a shift; l carries the gradient of the lse
    ctx.set_materialize_grads(False)
    return [*results, a.query, a.key, a.value, a.states, a.sinks, a.pages, *a.captures]


def _backward(ctx: Any, d_out: Tensor | None, _: Any, d_l: Tensor | None) -> list[Any]:
    out, m, l, query, key, value, states, sinks, pages, *captures = ctx.saved_tensors
    args = ForwardArguments(
        query, key, value, ctx.program, captures, ctx.sizes, states, sinks, None, None, pages
    )
    found = gradients_of(args, ForwardArguments(*ctx.needs), (out, m, l), d_out, d_l)
    return [*found, None, None, None]


def _vmap(op: Any, size: int, dims: Any, *args: Any) -> Any:
    a = ForwardArguments(*args)
    by_batch = any("b" in root.reads for root in parse(a.program).roots)
    return None if by_batch or a.pages is not None else fold_into_batch(op, size, dims, *args)


# Query is [batch, heads, rows, size]; head h reads key head h // (heads / key heads). `sinks` is
# [batch, heads, rows]. `exact_state` says that a backward will start from m and l.
# Key and value have the query's dtype, or are int8 or float8; the program then holds their scales.
# With `pages`, [batch, n], key and value are [pages, key heads, page size, size], and key k of
# entry b is `key[pages[b, k // page size], h, k % page size]`. With no softmax, m is 0 and l is 1.
scored_attention = define(
    "scored_attention(Tensor query, Tensor key, Tensor value, str program, Tensor[] captures,"
    " SymInt[] sizes, Tensor? states, Tensor? sinks, bool token_major, bool exact_state,"
    " Tensor? pages=None) -> (Tensor, Tensor, Tensor)",
    Implementation(
        allocate_results, _work, _portable, "attention:plan_attention", "attention:attention"
    ),
    Gradient(_save, _backward, with_tangents),
    _vmap,
)
