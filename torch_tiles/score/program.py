"""A score program and its text, the form in which ops carry it and exported models store it."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr
from torch_tiles.score.operations import OPERATIONS

FORMAT_VERSION = 1
MAX_STATEMENTS, MAX_DEPTH = 2000, 150

DTYPES = {
    "bool": torch.bool,
    "u8": torch.uint8,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_ROWS = {"nan": (True, True), "zero": (False, True), "unnormalised": (False, False)}


class Program(NamedTuple):
    score: Expr  # the logit that the softmax sees
    weight: Expr | None = None  # multiplies each probability afterwards, as dropout does
    nan_rows: bool = False  # a row of -inf gives NaN, as softmax does, rather than zeros
    normalises: bool = True  # if not, there is no softmax, and the score itself weighs each value

    @property
    def analysed(self) -> Expr:
        """What `masking_of` and the analyses built on it take. Without a softmax, zero hides."""
        return self.score if self.normalises else E.unnormalised(self.score)

    @property
    def roots(self) -> tuple[Expr, ...]:
        return (self.score,) if self.weight is None else (self.score, self.weight)

    @property
    def text(self) -> str:
        return _write(self)

    def check_inputs(
        self, captures: Sequence[Tensor], sizes: Sequence[int], dtype: torch.dtype
    ) -> None:
        if self.score.dtype != E.wide(dtype):
            raise TypeError(
                f"score program: its {self.score.dtype} score doesn't suit {dtype} inputs"
            )
        for e in _inputs(self):
            given = sizes if e.op == "size" else captures
            if e.value >= len(given):
                raise ValueError(f"score program: reads {e.op} {e.value} of {len(given)} given")
            if e.op != "size" and (captures[e.value].dtype, captures[e.value].dim()) != (
                e.dtype,
                len(e.args),
            ):
                raise TypeError(
                    f"score program: captures[{e.value}] must be {len(e.args)}-d {e.dtype}"
                )


@functools.lru_cache(1024)
def _inputs(program: Program) -> list[Expr]:
    return [e for e in E.walk(*program.roots) if e.op in ("size", *E.LOADS)]


@functools.lru_cache(1024)
def _write(program: Program) -> str:
    names: dict[Expr, str] = {}
    statements = [f"tiles-score {FORMAT_VERSION}"]
    for e in E.walk(*program.roots):
        names[e] = f"%{len(names)}"
        value = [] if e.value is None else [DTYPE_NAMES.get(e.value) or repr(e.value)]
        statements.append(
            " ".join([e.op, DTYPE_NAMES[e.dtype], *value, *map(names.__getitem__, e.args)])
        )
    rows = "unnormalised" if not program.normalises else "nan" if program.nan_rows else "zero"
    statements.append(" ".join(["return", rows, *map(names.__getitem__, program.roots)]))
    return "; ".join(statements)


@functools.lru_cache(1024)
def parse(text: str) -> Program:
    """Read a program. Its text may come from a file, so all that is not well formed is refused."""
    header, *statements = text.split("; ")
    if header != f"tiles-score {FORMAT_VERSION}":
        raise ValueError(
            f"score program: this release reads 'tiles-score {FORMAT_VERSION}', got {header[:40]!r}"
        )
    if not 1 < len(statements) <= MAX_STATEMENTS:
        raise ValueError(f"score program: needs 2 to {MAX_STATEMENTS} statements")
    values: dict[str, Expr] = {}
    try:
        for statement in statements[:-1]:
            op, dtype, *words = statement.split(" ")
            e = _read_statement(op, DTYPES[dtype], words, values)
            if e.dtype != DTYPES[dtype]:
                raise TypeError(f"the result is {DTYPE_NAMES[e.dtype]}")
            if e.depth > MAX_DEPTH:
                raise ValueError(f"nested deeper than {MAX_DEPTH}")
            values[f"%{len(values)}"] = e
        statement = statements[-1]
        keyword, rows, *roots = statement.split(" ")
        if keyword != "return" or len(roots) not in (1, 2):
            raise ValueError("expected a return of one or two values")
        weight = values[roots[1]] if roots[1:] else None
        if weight and ("score" in weight.reads or weight.dtype != values[roots[0]].dtype):
            raise ValueError("a weight has the score's dtype and does not read it")
        return Program(values[roots[0]], weight, *_ROWS[rows])
    except (LookupError, ValueError, TypeError, OverflowError) as error:
        cause = f"unknown {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"score program: can't read {statement[:80]!r}: {cause}") from None


def _read_statement(op: str, dtype: torch.dtype, words: list[str], values: dict[str, Expr]) -> Expr:
    has_value = op in ("const", "size", "narrow", *E.LOADS)
    value = words[0] if has_value else ""
    args = tuple(values[word] for word in words[has_value:])
    indices = all(arg.dtype == torch.int64 and "score" not in arg.reads for arg in args)
    slot = int(value) if re.fullmatch("[0-9]{1,4}", value) else None
    if op in OPERATIONS and len(args) == OPERATIONS[op].arity:
        return E.apply(op, *args)
    if op in E.LOADS and indices and slot is not None:
        return E.load(slot, args, dtype, op)
    match op, args:
        case "const", () if dtype == torch.bool:
            return {"True": E.TRUE, "False": E.FALSE}[value]
        case "const", ():
            return E.const(float(value) if dtype.is_floating_point else int(value), dtype)
        case "score", () if dtype.is_floating_point:
            return E.score(dtype)
        case "b" | "h" | "q" | "k", ():
            return E.AXES["bhqk".index(op)]
        case "size", () if slot is not None:
            return E.size(slot)
        case "cast", (x,):
            return E.cast(x, dtype)
        case "narrow", (x,) if x.dtype == torch.float32:
            return E.narrow(x, DTYPES[value])
        case "lag", (x,) if indices and x.reads <= {"size"}:
            return E.lag(x)
    raise ValueError("no such operation on these operands")
