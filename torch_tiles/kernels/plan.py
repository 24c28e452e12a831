"""A plan: the buffers and launches of one op, from its operands' layouts alone.

Sizes are integers in eager and may be SymInts in a compiler. Choices that only affect speed go
through `hint`, so that they add no guard.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import torch

from torch_tiles.kernels.target import Target
from torch_tiles.score.triton_source import Generated

Tiles = TypeVar("Tiles")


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
        return bool(sum((n - 1) * step for n, step in zip(self.sizes, self.strides)) >= 2**31 - 1)


class Given(NamedTuple):
    """The host's side of `tile.views.Given`."""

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


@dataclasses.dataclass
class Plan:
    target: Target
    tf32: bool
    slots: int
    # Tile sizes by the launch's kind: those that a search settled on, and those worth searching.
    tuned: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)
    offered: dict[str, Sequence[Any]] = dataclasses.field(default_factory=dict)
    buffers: list[Buffer] = dataclasses.field(default_factory=list)
    launches: list[Launch] = dataclasses.field(default_factory=list)
    # (parts, total): after the launches, sum the parts along the axes where the total has size 1.
    totals: list[tuple[Operand, Operand]] = dataclasses.field(default_factory=list)

    def choose(self, kind: str, candidates: Sequence[Tiles]) -> Tiles:
        """The first, unless a search found a faster one."""
        self.offered[kind], tuned = candidates, tuple(self.tuned.get(kind, ()))
        return next((tiles for tiles in candidates if tiles == tuned), candidates[0])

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

    def launch(self, *args: Any, **kwargs: Any) -> None:
        self.launches.append(Launch(*args, **kwargs))

    def precision(self, dtype: torch.dtype) -> str:
        """Six bfloat16 products are as accurate as one in float32, and run on matrix units."""
        if dtype != torch.float32 or not self.target.generation:
            return "ieee"
        return "tf32" if self.tf32 else "bf16x6"


def hint(n: int | torch.SymInt) -> int:
    """The value that a size had when it was traced."""
    return n if isinstance(n, int) else int(n.node.hint or 4096)


def known(condition: bool | torch.SymBool) -> bool:
    """Whether it holds for all sizes."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def power_of_two(n: int) -> int:
    """The least that is at least `n`."""
    return 1 << math.ceil(math.log2(max(n, 1)))


def optional(*operands: Operand | None) -> tuple[Operand, ...]:
    return tuple(x for x in operands if x is not None)
