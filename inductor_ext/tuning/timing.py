"""Time work on the CPU, or on a GPU without the host's share, by replaying it as a CUDA graph."""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

_PAST_L2 = 200 << 20
_FEWEST_TURNS = 5
_SHORTEST_TIMING = 0.04  # seconds; sleeping threads take a while to settle on their cores


def copies_past_cache(size: int, most: int = 16) -> int:
    """How many sets of inputs of this many bytes to rotate through, so that none stays cached."""
    return min(most, 1 + _PAST_L2 // size)


def may_decide(device: torch.device) -> bool:
    """Whether a choice of kernel may depend on a timing."""
    return device.type == "cuda" and not torch.are_deterministic_algorithms_enabled()


def host_microseconds(contenders: Sequence[Sequence[Callable[[], Any]]]) -> list[float]:
    """The best time of one call of each. They take turns, so that a busy spell slows them alike."""
    best, spent = [float("inf")] * len(contenders), [0.0] * len(contenders)
    for turn in itertools.count():
        if turn >= _FEWEST_TURNS and min(spent) > _SHORTEST_TIMING:
            break
        for i, calls in enumerate(contenders):
            start = time.perf_counter()
            for call in calls:
                call()
            seconds = time.perf_counter() - start
            best[i] = min(best[i], seconds * 1e6 / len(calls))
            spent[i] += seconds if turn else 0  # the first turn may have compiled
    return best


@functools.cache
def _stream_of(device: int) -> torch.cuda.Stream:
    """One for all timings, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


def capture(calls: Sequence[Callable[[], Any]]) -> torch.cuda.CUDAGraph:
    graph, stream = torch.cuda.CUDAGraph(), _stream_of(torch.cuda.current_device())
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        calls[0]()  # compiles, and makes this stream's workspaces
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    torch.cuda.synchronize()
    return graph


def device_microseconds(calls: Sequence[Callable[[], Any]], replays: int = 5) -> float:
    """The median time of one call."""
    graph = capture(calls)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return (
        statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events))
        * 1e3
        / len(calls)
    )
