"""Check a contest's results, then time its contenders in turns."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.case import DTYPE, GPU, HAS_BFLOAT16, Case, Contest, randn
from inductor_ext.tuning.timing import capture

_ROUNDS = 7
_ROUND_SECONDS = 0.004 if GPU else 0.03
# On the norm of the difference from eager, relatively.
_TOLERANCES = {torch.bfloat16: 0.03, torch.float32: 1e-4}


def synchronize() -> None:
    if GPU:
        torch.cuda.synchronize()


def seconds(call: Callable[[], Any], repeats: int = 1) -> float:
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


def in_turns(calls: dict[str, Callable[[], Any]], per_call: int) -> dict[str, dict[str, float]]:
    """Microseconds: the median of several rounds, and half their range as a share of it."""
    repeats = {
        name: max(1, int(_ROUND_SECONDS / min(seconds(call), seconds(call))))
        for name, call in calls.items()
    }
    rounds = [
        {name: seconds(call, repeats[name]) for name, call in calls.items()} for _ in range(_ROUNDS)
    ]
    found = {}
    for name in calls:
        times = [each[name] * 1e6 / per_call for each in rounds]
        median = statistics.median(times)
        found[name] = {
            "us": round(median, 2),
            "spread": round((max(times) - min(times)) / 2 / median, 3),
        }
    return found


def warm_up(contest: Contest) -> None:
    """Compile. A peer that fails is dropped."""
    for name, function in list(contest.contenders.items()):
        # Other workers share the GPU's memory now, and won't when this is timed.
        with _dropped_on_failure(contest, name), contextlib.suppress(torch.OutOfMemoryError):
            if name != "eager":
                function(*contest.inputs[0])
        torch.cuda.empty_cache()


def peak_megabytes(call: Callable[[], Any]) -> int:
    """Of tensors, beyond those that were there before the call."""
    if GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return round((torch.cuda.max_memory_allocated() - before) / 2**20)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return round(max(itertools.accumulate(changes), default=0) / 2**20)


@contextlib.contextmanager
def _dropped_on_failure(contest: Contest, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if name.startswith("tiles"):
            raise
        warnings.warn(f"{name} is left out: {str(error)[:200]}", stacklevel=1)
        del contest.contenders[name]


def _difference(found: Any, wanted: Any) -> float:
    pairs = zip(tree_leaves(found), tree_leaves(wanted), strict=True)
    errors = [(got.float() - want.float()).norm() / want.float().norm() for got, want in pairs]
    return torch.stack(errors).max().item()


def measure(contest: Contest) -> dict[str, Any]:
    """`wall` includes the host's time; `device`, on a GPU, replays a CUDA graph."""
    wanted, differences = contest.contenders["eager"](*contest.inputs[0]), {}
    for name, function in list(contest.contenders.items()):
        with _dropped_on_failure(contest, name):
            differences[name] = _difference(function(*contest.inputs[0]), wanted)
    # Eager's own rounding can exceed the tolerance, and then the stock compiler differs too.
    dtype = DTYPE if GPU or contest.tokens else tree_leaves(wanted)[0].dtype
    allowed = max(_TOLERANCES[dtype], 2 * differences.get("stock", 0))
    for name, difference in differences.items():
        with _dropped_on_failure(contest, name):
            assert difference <= allowed, f"{name} differs from eager by {difference:.2g}"
    calls = {
        name: [partial(f, *args) for args in contest.inputs]
        for name, f in contest.contenders.items()
    }
    rotations = {name: lambda each=each: [call() for call in each] for name, each in calls.items()}
    result: dict[str, Any] = {"wall": in_turns(rotations, len(contest.inputs))}
    if GPU and not contest.tokens:
        replays = {}
        for name, each in calls.items():
            if name != "eager" or "stock" not in calls or (not contest.flops and contest.bytes):
                with contextlib.suppress(RuntimeError):  # if it waits for the host
                    replays[name] = capture(each).replay
        result["device"] = in_turns(replays, len(contest.inputs))
    if "stock" in calls and not contest.tokens:
        result["peak_mb"] = {name: peak_megabytes(calls[name][0]) for name in ("tiles", "stock")}
    result["dtype"] = str(dtype).removeprefix("torch.")
    return result | {"flops": contest.flops, "bytes": contest.bytes, "tokens": contest.tokens}


def ceilings() -> dict[str, float]:
    """Per second: this machine's matmul rates, by dtype, and its bytes in a copy and a read."""
    side = 8192 if GPU else 2048
    a, source = randn(side, side), randn(1 << (28 if GPU else 26))
    half, copy = a.bfloat16(), torch.empty_like(source)
    calls = {"bytes": lambda: copy.copy_(source), "read": lambda: (source.sum(), copy.sum())}
    if HAS_BFLOAT16:
        calls["bfloat16"] = lambda: half @ half
    if not GPU:  # oneDNN's, which may be twice as fast as `torch.mm`
        calls["float32"] = lambda: torch.ops.mkldnn._linear_pointwise(a, a, None, "none", [], "")
    work = dict.fromkeys(calls, 2 * side**3) | dict.fromkeys(("bytes", "read"), 2 * source.nbytes)
    return {name: work[name] / found["us"] * 1e6 for name, found in in_turns(calls, 1).items()}


@torch.no_grad()
def run_case(job: tuple[Case, bool, str]) -> dict[str, Any]:
    """Workers compile side by side, and take the machine alone to time."""
    case, quick, lock_path = job
    result: dict[str, Any] = {"group": case.group, "name": case.name}
    torch.compiler.reset()
    torch.manual_seed(0)
    with open(lock_path) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH)
            contest = case.build()
            if isinstance(contest, dict):
                return result | contest
            if quick:
                contest.contenders.pop("stock max-autotune", None)
            warm_up(contest)
            fcntl.flock(lock, fcntl.LOCK_EX)
            result |= measure(contest)
        except Exception as error:
            result["error"] = repr(error)[:2000]
        finally:
            contest = None
            torch.cuda.empty_cache()
    return result
