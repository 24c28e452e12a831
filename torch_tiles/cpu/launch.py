"""Run a kernel of `loops` on PyTorch's threads. `loops/team.py` has the layout of its words."""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tiles.compat import profiled_as
from torch_tiles.cpu.loader import Code, torch_library
from torch_tiles.cpu.processor import LINE_BYTES
from torch_tiles.cpu.programs.layout import Fault

ABSENT = (0,) * 9  # as a view
NO_RELAY: Sequence[Any] = (0, 0, 1)
JOBS_PER_WORKER = 4  # so that jobs of unequal length even out
_WORK_PER_WORKER = 1 << 18  # multiply-adds that take about as long as waking a thread
_LINE = LINE_BYTES // 8  # in words
_ERRORS = {
    Fault.INDEX: (IndexError, "index out of range in a tensor that the scores or their mask read"),
    Fault.DIVISION: (RuntimeError, "integer division by zero in the scores or their mask"),
    Fault.PAGE: (IndexError, "page index out of range"),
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
    return team.source_of(module.kernel, module.Call, module.types_of_call(*dtypes))


class LoadedKernel(NamedTuple):
    name: str  # in the profiler
    code: Code


@functools.cache
def load(kernel: str, *dtypes: torch.dtype) -> LoadedKernel:
    code = Code(repr((kernel, dtypes)), ["task"], lambda: source_of(kernel, *dtypes))
    return LoadedKernel(f"torch_tiles_{kernel}", code)


def workers_for(work: int) -> int:
    """Of about so many multiply-adds."""
    return min(torch.get_num_threads(), 1 + work // _WORK_PER_WORKER)


def view(t: Tensor | None, seen_as: Tensor | None = None) -> Sequence[Any]:
    """`seen_as` is a view of `t` that starts where it does."""
    layout = t if seen_as is None else seen_as
    return ABSENT if layout is None else (t, *layout.shape, *layout.stride())


class _Room(NamedTuple):
    """Memory that lasts for one launch, and that all its threads share."""

    size: int  # in bytes
    zeroed: bool


def relay(boxes: int, runs: int, size: int, dtype: torch.dtype) -> Sequence[Any]:
    """Room for `runs` parts of each box."""
    return _Room(boxes * runs * size * dtype.itemsize, False), _Room(8 * boxes, True), runs


class CpuLaunch:
    """A kernel and its words. A tensor among them stands for its address, and None for null."""

    def __init__(
        self, kernel: LoadedKernel, workers: int, words: list[Any], program: Any = None
    ) -> None:
        words = [len(words) + 3 + _LINE, 0, workers, *words, *[0] * (_LINE * (workers + 1))]
        _Pool.started |= workers > 1
        self._name, self._task = kernel.name, kernel.code.addresses["task"]
        self._workers, self._kept = workers, (kernel, program)
        self._words = array("q", [word if isinstance(word, int) else 0 for word in words])
        self._rooms = [(i, word) for i, word in enumerate(words) if isinstance(word, _Room)]
        self.tensors = {i: word for i, word in enumerate(words) if isinstance(word, Tensor)}

    def __call__(self) -> None:
        self.run([(place, place) for place in self.tensors], self.tensors)

    def run(self, places: Sequence[tuple[int, int]], tensors: Any) -> None:
        """On tensors laid out as its own were. `places` says which word each one's address is."""
        words, rooms = self._words[:], []
        for place, i in places:
            words[place] = tensors[i].data_ptr()
        for i, (size, zeroed) in self._rooms:
            rooms.append(
                (torch.zeros if zeroed else torch.empty)(size, dtype=torch.int8, device="cpu")
            )
            words[i] = rooms[-1].data_ptr()
        grain = self._workers if _Pool.lost else 1
        with profiled_as(self._name):
            failed = _parallel_for(0, self._workers, grain, self._task, words.buffer_info()[0])
        if failed:
            raise RuntimeError("PyTorch's thread pool failed to run a kernel of torch-tiles")
        if words[1]:
            kind, message = _ERRORS[Fault(words[1])]
            raise kind(message)
