"""The plan of attention's backward."""

from __future__ import annotations

import dataclasses

import torch

from torch_tiles.kernels.attention_pass import Site, plan_pass
from torch_tiles.kernels.plan import Operand, Plan, ceil_div, optional
from torch_tiles.score.derivative import learned_table, varies_along
from torch_tiles.score.program import parse
from torch_tiles.tile.attention_backward import key_value_gradients, query_gradient

_LARGEST_TILE = 128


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
    d_query, d_key, d_value, *d_tables = outputs
    site = Site(query, key, value, parse(program), captures, sizes, states)
    batch, heads, height = query.sizes[:3]
    length = key.sizes[2]
    tables = tuple(learned_table(site.program.score, slot) for slot in learned)

    step = plan_pass(plan, site, "query gradient", (key, value), tables=tables)
    rows, keys = step.tiles[:2]
    bands, across = ceil_div(height, rows), ceil_div(length, keys)
    row_terms = plan.buffer([batch, heads, 8, ceil_div(height, _LARGEST_TILE) * _LARGEST_TILE])
    dead_bands = plan.buffer([batch, heads, bands], torch.int32)
    shapes = {
        "qk": (height, length),
        "q": (height, across),
        "k": (bands, length),
        "lag": (bands * (ceil_div(rows, keys) + 1), height + length - 1),
        "": (bands, across),
    }
    sums = tuple(
        plan.buffer([batch, heads, *shapes[varies_along(t)]], content="zeros") for t in tables
    )
    args = (
        query,
        key,
        value,
        out,
        d_out,
        optional(m, l, d_l),
        row_terms,
        dead_bands,
        sums,
        step.lists,
        step.factor,
        step.dead_below,
    )
    if not want_query and not tables:  # only the rows' terms are needed
        step = step._replace(
            settings=dataclasses.replace(step.settings, walk="masked", partial=False)
        )
    writes = (row_terms, dead_bands, *sums)
    plan.launches.append(step.launch(query_gradient, args, batch * heads * bands, d_query, writes))
    plan.totals += zip(sums, d_tables)

    if want_keys:
        step = plan_pass(plan, site, "key gradient", (query, d_out))
        programs = batch * key.sizes[1] * ceil_div(length, step.tiles.keys)
        terms = (row_terms, dead_bands, rows, step.lists, step.factor)
        reads = (query, key, value, d_out, d_value, *terms)
        plan.launches.append(step.launch(key_value_gradients, reads, programs, d_key, (d_value,)))
