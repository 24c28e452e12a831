"""How a stored weight becomes a float: a score program whose score is the stored value.

Its `q` is the weight's column and its `k` the position along K.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr
from torch_tiles.score.program import parse

STORED = E.score(torch.float32)
BYTES = (torch.int8, torch.uint8)
FLOAT8S = (torch.float8_e4m3fn, torch.float8_e5m2)
STORED_DTYPES = (*BYTES, *FLOAT8S, *E.HALVES, torch.float32)
CACHE_DTYPES = (torch.int8, *FLOAT8S)  # of quantised keys and values


class Nibbles(enum.IntEnum):
    """Which half of a byte holds the earlier of two neighbours along K. In int8 both are signed."""

    NONE = 0
    LOW_FIRST = 1
    HIGH_FIRST = 2


def group_size(root: Expr) -> int:
    """How many neighbours along K always read the same captures; 0 if all do."""
    divisors = [
        e.args[1].value if e.op == "floordiv" and e.args[1].is_const else 1
        for e in E.walk(root)
        if E.K in e.args
    ]
    return math.gcd(*divisors)


def by_group(root: Expr, size: int) -> Expr:
    """With `k` counting groups of this size, which divides `group_size`."""

    def regrouped(e: Expr) -> Expr:
        is_group = e.op == "floordiv" and e.args[0] is E.K and size > 1
        return E.K // (e.args[1].value // size) if is_group else e

    return E.transform(root, regrouped)


class Factored(NamedTuple):
    value: Expr
    # The same all along K, so it may be applied to a column's sum.
    factor: Expr = E.const(1.0, torch.float32)


def factored(root: Expr) -> Factored:
    for inner, factor in (root.args, root.args[::-1]) if root.op == "mul" else ():
        if "score" in inner.reads and "score" not in factor.reads:
            value, rest = factored(inner)
            if "k" not in factor.reads:
                return Factored(value, rest * factor)
            return Factored(value * factor, rest)
    return Factored(root)


def parameters(root: Expr) -> list[Expr]:
    """Its largest parts that don't read the stored value, and so serve a whole group."""
    parents = [e for e in E.walk(root) if "score" in e.reads]
    parts = (x for e in parents for x in e.args if "score" not in x.reads and not x.is_const)
    return list(dict.fromkeys(parts))


@functools.lru_cache(1024)
def read(text: str) -> Expr:
    """Refuses any index whose range does not follow from the shapes."""
    program = parse(text)
    if program.weight or "score" not in program.score.reads:
        raise ValueError("dequantisation: it must be one value, that reads the stored weight")
    for e in E.walk(program.score):
        divides = e.op in ("floordiv", "mod") and not e.dtype.is_floating_point
        if divides and not (e.args[1].is_const and e.args[1].value > 0):
            raise ValueError("dequantisation: an integer's divisor must be a positive constant")
        if e.op in ("size", "lag") or (e.op in E.LOADS and not all(map(_is_plain, e.args))):
            raise ValueError("dequantisation: an index must be an axis, or a group along one")
    return E.without_narrow(program.score)


def _is_plain(index: Expr) -> bool:
    return index is E.ZERO or (index.args[0] if index.op == "floordiv" else index) in E.AXES


def check_captures(text: str, captures: Sequence[Tensor], shape: Sequence[int]) -> None:
    """`shape` is that of the weights, as [batch, heads, columns, K]."""
    parse(text).check_inputs(captures, [], torch.float32)
    for load in (e for e in E.walk(read(text)) if e.op in E.LOADS):
        for index, size in zip(load.args, captures[load.value].shape):
            axis, group = (index.args[0], index.args[1].value) if index.args else (index, 1)
            if size * group < (1 if axis is E.ZERO else shape[E.AXES.index(axis)]):
                raise ValueError(
                    f"dequantisation: captures[{load.value}] of shape "
                    f"{list(captures[load.value].shape)} does not cover weights of {list(shape)}"
                )
