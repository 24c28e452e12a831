"""Attention's forward-mode derivative, which one kernel computes together with the output."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiles.arguments import ForwardArguments, JvpArguments
from torch_tiles.ops import higher_derivatives as higher
from torch_tiles.ops.attention_backward import gradients_of
from torch_tiles.ops.attention_layouts import allocate_results, work_of
from torch_tiles.ops.library import Gradient, Implementation, define
from torch_tiles.ops.quantized_cache import derivative_dtype
from torch_tiles.portable import attention as portable
from torch_tiles.portable.chunks import Chunked
from torch_tiles.portable.pages import gathered
from torch_tiles.portable.softmax import weigh
from torch_tiles.score import expr as E
from torch_tiles.score.program import parse


def with_tangents(args: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """`scored_attention`'s results, and their tangents. Paged keys are gathered."""
    *operands, text, captures, sizes, states, sinks, token_major, _, pages = args
    d = ForwardArguments(*tangents)
    dtype, common = operands[0].dtype, derivative_dtype(*operands)
    operands = [x.to(common) for x in operands]
    steps = [torch.zeros_like(x) if t is None else t.to(x) for x, t in zip(operands, tangents)]
    operands[1:], steps[1:] = ([gathered(x, pages) for x in xs[1:]] for xs in (operands, steps))
    captures, slots = list(captures), []
    for slot, step in enumerate(d.captures):
        slots.append(-1 if step is None else len(captures))
        captures += [] if step is None else [step.to(captures[slot])]
    program = _with_tables(text, tuple(slots))
    out, m, l, d_out, d_lse = scored_attention_jvp(
        *operands, program, captures, sizes, states if program == text else None, sinks,
        token_major, *steps, slots,
    )  # fmt: skip
    if d.sinks is not None:
        share = weigh(sinks, m) / l.masked_fill(l == 0, 1.0) * d.sinks
        d_out, d_lse = (d_out - out * share[..., None]).to(out), (d_lse + share).to(l)
    return (out.to(dtype), m, l), (d_out.to(dtype), None, d_lse * l)


@functools.lru_cache(1024)
def _with_tables(text: str, tangent_slots: tuple[int, ...]) -> str:
    """What has a tangent is no mask: it counts even where its value changes no score."""
    program, moving = parse(text), {i for i, slot in enumerate(tangent_slots) if slot >= 0}
    if program.weight and moving & E.slots_of(program.weight):
        raise NotImplementedError(
            "attention has no derivative by what multiplies its probabilities"
        )

    def mark(e: E.Expr) -> E.Expr:
        moves = e.op == "load" and e.value in moving
        return E.load(e.value, e.args, e.dtype, "table") if moves else e

    return program._replace(score=E.transform(program.score, mark)).text if moving else text


def _allocate(*args: Any) -> tuple[Tensor, ...]:
    a = JvpArguments(*args)
    captures, slots = a.captures, a.tangent_slots
    if len(slots) > len(captures) or any(slot >= len(captures) for slot in slots):
        raise ValueError(f"tangent_slots {slots} don't suit {len(captures)} captures")
    moving = [(x, captures[slot]) for x, slot in zip(captures, slots) if slot >= 0]
    for x, step in ((a.query, a.d_query), (a.key, a.d_key), (a.value, a.d_value), *moving):
        if (x.shape, x.dtype, x.device) != (step.shape, step.dtype, step.device):
            raise ValueError(
                f"a tangent is {step.dtype} {list(step.shape)} on {step.device}, "
                f"but its tensor is {x.dtype} {list(x.shape)} on {x.device}"
            )
    out, m, l = allocate_results(*a.without_tangents())
    return out, m, l, torch.empty_like(out), torch.empty_like(l)


def _portable(query: Tensor, key: Tensor, *_: Any) -> Chunked:
    whole = portable.attention(query, key)

    def of_rows(rows: slice, *args: Any) -> Any:
        a = JvpArguments(*args)
        return whole.function(
            rows, a.query, a.key, a.value, a.program, a.captures, a.sizes, a.sinks,
            (a.d_query, a.d_key, a.d_value), a.tangent_slots,
        )  # fmt: skip

    return whole._replace(function=of_rows)


def _save(ctx: Any, args: Sequence[Any], results: Sequence[Tensor]) -> list[Tensor]:
    ctx.mark_non_differentiable(results[1])
    return [*results[:3], *higher.save_arguments(ctx, args)]


def _backward(ctx: Any, *upstream: Tensor | None) -> list[Any]:
    out, m, l, *saved = ctx.saved_tensors
    args, needs = JvpArguments(*higher.saved_arguments(ctx, saved)), JvpArguments(*ctx.needs)
    d_out, _, d_l, *of_tangents = upstream
    if any(g is not None for g in of_tangents):
        return higher.pull_back(_portable, args, needs, upstream)
    # The tangents were detached, as consistency models do, and the ordinary backward serves.
    learned = [need and i < len(args.tangent_slots) for i, need in enumerate(needs.captures)]
    wanted = needs.without_tangents()._replace(captures=learned)
    return [*gradients_of(args.without_tangents(), wanted, (out, m, l), d_out, d_l), *[None] * 5]


def _tangent(args: Sequence[Any], tangents: Sequence[Any]) -> Any:
    outputs = scored_attention_jvp(*args)
    found = higher.push_forward(_portable, args, tangents, outputs)
    return outputs, [found[0], None, *found[2:]]


# Returns what `scored_attention` does, then the tangents of the output and of the lse. The tangent
# of capture i is capture `tangent_slots[i]`, unless that is negative. Sinks count as constant.
scored_attention_jvp = define(
    "scored_attention_jvp(Tensor query, Tensor key, Tensor value, str program, Tensor[] captures,"
    " SymInt[] sizes, Tensor? states, Tensor? sinks, bool token_major, Tensor d_query,"
    " Tensor d_key, Tensor d_value, int[] tangent_slots)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    Implementation(
        _allocate,
        work_of,
        lambda *args: _portable(*args)(*args),
        "attention:plan_attention_jvp",
        "attention:attention_jvp",
    ),
    Gradient(_save, _backward, _tangent),
)
