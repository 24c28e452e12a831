"""Derivatives of a score."""

from __future__ import annotations

import functools

from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr
from torch_tiles.score.operations import OPERATIONS


@functools.lru_cache(1024)
def gradients(root: Expr, leaves: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """The gradient at each leaf, in terms of `upstream`, the gradient at the root."""
    found = {root: E.node("upstream", (), root.dtype)}
    for e in reversed(E.walk(root)):
        if e not in found or not e.dtype.is_floating_point:
            continue
        upstream = found[e]
        if e.op in ("cast", "narrow") and e.args[0].dtype.is_floating_point:
            shares = (E.cast(upstream, E.wide(e.args[0].dtype)),)
        elif e.op in OPERATIONS and (rule := OPERATIONS[e.op].derivative):
            shares = rule(E.apply, upstream, e, *e.args)
        else:
            continue
        for arg, share in zip(e.args, shares):
            if share is not None:
                found[arg] = found[arg] + share if arg in found else share
    return tuple(E.cast(found.get(leaf, E.ZERO), root.dtype) for leaf in leaves)


@functools.lru_cache(1024)
def tangent(root: Expr, tangent_slots: tuple[int, ...]) -> Expr:
    """The forward-mode derivative, in terms of `upstream`, which here is the product's tangent.

    The tangent of capture i is capture `tangent_slots[i]`, unless that is negative.
    """
    moving = {slot for slot, other in enumerate(tangent_slots) if other >= 0}
    loads = [e for e in E.walk(root) if e.op in E.LOADS and e.value in moving]
    total, *shares = gradients(root, (E.score(root.dtype), *loads))
    for e, share in zip(loads, shares):
        step = E.cast(E.load(tangent_slots[e.value], e.args, e.dtype, "table"), root.dtype)
        total = total + E.substitute(share, {E.node("upstream", (), root.dtype): step})
    return total


def learned_table(root: Expr, slot: int) -> Expr:
    """The one read of a capture that needs a gradient, which is then a sum along plain axes."""
    reads = [e for e in E.walk(root) if e.op in E.LOADS and e.value == slot]
    if len(reads) == 1 and len(reads[0].args) == 4:
        index = reads[0].args
        *lead, key = (i in (axis, E.ZERO) for i, axis in zip(index, E.AXES))
        if all(lead) and (key or (index[3].op == "lag" and index[2] is E.ZERO)):
            return reads[0]
    raise ValueError(
        f"captures[{slot}] needs a gradient, so the score must read it once, "
        "at [b, h, q, k] or [b, h, 0, lag] with 0 for any axis that it is shared along"
    )


def varies_along(table: Expr) -> str:
    """Of a learned table: "qk", "q", "k", "lag" or ""."""
    return "".join(i.op for i in table.args[2:] if not i.is_const)
