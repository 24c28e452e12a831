"""The plan of attention's forward."""

from __future__ import annotations

import torch

from torch_tiles.kernels.attention_pass import Site, plan_pass
from torch_tiles.kernels.plan import Operand, Plan, ceil_div, hint, known, optional
from torch_tiles.score.program import parse
from torch_tiles.tile.attention import attention

_DECODE_TOKENS, _DECODE_ROWS = 16, 64


def plan_attention(
    plan: Plan,
    outputs: tuple[Operand, Operand, Operand],
    query: Operand,
    key: Operand,
    value: Operand,
    program: str,
    captures: tuple[Operand, ...],
    sizes: tuple[int, ...],
    states: Operand | None,
    sinks: Operand | None,
    *_: object,
) -> None:
    out, m, l = outputs
    batch, heads, height = query.sizes[:3]
    decoding = known(height <= _DECODE_TOKENS)
    if decoding:  # one kernel serves a cache as it grows
        key, value = plan.growing(key, 2), plan.growing(value, 2)
        sizes = tuple(map(plan.varying, sizes))
    site = Site(query, key, value, parse(program), captures, sizes, states)
    packed = _heads_per_tile(site) if decoding else 1
    step = plan_pass(plan, site, "decode" if decoding else "forward", (key, value), packed)
    boxes = batch * (heads // packed) * ceil_div(height * packed, step.tiles.queries)
    runs = step.tiles.runs
    relayed: tuple[Operand, ...] = ()
    if runs > 1:
        part = step.tiles.queries * (step.settings.value_width + 2)
        carry = plan.growing(plan.buffer([boxes, runs, part]), 1)
        relayed = (carry, plan.buffer([boxes], torch.int32, "counters"))
    args = (
        query,
        key,
        value,
        optional(sinks),
        (m, l),
        step.lists,
        relayed,
        step.factor,
        step.dead_below,
    )
    plan.launches.append(step.launch(attention, args, boxes * runs, out, (m, l)))


def _heads_per_tile(site: Site) -> int:
    """Heads that share their keys share a tile, so that the keys are read once."""
    if site.states and not known(site.states.sizes[1] == 1):
        return 1
    group = int(site.query.sizes[1] // site.key.sizes[1])
    fitting = range(1, min(group, _DECODE_ROWS // hint(site.query.sizes[2])) + 1)
    return max(n for n in fitting if group % n == 0)
