"""The plan of attention's backward."""

from __future__ import annotations

import torch

from torch_tiles.score.derivative import learned_table, varies_along
from torch_tiles.score.program import parse
from torch_tiles.sizes import ceil_div, hint, known
from torch_tiles.triton_device.attention_backward import (
    key_value_gradients,
    query_gradient,
    query_gradient_in_slots,
)
from torch_tiles.triton_host.attention_pass import AttentionInputs, plan_pass
from torch_tiles.triton_host.plan import Operand, Plan, optional
from torch_tiles.triton_host.target import Target

_LARGEST_TILE = 128


def _slots(target: Target, matrices: int) -> int:
    """The most programs of a matrix that keep sums for its tables: enough to fill the GPU."""
    return max(32, 2 * target.processors // matrices)


def plan_attention_backward(
    plan: Plan,
    outputs: tuple[Operand, ...],
    d_out: Operand,
    d_l: Operand | None,
    out: Operand,
    m: Operand,
    l: Operand,
    query: Operand,
    key: Operand,
    value: Operand,
    program: str,
    captures: tuple[Operand, ...],
    sizes: tuple[int, ...],
    states: Operand | None,
    learned: tuple[int, ...],
    want_query: bool,
    want_keys: bool,
) -> None:
    d_query, d_key, d_value, *d_tables, row_delta = outputs
    site = AttentionInputs(query, key, value, parse(program), captures, sizes, states, key.sizes[2])
    batch, heads, height = query.sizes[:3]
    length = key.sizes[2]
    tables = tuple(learned_table(site.program.score, slot) for slot in learned)

    step = plan_pass(plan, site, "query gradient", (key, value), tables=tables)
    rows, keys = step.tiles[:2]
    step = step.with_settings(one_tile=known(length <= keys))
    bands, across = ceil_div(height, rows), ceil_div(length, keys)
    row_terms = plan.buffer([batch, heads, 8, ceil_div(height, _LARGEST_TILE) * _LARGEST_TILE])
    dead_bands = plan.buffer([batch, heads, bands], torch.int32)
    slots = _slots(plan.target, hint(batch * heads))
    by_band = known(bands <= slots) or all("q" in varies_along(table) for table in tables)
    holders = bands if by_band else slots
    shapes = {
        "qk": (height, length),
        "q": (height, 1),
        "k": (holders, length),
        "lag": (holders * (ceil_div(rows, keys) + 1), height + length - 1),
        "": (holders, across),
    }
    sums = tuple(
        plan.buffer([batch, heads, *shapes[varies_along(t)]], content="zeros") for t in tables
    )
    operands = (
        query, key, value, out, d_out, optional(m, l, d_l),
        row_delta, row_terms, dead_bands, sums, step.lists, step.factor, step.dead_below,
    )  # fmt: skip
    if not want_query and not tables:  # only the rows' terms are needed
        step = step.with_settings(walk="masked", partial=False)
    programs, writes = batch * heads * holders, (row_delta, row_terms, dead_bands, *sums)
    if by_band:
        launch = step.launch(query_gradient, (operands,), programs, d_query, writes)
    else:
        unused = plan.buffer([1], torch.int32)
        launch = step.with_settings(slots=slots).launch(
            query_gradient_in_slots, (operands, d_query), programs, unused, (*writes, d_query)
        )
    plan.launches.append(launch)
    plan.totals += zip(sums, d_tables)

    if want_keys:
        step = plan_pass(plan, site, "key gradient", (query, d_out))
        programs = batch * key.sizes[1] * ceil_div(length, step.tiles.keys)
        terms = (row_terms, dead_bands, rows, step.lists, step.factor)
        reads = (query, key, value, d_out, d_value, *terms)
        plan.launches.append(step.launch(key_value_gradients, reads, programs, d_key, (d_value,)))
