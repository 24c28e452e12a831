"""Write expressions as one Triton function, which kernels and templates both inline."""

from __future__ import annotations

import functools
import hashlib
import math
from typing import NamedTuple

import torch

from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr
from torch_tiles.score.operations import OPERATIONS


class Generated(NamedTuple):
    name: str
    source: str
    numbers: tuple[float, ...]  # arguments, so that a new scale does not compile a new kernel


def triton_type(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch.", "tl.")


@functools.lru_cache(1024)
def generate(
    parts: tuple[tuple[str, tuple[Expr, ...]], ...], nvidia: bool = False, half: bool = False
) -> Generated:
    """A function that returns the expressions of the part that its first argument names.

    With `half` inputs, hardware approximations that are as good as 16-bit arithmetic are allowed.
    """
    numbers: list[Expr] = []
    lines: list[str] = []
    for part, roots in parts:
        roots = tuple(map(E.without_narrow, roots))
        names: dict[Expr, str] = {}
        lines.append(f"    {'elif' if lines else 'if'} PART == {part!r}:")
        rounded = _last_products(roots[0]) if nvidia and part in ("inner", "masked") else ()
        for e in E.walk(*roots):
            fast = nvidia and half and "score" in e.reads and e.dtype == torch.float32
            args = [names[arg] for arg in e.args]
            if e in rounded:
                code = f"pointwise.rounded_product({', '.join(args)})"
            else:
                code = _code(e, args, numbers, nvidia, fast)
            names[e] = f"v{len(names)}"
            lines.append(f"        {names[e]} = {code}")
        lines.append(f"        result = ({''.join(f'{names[root]}, ' for root in roots)})")
    body = "\n".join([*lines, "    return result"])
    name = "program_" + hashlib.sha256(body.encode()).hexdigest()[:12]
    header = f"@triton.jit\ndef {name}(PART: tl.constexpr, at, given, score, upstream):\n"
    return Generated(name, header + body + "\n", tuple(e.value for e in numbers))


def _last_products(score: Expr) -> set[Expr]:
    """The products that a score ends in.

    Contracted with the subtraction of its row's maximum, the largest would not cancel.
    """
    last = {score}
    for e in reversed(list(E.walk(score))):
        if e in last and e.op in ("where", "cast"):
            last.update(e.args)
    return {e for e in last if e.op == "mul" and e.dtype == torch.float32 and "score" in e.reads}


def is_scattered(load: Expr) -> bool:
    """Whether `views.gather` suits this load: neighbouring scores' elements are not neighbours."""
    computed = any(i.reads & {"q", "k"} and i not in E.AXES for i in load.args)
    return load.is_square and computed and load.dtype.itemsize in (2, 4)


def _literal(value: float, dtype: torch.dtype) -> str:
    text = repr(value) if math.isfinite(value) else f"float('{value}')"
    return f"tl.full([], {text}, {triton_type(dtype)})"


def _code(e: Expr, args: list[str], numbers: list[Expr], nvidia: bool, approximate: bool) -> str:
    held = triton_type(e.held_as)
    if e.is_const and e.dtype == torch.float32 and 1e-30 < abs(e.value) < 1e4:
        if e not in numbers:
            numbers.append(e)
        return f"tl.cast(given.numbers[{numbers.index(e)}], tl.float32)"
    if e.is_const and e.dtype in E.HALVES:
        return f"{_literal(e.value, torch.float32)}.to({held})"
    if e.is_const:
        return _literal(e.value, e.held_as)
    if e.op == "size":
        return f"tl.cast(given.sizes[{e.value}], tl.int32)"
    if e in E.AXES:
        return f"at.{e.op}"
    if e.op in ("score", "upstream"):
        return e.op
    if e.op == "lag":
        return f"(at.k + {args[0]}) - at.q"
    if e.op in E.LOADS:
        read = "gather" if nvidia and is_scattered(e) else "read"
        return f"views.{read}(given.captures[{e.value}], ({''.join(f'{a}, ' for a in args)}))"
    if e.op == "cast":
        return f"{args[0]}.to({held})"
    if e.op in E.OVER_TILE:
        inside = " & ".join(
            f"(at.{a} < given.lengths[{i}])" for i, a in enumerate("qk") if a in e.args[0].reads
        )
        return f"pointwise.over_tile({args[0]}, {inside}, {e.op == 'tile_max'})"
    if e.dtype == e.held_as == torch.int64:
        args = [a if x.dtype == torch.bool else f"{a}.to(tl.int64)" for a, x in zip(args, e.args)]
    if approximate and e.op == "div":
        return " / ".join(args)
    return OPERATIONS[e.op].triton.format(*args, approximate=approximate)
