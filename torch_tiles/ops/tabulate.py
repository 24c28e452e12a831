"""An op that evaluates part of a score program ahead of the kernel, into a table."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from torch_tiles.ops.library import define_composite
from torch_tiles.score.evaluate import Box, evaluate
from torch_tiles.score.program import parse


def _tabulate(
    program: str,
    captures: Sequence[Tensor],
    sizes: Sequence[int],
    shape: Sequence[int],
    scores: Tensor | None = None,
) -> Tensor:
    root, box = (
        parse(program).score,
        Box.whole(shape, captures, sizes, (captures[0] if scores is None else scores).device),
    )
    found = (
        evaluate(root, box) if scores is None else evaluate(root, box, score=scores.to(root.dtype))
    )
    return found.expand(shape)


# Made of PyTorch ops, so Inductor fuses it and autograd differentiates it.
define_composite(
    "tabulate(str program, Tensor[] captures, SymInt[] sizes, SymInt[] shape,"
    " Tensor? scores=None) -> Tensor",
    _tabulate,
)
