"""Expressions as a person would write them, for reports."""

from __future__ import annotations

from collections.abc import Sequence

from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr
from torch_tiles.score.operations import OPERATIONS

_LONGEST = 400


def describe(root: Expr, captures: Sequence[str] = (), sizes: Sequence[str] = ()) -> str:
    """Casts are left out, unless they drop a fraction. `captures` and `sizes` name the slots."""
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
        elif e.op in ("cast", "narrow"):
            line, infix[e] = args, infix[e.args[0]]
        elif e.is_const:
            line = f"{e.value:.4g}" if e.dtype.is_floating_point else str(e.value)
        elif e.op == "size":
            line = sizes[e.value] if sizes else f"n{e.value}"
        elif e.op in E.LOADS:
            line = (captures[e.value] if captures else f"t{e.value}") + f"[{args}]" * bool(args)
        elif e.op == "lag":
            line, infix[e] = f"k - q + {args}", "+"
        elif e.op == "not":
            line = "~" + operand(e.args[0], "~")
        elif symbol:
            line = f" {symbol} ".join(operand(arg, symbol) for arg in e.args).replace(" + -", " - ")
        else:
            line = e.op + f"({args})" * bool(args)
        text[e] = line if len(line) <= _LONGEST else line[:_LONGEST] + "..."
    return text[root]
