"""The plans of the softmax ops."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch_tiles.score.program import parse
from torch_tiles.score.triton_source import generate
from torch_tiles.sizes import ceil_div, power_of_two
from torch_tiles.triton_device.softmax_rows import (
    RowSettings,
    chunk_states,
    finish_rows,
    softmax_rows,
)
from torch_tiles.triton_host.plan import Operand, Plan, ProgramInputs, optional

_LONGEST_ROW, _CHUNK, _ELEMENTS = 32768, 4096, 2048


def choose_rows(scores: Operand) -> tuple[RowSettings, int]:
    """A program's rows and columns, and its warps."""
    height, length = scores.sizes[2:]
    columns = power_of_two(length)
    if scores.strides[2] == 1 and scores.strides[3] > 1:  # transposed: read across the rows
        rows, columns = 16, min(columns, 1024)
    else:
        columns = columns if columns <= _LONGEST_ROW else _CHUNK
        rows = max(1, _ELEMENTS // columns)
    rows = min(rows, power_of_two(height))
    settings = RowSettings(rows, columns, power_of_two(ceil_div(length, columns)))
    return settings, min(max(rows * columns // 1024, 4), 16)


def plan_softmax(
    plan: Plan,
    outputs: tuple[Operand, ...],
    scores: Operand,
    program: str,
    captures: tuple[Operand, ...],
    sizes: tuple[int, ...],
    *rest: Any,
) -> None:
    """Whole rows for one output; a step from the state in `rest` for (probs, m, l, alpha)."""
    probs, *new_state = outputs
    generated = generate((("masked", (parse(program).score,)),), plan.target.generation > 0)
    *lead, height, length = scores.sizes
    given = ProgramInputs(captures, sizes, generated.numbers, (height, length))
    settings, warps = choose_rows(scores)
    settings = dataclasses.replace(settings, normalise=not new_state)
    chunks = ceil_div(length, settings.columns)
    programs = lead[0] * lead[1] * ceil_div(height, settings.rows) * chunks
    chunked: tuple[Operand, ...] = ()
    if chunks > 1:
        chunked = maxima, sums = tuple(plan.buffer([*lead, height, chunks]) for _ in range(2))
        plan.launch(
            chunk_states,
            (scores, sums, given),
            programs,
            maxima,
            settings,
            generated,
            (sums,),
            warps,
        )
    *old_state, _ = rest  # the last is the output's dtype
    state = optional(*old_state)
    args = (scores, chunked, state, tuple(new_state), given)
    plan.launch(softmax_rows, args, programs, probs, settings, generated, tuple(new_state), warps)


def plan_finish(plan: Plan, outputs: tuple[Operand], acc: Operand, l: Operand) -> None:
    columns = min(power_of_two(acc.sizes[1]), _ELEMENTS)
    settings = RowSettings(_ELEMENTS // columns, columns)
    programs = ceil_div(acc.sizes[0], settings.rows) * ceil_div(acc.sizes[1], columns)
    plan.launch(finish_rows, (acc, l), programs, outputs[0], settings)
