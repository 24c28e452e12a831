"""The plan of attention's forward, alone or with its tangents."""

from __future__ import annotations

from typing import Any

import torch

from torch_tiles.arguments import JvpArguments
from torch_tiles.score.program import parse
from torch_tiles.sizes import ceil_div, hint, known
from torch_tiles.triton_device.attention import attention
from torch_tiles.triton_host.attention_pass import AttentionInputs, plan_pass
from torch_tiles.triton_host.attention_tiles import Pass
from torch_tiles.triton_host.plan import Operand, Plan, optional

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
    token_major: bool,
    exact_state: bool = False,
    pages: Operand | None = None,
    tangents: tuple[Operand, ...] = (),
    tangent_slots: tuple[int, ...] = (),
) -> None:
    """`tangents` are those of query, key and value, then room for the output's and the lse's."""
    out, m, l = outputs
    batch, heads, height = query.sizes[:3]
    decoding = known(height <= _DECODE_TOKENS) and not tangents
    length = key.sizes[2] * (pages.sizes[1] if pages else 1)
    if decoding:  # one kernel serves a cache as it grows
        length, sizes = plan.varying(length), tuple(map(plan.varying, sizes))
        if not pages:
            key, value = plan.growing(key, 2), plan.growing(value, 2)
    pages = pages and plan.of_any_layout(pages)
    site = AttentionInputs(
        query, key, value, parse(program), captures, sizes, states, length, bool(pages),
        tangent_slots,
    )  # fmt: skip
    packed = _heads_per_tile(site) if decoding else 1
    kind: Pass = "jvp" if tangents else "decode" if decoding else "forward"
    step = plan_pass(plan, site, kind, (key, value, *tangents[1:3]), packed)
    boxes = batch * (heads // packed) * ceil_div(height * packed, step.tiles.queries)
    runs = step.tiles.runs
    relayed: tuple[Operand, ...] = ()
    if runs > 1:
        part = step.tiles.queries * (step.settings.value_width + 2)
        sums = boxes * step.settings.slices
        carry = plan.growing(plan.buffer([sums, runs, part]), 1)
        relayed = (carry, plan.buffer([sums], torch.int32, "counters"))
    args = (
        query,
        key,
        value,
        optional(pages),
        tangents,
        optional(sinks),
        (m, l),
        step.lists,
        relayed,
        step.factor,
        step.dead_below,
    )
    plan.launches.append(step.launch(attention, args, boxes * runs, out, (m, l, *tangents[3:])))


def plan_attention_jvp(plan: Plan, outputs: Any, *args: Any) -> None:
    a, (out, m, l, d_out, d_lse) = JvpArguments(*args), outputs
    tangents = a.d_query, a.d_key, a.d_value, d_out, d_lse
    plan_attention(plan, (out, m, l), *a.without_tangents(), tangents, a.tangent_slots)


def _heads_per_tile(site: AttentionInputs) -> int:
    """Heads that share their keys share a tile, so that the keys are read once."""
    if site.states and not known(site.states.sizes[1] == 1):
        return 1
    group = int(site.query.sizes[1] // site.key.sizes[1])
    fitting = range(1, min(group, _DECODE_ROWS // hint(site.query.sizes[2])) + 1)
    return max(n for n in fitting if group % n == 0)
