"""The kernels read raw memory, and a call may come from a saved file: nothing is taken on trust."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiles.cpu.programs.compiled import CompiledProgram, Kernel
from torch_tiles.score.expr import FLOATS, MAX_INDEX
from torch_tiles.score.program import parse


def expect(name: str, t: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> None:
    if t.shape != tuple(shape) or not t.is_cpu or t.dtype != (dtype or t.dtype):
        raise ValueError(
            f"{name} must be {dtype or 'a tensor'} of shape {list(shape)} on the CPU, "
            f"got {t.dtype} of shape {list(t.shape)} on {t.device}"
        )


def dense(name: str, t: Tensor | None, shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
    if t is None:
        return None
    expect(name, t, shape)
    return t.to(dtype).contiguous()


def floating(*dtypes: torch.dtype) -> None:
    if not all(dtype in FLOATS for dtype in dtypes):
        raise TypeError(f"the operands must have one of the dtypes {list(FLOATS)}, got {dtypes}")


@functools.lru_cache(1024)
def _compiled(
    kernel: Kernel,
    text: str,
    dtype: torch.dtype | None,
    learned: tuple[int, ...],
    sizes: int,
    captures: tuple[tuple[torch.dtype, int, bool], ...],
) -> CompiledProgram:
    if not all(on_cpu for *_, on_cpu in captures):
        raise ValueError("score program: its captures must be on the CPU, as the other inputs are")
    program = parse(text)
    floating(dtype or program.score.dtype)
    examples = [torch.empty([0] * rank, dtype=kind, device="cpu") for kind, rank, _ in captures]
    program.check_inputs(examples, [0] * sizes, dtype or program.score.dtype)
    return CompiledProgram(kernel, text, learned, sizes, tuple(rank for _, rank, _ in captures))


def program_for(
    kernel: Kernel,
    text: str,
    dtype: torch.dtype | None,
    shape: Sequence[int],
    captures: Sequence[Tensor],
    sizes: Sequence[int],
    learned: tuple[int, ...] = (),
) -> tuple[CompiledProgram, list[Any]]:
    """The program, which a launch must keep, and its words."""
    if min(shape) < 0 or max(*shape, *map(abs, sizes)) > MAX_INDEX:
        raise ValueError(f"lengths and offsets are limited to 2^28, got {[*shape, *sizes]}")
    kinds = tuple([(t.dtype, t.dim(), t.is_cpu) for t in captures])
    program = _compiled(kernel, text, dtype, learned, len(sizes), kinds)
    return program, program.words(shape, sizes, captures)
