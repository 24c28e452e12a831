"""Launch attention's forward, and the tile map."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_tiles.cpu import checks, processor
from torch_tiles.cpu.launch import (
    JOBS_PER_WORKER,
    NO_RELAY,
    Relay,
    launch,
    load,
    view,
    workers_for,
)
from torch_tiles.cpu.processor import FEW_ROWS
from torch_tiles.score.program import parse
from torch_tiles.score.tile_states import TILE, states_shape

_FEATURES_TOGETHER = 1024  # of a job's queries and outputs: 256 kB, which any L2 cache holds
_SHORTEST_RUN = 8 * TILE


def shape_of_scores(query: Tensor, key: Tensor, value: Tensor) -> tuple[int, int, int, int]:
    (batch, heads, height, size), (_, key_heads, length, _) = query.shape, key.shape
    if heads % key_heads:
        raise ValueError(f"key's {key_heads} heads must divide query's {heads}")
    checks.expect("key", key, (batch, key_heads, length, size), query.dtype)
    checks.expect("value", value, (batch, key_heads, length, value.shape[3]), query.dtype)
    return batch, heads, height, length


def view_of_states(states: Tensor | None, program: str, shape: tuple[int, ...]) -> Sequence[int]:
    if states is not None:
        checks.expect("states", states, states.shape, torch.int8)
        states = states.expand(*shape[:2], *states_shape(parse(program).score, shape)[2:])
    return view(states)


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
) -> None:
    out, m, l = results
    batch, heads, height, length = shape = shape_of_scores(query, key, value)
    key_heads, features = key.shape[1], query.shape[3] + out.shape[3]
    # The backward must find the very scores that m is the maximum of, so it and a forward that
    # it follows sum them in one order.
    decodes = height <= FEW_ROWS and not for_backward
    kernel = "decoding" if decodes else "attention"
    _kept, words = checks.program_for(kernel, program, query.dtype, shape, captures, sizes)  # type: ignore[arg-type]
    if sinks is not None:
        sinks = sinks.to(m.dtype).expand(m.shape)[..., None]
        checks.expect("sinks", sinks, sinks.shape)
    # Reading a key takes about as long as a few rows' arithmetic on it.
    workers = workers_for(batch * (heads * height + key_heads * FEW_ROWS) * length * features)
    jobs, relay, together = workers * JOBS_PER_WORKER, None, 1
    if not decodes:
        bands = batch * heads * -(-height // TILE)
        together = max(1, min(bands // jobs, _FEATURES_TOGETHER // features))
    elif workers > 1 and (runs := min(jobs // (batch * key_heads), length // _SHORTEST_RUN)) > 1:
        stride = processor.host().padded(out.shape[3], m.dtype)
        size = heads // key_heads * height * (stride + 2) + TILE
        relay = Relay(batch * key_heads, runs, size, m.dtype)
    call = [
        *view(query), *view(key), *view(value), *view(out), m.data_ptr(), l.data_ptr(),
        *view(sinks), *view_of_states(states, program, shape),
        *(relay.words if relay else NO_RELAY), together, *words,
    ]  # fmt: skip
    launch(load(kernel, query.dtype), workers, call)


def tile_states(
    states: Tensor,
    anchor: Tensor,
    program: str,
    captures: Sequence[Tensor],
    sizes: Sequence[int],
    shape: Sequence[int],
) -> None:
    _kept, words = checks.program_for("tile_states", program, None, shape, captures, sizes)
    workers = workers_for(states.numel() * TILE * TILE)
    rows = -(-math.prod(states.shape[:3]) // (workers * JOBS_PER_WORKER))
    launch(load("tile_states"), workers, [*view(states), rows, *words])
