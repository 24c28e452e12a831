"""Launch attention's forward, and the tile map."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiles.arguments import JvpArguments
from torch_tiles.cpu import checks, processor
from torch_tiles.cpu.launch import (
    JOBS_PER_WORKER,
    NO_RELAY,
    CpuLaunch,
    load,
    relay,
    view,
    workers_for,
)
from torch_tiles.cpu.processor import FEW_ROWS
from torch_tiles.cpu.programs.compiled import Kernel
from torch_tiles.score.dequantization import CACHE_DTYPES
from torch_tiles.score.program import parse
from torch_tiles.score.tile_states import TILE, states_shape

_FEATURES_TOGETHER = 1024  # of a job's queries and outputs: 256 kB, which any L2 cache holds
_SHORTEST_RUN = 8 * TILE


def shape_of_scores(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pages: Tensor | None = None,
    quantized: Sequence[torch.dtype] = (),
) -> tuple[int, int, int, int]:
    """Key and value have the query's dtype, or one of `quantized`."""
    (batch, heads, height, size), (count, key_heads, length, _) = query.shape, key.shape
    if heads % key_heads:
        raise ValueError(f"key's {key_heads} heads must divide query's {heads}")
    lead = batch if pages is None else count, key_heads, length
    for name, x, width in (("key", key, size), ("value", value, value.shape[3])):
        checks.expect(name, x, (*lead, width), x.dtype if x.dtype in quantized else query.dtype)
    return batch, heads, height, length * (1 if pages is None else pages.shape[1])


def _view_of_pages(pages: Tensor | None) -> Sequence[Any]:
    """In 32-bit words, low one first, so that one kernel takes both dtypes."""
    if pages is None:
        return view(None)
    halves = pages.element_size() // 4
    return pages, *pages.shape, 1, halves, *(step * halves for step in pages.stride()), 0, 1


def view_of_states(states: Tensor | None, program: str, shape: tuple[int, ...]) -> Sequence[Any]:
    if states is None:
        return view(None)
    checks.expect("states", states, states.shape, torch.int8)
    rows, columns = states_shape(parse(program).analysed, shape)[2:]
    return view(states, states[:, :, :rows, :columns].expand(*shape[:2], rows, columns))


def attention(
    results: tuple[Tensor, Tensor, Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    program: str,
    captures: Sequence[Tensor],
    sizes: Sequence[int],
    states: Tensor | None,
    sinks: Tensor | None,
    token_major: bool,
    for_backward: bool,
    pages: Tensor | None = None,
    tangents: Sequence[Tensor] = (),
    tangent_slots: Sequence[int] = (),
) -> CpuLaunch:
    """`tangents` are those of query, key and value, then room for the output's and the lse's."""
    out, m, l = results
    shape = shape_of_scores(query, key, value, pages, () if tangents else CACHE_DTYPES)
    batch, heads, height, length = shape
    if query.dtype == torch.float64:  # 8 bits are converted in vectors of float32
        key, value = key.double(), value.double()
    stored = () if query.dtype == key.dtype == value.dtype else (key.dtype, value.dtype)
    key_heads, features = key.shape[1], query.shape[3] + out.shape[3]
    # The backward must find the very scores that m is the maximum of, so it and a forward that
    # it follows sum them in one order.
    decodes = height <= FEW_ROWS and not for_backward
    kernel: Kernel = "decoding" if decodes else "attention"
    compiled, words = checks.program_for(
        "attention_jvp" if tangents else kernel, program, query.dtype, shape, captures, sizes,
        tuple(tangent_slots),
    )  # fmt: skip
    if sinks is not None:
        checks.expect("sinks", sinks, sinks.shape)
        sinks = sinks.to(m.dtype)
    # Reading a key takes about as long as a few rows' arithmetic on it.
    workers = workers_for(batch * (heads * height + key_heads * FEW_ROWS) * length * features)
    jobs, parts, together = workers * JOBS_PER_WORKER, NO_RELAY, 1
    if not decodes:
        bands = batch * heads * -(-height // TILE)
        together = max(1, min(bands // jobs, _FEATURES_TOGETHER // features))
    elif workers > 1 and (runs := min(jobs // (batch * key_heads), length // _SHORTEST_RUN)) > 1:
        stride = processor.host().padded(out.shape[3], m.dtype)
        size = heads // key_heads * height * (stride + 2) + TILE
        parts = relay(batch * key_heads, runs, size, m.dtype)
    caches = [(x, batch, key_heads, length, x.shape[3], *x.stride()) for x in (key, value)]
    *moving, d_lse = (*tangents,) or (None,) * 5
    call = [
        *view(query), *caches[0], *caches[1], *view(out), m, l,
        *view(sinks, None if sinks is None else sinks.expand(m.shape)[..., None]),
        *view_of_states(states, program, shape), *parts, *_view_of_pages(pages),
        *(word for x in moving for word in view(x)), d_lse,
        key.shape[0], key.shape[2], together, *words,
    ]  # fmt: skip
    return CpuLaunch(load(kernel, query.dtype, *stored), workers, call, compiled)


def attention_jvp(results: Any, *args: Any) -> CpuLaunch:
    a, (out, m, l, d_out, d_lse) = JvpArguments(*args), results
    tangents = a.d_query, a.d_key, a.d_value, d_out, d_lse
    return attention((out, m, l), *a.without_tangents(), tangents, a.tangent_slots)


def tile_states(
    states: Tensor,
    anchor: Tensor,
    program: str,
    captures: Sequence[Tensor],
    sizes: Sequence[int],
    shape: Sequence[int],
) -> CpuLaunch:
    compiled, words = checks.program_for("tile_states", program, None, shape[:4], captures, sizes)
    workers = workers_for(states.numel() * TILE * TILE)
    rows = -(-math.prod(states.shape[:3]) // (workers * JOBS_PER_WORKER))
    return CpuLaunch(load("tile_states"), workers, [*view(states), rows, *words], compiled)
