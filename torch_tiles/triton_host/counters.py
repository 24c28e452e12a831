"""Zeroed relay counters for eager launches, without a launch to zero them."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

PER_STREAM = 4096
_ARENA = 1 << 20


class _Arena:
    """Hands each stream, and each launch in a CUDA graph, counters that nothing else uses."""

    def __init__(self, device: torch.device) -> None:
        def allocate() -> Tensor:
            zeros = torch.zeros(_ARENA, dtype=torch.int32, device=device)
            torch.cuda.current_stream(device).synchronize()
            return zeros

        # On another thread: this one may be allocating from a CUDA graph's pool, which is recycled.
        with ThreadPoolExecutor(1) as thread:
            self.free = thread.submit(allocate).result()
        self.by_stream: dict[int, Tensor | None] = {}

    def take(self, count: int) -> Tensor | None:
        count += -count % 4  # keeps the rest aligned
        if count > len(self.free):
            return None
        taken, self.free = self.free[:count], self.free[count:]
        return taken


_arenas: dict[torch.device, _Arena] = {}
_lock = threading.Lock()


def counters(count: int, device: torch.device, stream: int | None) -> Tensor:
    """At least `count` zeros, which a launch on the current `stream` must leave at zero."""
    found = _reserved(count, device, stream) if stream is not None and count <= PER_STREAM else None
    return torch.zeros(count, dtype=torch.int32, device=device) if found is None else found


def _reserved(count: int, device: torch.device, stream: int) -> Tensor | None:
    with _lock:
        arena = _arenas.get(device)
        if torch.cuda.is_current_stream_capturing():
            return arena.take(count) if arena else None
        if arena is None:
            arena = _arenas[device] = _Arena(device)
        if stream not in arena.by_stream:
            arena.by_stream[stream] = arena.take(PER_STREAM)
        return arena.by_stream[stream]
