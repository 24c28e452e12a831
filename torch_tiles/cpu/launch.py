"""Run a kernel of `loops` on PyTorch's threads. `loops/team.py` has the layout of its words."""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiles.cpu.loader import Code, torch_library
from torch_tiles.cpu.programs.layout import Fault

ABSENT = (0,) * 9  # as a view
NO_RELAY = (0, 0, 1)
JOBS_PER_WORKER = 4  # so that jobs of unequal length even out
_WORK_PER_WORKER = 1 << 18  # multiply-adds that take about as long as waking a thread
_ERRORS = {
    Fault.INDEX: (IndexError, "index out of range in a tensor that the scores or their mask read"),
    Fault.DIVISION: (ZeroDivisionError, "integer division by zero in the scores or their mask"),
    Fault.MEMORY: (MemoryError, "a CPU kernel of torch-tiles could not get its scratch memory"),
}


def _declared(name: str, returns: Any, *args: Any) -> Any:
    return ctypes.CFUNCTYPE(returns, *args)((name, torch_library()))


_parallel_for = _declared(
    "torch_parallel_for", ctypes.c_int32, *[ctypes.c_int64] * 3, *[ctypes.c_void_p] * 2
)


class _Pool:
    """OpenMP's threads don't survive a fork, and a child that calls on them waits for ever."""

    started = lost = False


os.register_at_fork(after_in_child=lambda: setattr(_Pool, "lost", _Pool.started))


def source_of(kernel: str, *dtypes: torch.dtype) -> str:
    """LLVM source, in which the kernel is the function `task`."""
    from torch_tiles.cpu.loops import team

    module = importlib.import_module(f"torch_tiles.cpu.loops.{kernel}")
    name, source = team.source_of(module.kernel, module.Call, module.types_of_call(*dtypes))
    return source.replace(name, "task")


@functools.cache
def load(kernel: str, *dtypes: torch.dtype) -> Code:
    return Code(repr((kernel, dtypes)), ["task"], lambda: source_of(kernel, *dtypes))


def workers_for(work: int) -> int:
    """Of about so many multiply-adds."""
    return 1 if _Pool.lost else min(torch.get_num_threads(), 1 + work // _WORK_PER_WORKER)


def view(t: Tensor | None) -> Sequence[int]:
    return ABSENT if t is None else (t.data_ptr(), *t.shape, *t.stride())


def address(t: Tensor | None) -> int:
    return 0 if t is None else t.data_ptr()


class Relay:
    """Room for `runs` parts of each box. It must outlive the launch."""

    def __init__(self, boxes: int, runs: int, size: int, dtype: torch.dtype) -> None:
        self._parts = torch.empty(boxes * runs * size, dtype=dtype, device="cpu")
        self._tickets = array("q", bytes(8 * boxes))
        self.words = (self._parts.data_ptr(), self._tickets.buffer_info()[0], runs)


def launch(kernel: Code, workers: int, words: list[int]) -> None:
    shared = array("q", [0, 0, workers, *words])
    _Pool.started |= workers > 1
    if _parallel_for(0, workers, 1, kernel.addresses["task"], shared.buffer_info()[0]):
        raise RuntimeError("PyTorch's thread pool failed to run a kernel of torch-tiles")
    if shared[1]:
        kind, message = _ERRORS[Fault(shared[1])]
        raise kind(message)
