"""An op that evaluates part of a score program ahead of the kernel, into a table."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from torch_tiles.ops.library import define_composite
from torch_tiles.score.evaluate import Box, evaluate
from torch_tiles.score.program import parse


def _tabulate(program: str, captures: Sequence[Tensor], sizes: Sequence[int], shape: Sequence[int]) -> Tensor:
    box = Box.whole(shape, captures, sizes, captures[0].device)
    return evaluate(parse(program).score, box).expand(shape)


# Made of PyTorch ops, so Inductor fuses it and autograd differentiates it.
define_composite(
    "tabulate(str program, Tensor[] captures, SymInt[] sizes, SymInt[] shape) -> Tensor", _tabulate
)
