"""The plans that build a tile map on the device, and that list its tiles for one kernel."""

from __future__ import annotations

import torch

from torch_tiles.score import expr as E
from torch_tiles.score.program import parse
from torch_tiles.score.tile_states import TILE, state_of
from torch_tiles.score.triton_source import generate
from torch_tiles.sizes import ceil_div, known
from torch_tiles.triton_device.mask import MapSettings, classify_tiles, list_tiles
from torch_tiles.triton_host.plan import Operand, Plan, ProgramInputs


def plan_tile_states(
    plan: Plan,
    outputs: tuple[Operand],
    anchor: Operand,
    program: str,
    captures: tuple[Operand, ...],
    sizes: tuple[int, ...],
    shape: tuple[int, ...],
) -> None:
    states = plan.of_any_layout(outputs[0])
    state = state_of(parse(program).analysed)
    generated = generate((("state", (state,)),))
    rows = next(n for n in (1, 16, TILE) if n == TILE or known(shape[2] <= n))
    whole = any(e.op.startswith("tile_") and e.is_square for e in E.walk(state))
    batch = 128 // rows if whole and rows > 1 else 32
    programs = (
        states.sizes[0] * states.sizes[1] * states.sizes[2] * ceil_div(states.sizes[3], batch)
    )
    lengths = shape[2], shape[3]
    args = (
        states.sizes,
        ProgramInputs(captures, tuple(map(plan.varying, sizes)), generated.numbers, lengths),
    )
    plan.launch(classify_tiles, args, programs, states, MapSettings(rows, TILE, batch), generated)


def plan_lists(
    plan: Plan, states: Operand, height: int, length: int, rows: int, columns: int
) -> tuple[Operand, Operand]:
    """For each band of `rows`, the counts and the list of its tiles of `columns`."""
    lead = (*states.sizes[:2], ceil_div(height, rows))
    counts = plan.buffer([*lead, 2], torch.int32)
    entries = plan.buffer([*lead, ceil_div(length, columns)], torch.int32)
    entries = plan.of_any_layout(entries)
    settings, programs = MapSettings(rows, columns, 256), lead[0] * lead[1] * lead[2]
    args = plan.of_any_layout(states), entries, plan.varying(length)
    plan.launch(list_tiles, args, programs, counts, settings, writes=(entries,), is_shared=True)
    return counts, entries
