"""A plan: the buffers and launches of one op, from its operands' layouts alone.

Sizes are integers in eager and may be SymInts in a compiler. Choices that only affect speed go
through `hint`, so that they add no guard.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from torch_tiles.score.triton_source import Generated
from torch_tiles.sizes import may_hold
from torch_tiles.triton_host.target import Target


class Varying(int):
    """A number that changes from call to call, which no eager kernel is compiled apart for."""


class Operand(NamedTuple):
    slot: int  # which tensor: the op's own, then the plan's buffers
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool = True  # to 16 bytes

    @property
    def mT(self) -> Operand:
        def swap(x: tuple[int, ...]) -> tuple[int, ...]:
            return (*x[:-2], x[-1], x[-2])

        return self._replace(sizes=swap(self.sizes), strides=swap(self.strides))

    @property
    def needs_wide_offsets(self) -> bool:
        """Guarded on as in Inductor's own kernels, and true if it depends on data."""
        last = sum([(n - 1) * step for n, step in zip(self.sizes, self.strides)])
        return may_hold(last >= 2**31 - 1)


class ProgramInputs(NamedTuple):
    """The host's side of `triton_device.views.Given`."""

    captures: tuple[Operand, ...]
    sizes: tuple[int, ...]
    numbers: tuple[float, ...]
    lengths: tuple[int, int]


class Buffer(NamedTuple):
    operand: Operand
    # Counters are zero before and after each launch, so one set can serve many.
    content: Literal["empty", "zeros", "counters"]


@dataclasses.dataclass(frozen=True)
class Launch:
    """A call of `body(*args, [program,] settings)`, which returns (2-d value, index, wanted)."""

    body: Any
    args: tuple[Any, ...]  # operands, numbers, and tuples of those
    programs: int
    result: Operand  # where the value goes; a template fuses its epilogue there
    settings: Any
    program: Generated | None = None
    writes: tuple[Operand, ...] = ()  # what else it stores that is read later
    warps: int = 4
    stages: int = 1
    needs_scratch: bool = False  # for TMA descriptors
    is_shared: bool = False  # a graph makes it once for all the ops that plan it alike


@dataclasses.dataclass
class Plan:
    target: Target
    tf32: bool
    slots: int
    # Tile sizes by the launch's kind: those that a search settled on, and those worth searching.
    tuned: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)
    is_eager: bool = False
    offered: dict[str, Sequence[Any]] = dataclasses.field(default_factory=dict)
    buffers: list[Buffer] = dataclasses.field(default_factory=list)
    launches: list[Launch] = dataclasses.field(default_factory=list)
    # (parts, total): after the launches, sum the parts along the axes where the total has size 1.
    totals: list[tuple[Operand, Operand]] = dataclasses.field(default_factory=list)

    def choose[Tiles](self, kind: str, candidates: Iterable[Tiles]) -> Tiles:
        """The first, unless a search found a faster one."""
        if self.is_eager:
            return next(iter(candidates))
        offered = self.offered[kind] = list(dict.fromkeys(candidates))
        tuned = tuple(self.tuned.get(kind, ()))
        return next((tiles for tiles in offered if tiles == tuned), offered[0])

    def buffer(
        self,
        sizes: Sequence[int],
        dtype: torch.dtype = torch.float32,
        content: Literal["empty", "zeros", "counters"] = "empty",
    ) -> Operand:
        strides = tuple(math.prod(sizes[i + 1 :]) for i in range(len(sizes)))
        operand = Operand(self.slots + len(self.buffers), tuple(sizes), strides, dtype)
        self.buffers.append(Buffer(operand, content))
        return operand

    def varying(self, n: int) -> int:
        return Varying(n) if self.is_eager else n

    def growing(self, x: Operand, axis: int) -> Operand:
        """`x` with a varying size along `axis`."""
        return x._replace(
            sizes=(*x.sizes[:axis], self.varying(x.sizes[axis]), *x.sizes[axis + 1 :])
        )

    def of_any_layout(self, x: Operand) -> Operand:
        """For a small table, whose loads gain nothing from alignment."""
        sizes, strides = (tuple(map(self.varying, part)) for part in (x.sizes, x.strides))
        return x._replace(sizes=sizes, strides=strides)

    def launch(self, *args: Any, **kwargs: Any) -> None:
        self.launches.append(Launch(*args, **kwargs))

    def precision(self, dtype: torch.dtype) -> str:
        """Six bfloat16 products are as accurate as one in float32, and run on matrix units."""
        if dtype != torch.float32 or not self.target.generation:
            return "ieee"
        return "tf32" if self.tf32 else "bf16x6"


def optional(*operands: Operand | None) -> tuple[Operand, ...]:
    return tuple(x for x in operands if x is not None)
