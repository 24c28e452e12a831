"""What an attention op's mask says about rows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from inductor_ext.match.reader import Step, Value
from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr
from torch_tiles.score.masking import masking_of
from torch_tiles.score.program import Program, parse


def conjuncts(e: Expr) -> list[Expr]:
    if e.op == "not" and e.args[0].op == "or" and e.dtype == torch.bool:
        return [part for arg in e.args[0].args for part in conjuncts(~arg)]
    return [part for arg in e.args for part in conjuncts(arg)] if e.op == "and" else [e]


def shape_of_scores(step: Step) -> list[int]:
    return [*step.args["query"].shape[:3], step.args["key"].shape[2]]


class Table:
    """An expression over one attention's scores, with the tensors and sizes that it reads.

    Those of two layers are equal if they compute the same.
    """

    def __init__(self, e: Expr, step: Step, canonical: Callable[[Value], Value]) -> None:
        slots = list(dict.fromkeys(x.value for x in E.walk(e) if x.op in E.LOADS))

        def renumbered(x: Expr) -> Expr:
            return E.load(slots.index(x.value), x.args, x.dtype, x.op) if x.op in E.LOADS else x

        self.expr, self.full_shape = E.transform(e, renumbered), shape_of_scores(step)
        self.captures: list[Value] = [step.args["captures"][slot] for slot in slots]
        self.sizes = step.args["sizes"] if "size" in e.reads else []
        self.shape = [n if axis in e.reads else 1 for axis, n in zip("bhqk", self.full_shape)]
        self.device = step.output.fake.device
        numbers = repr((self.sizes, self.shape, self.full_shape[0], self.full_shape[2:]))
        self._key = self.expr, *map(canonical, self.captures), numbers

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Table) and self._key == other._key

    def compute(self, fetch: Callable[[Value], Tensor]) -> Tensor:
        """4-d, with size 1 along the axes that it doesn't read."""
        tensors: Sequence[Tensor] = [*map(fetch, self.captures)] or [
            torch.empty(0, device=self.device)
        ]
        text = Program(self.expr).text
        table = torch.ops.tiles.tabulate.default(text, tensors, self.sizes, self.shape)
        return table.to(self.expr.dtype)


def padding_of(program: str) -> Expr | None:
    """The part of a mask that can hide a key from all queries, if the data decide that."""

    def may_be_padding(e: Expr) -> bool:
        own_key_is_visible = e.op in ("eq", "le") and e.args[0] is not e.args[1] and _mirror(e)
        return e.has_loads and "k" in e.reads and not own_key_is_visible

    parts = [*filter(may_be_padding, conjuncts(masking_of(parse(program).score).visible))]
    return functools.reduce(Expr.__and__, parts) if parts else None


def _mirror(comparison: Expr) -> bool:
    """Whether it compares a query's entry in some tensor with a key's, such as a document id."""
    a, b = (E.substitute(x, {E.Q: E.K}) for x in comparison.args)
    return a is b


def exceeds(program: str, floor: float) -> Expr:
    """Where the masks and biases leave a score above `floor`."""
    score = parse(program).score
    without_product = E.substitute(score, {E.score(score.dtype): E.const(0.0, score.dtype)})
    return E.without_narrow(without_product) > floor
