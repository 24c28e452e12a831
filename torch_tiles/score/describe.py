"""Expressions as a person would write them, for reports."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr
from torch_tiles.score.operations import OPERATIONS

_LONGEST = 400
_SMALL_INTEGERS = (torch.uint8, torch.int8, torch.int16)


def _number(e: Expr) -> str:
    """The fewest digits that give the same value: a rounded one would move a mask's edge."""
    if not e.dtype.is_floating_point:
        return str(e.value)
    value = e.value if e.dtype == torch.float64 else float(str(np.float32(e.value)))
    short = f"{value:g}"
    return short if float(short) == value else repr(value)


def _slot(e: Expr) -> str:
    return f"{'n' if e.op == 'size' else 't'}{e.value}"


def describe(root: Expr, name: Callable[[Expr], str] = _slot, as_factor: bool = False) -> str:
    """In Python's syntax. Casts are left out, unless they drop a fraction or wrap an integer.

    `name` gives that of a size or of a load's tensor.
    """
    text: dict[Expr, str] = {}
    infix: dict[Expr, str | None] = {}

    def operand(x: Expr, of: str) -> str:
        chained = infix[x] == of and of in ("&", "|", "+", "*")
        tighter = infix[x] in ("*", "/", "//", "%") and of not in ("*", "/", "//", "%", "~")
        compared = infix[x] in ("+", "-") and of in ("<", "<=", "==", "!=")
        return text[x] if not infix[x] or chained or tighter or compared else f"({text[x]})"

    for e in E.walk(root):
        args = ", ".join(text[arg] for arg in e.args)
        infix[e] = symbol = OPERATIONS[e.op].symbol if e.op in OPERATIONS else None
        if e.op == "cast" and e.args[0].dtype.is_floating_point and not e.dtype.is_floating_point:
            line = f"int({args})"
        elif e.op == "cast" and e.dtype in _SMALL_INTEGERS:
            line = f"{str(e.dtype).removeprefix('torch.')}({args})"
        elif e.op in ("cast", "narrow"):
            line, infix[e] = args, infix[e.args[0]]
        elif e.is_const:
            line = _number(e)
        elif e.op == "size":
            line = name(e)
        elif e.op in E.LOADS:
            line = name(e) + f"[{args}]" * bool(args)
        elif e.op == "lag":
            line, infix[e] = f"k - q + {args}", "+"
        elif e.op == "not":
            line = "~" + operand(e.args[0], "~")
        elif e.op == "add" and e.args[1].is_const and e.args[1].value < 0:
            line, infix[e] = f"{operand(e.args[0], '+')} - {text[e.args[1]][1:]}", "-"
        elif symbol:
            line = f" {symbol} ".join(operand(arg, symbol) for arg in e.args)
        else:
            line = e.op + f"({args})" * bool(args)
        text[e] = line if len(line) <= _LONGEST else line[:_LONGEST] + "..."
    return operand(root, "*") if as_factor else text[root]
