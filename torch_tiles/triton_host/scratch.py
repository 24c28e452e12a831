"""The global memory in which Triton's launcher keeps each program's TMA descriptors."""

from __future__ import annotations

import torch
import triton

from torch_tiles.compat import triton_has_allocator


def _allocate(size: int, alignment: int, stream: int | None) -> torch.Tensor:
    return torch.empty(size, dtype=torch.int8, device="cuda")


def provide_allocator() -> None:
    """Triton keeps one for each thread and asyncio task, and starts each with none."""
    if not triton_has_allocator():
        triton.set_allocator(_allocate)
