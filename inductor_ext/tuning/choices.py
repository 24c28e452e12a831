"""Choices that are timed while compiling: once for a device and a shape, then kept on disk."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from inductor_ext.compat.dispatch import on_real_tensors
from inductor_ext.compat.inductor import cache_dir, write_atomic
from inductor_ext.passes import SOURCE_DIGEST
from torch_tiles.compat import tf32_allowed
from torch_tiles.routes import machine_of

# Rounding to 16 bits stays far below this share of the largest value, and a fault doesn't.
_MOST_DIFFERENCE = 0.05
_SMALLEST_SCALE = 0.02  # of results from standard normal inputs; below it they are only rounding


def decided(question: Any, device: torch.device, measure: Callable[[], Any], untimed: Any) -> Any:
    """What `measure` returns, as JSON, the first time that this question is asked.

    `untimed` if there is no memory for it now, and then the next compilation asks again.
    """
    machine = machine_of(device)
    model: Any = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    if machine.cpu:
        model = sorted(machine.cpu.features), torch.get_num_threads()
    key = repr((question, model, machine.gpu, torch.__version__, SOURCE_DIGEST, tf32_allowed()))
    record = Path(cache_dir(), "torch_tiles", hashlib.sha256(key.encode()).hexdigest())
    with contextlib.suppress(OSError, ValueError):  # absent, or cut short
        if type(kept := json.loads(record.read_text())) is type(untimed):
            return kept
    try:
        with _outside_the_compiler(device):
            answer = json.dumps(measure())
    except torch.OutOfMemoryError:
        return untimed
    with contextlib.suppress(OSError):
        write_atomic(str(record), answer, make_dirs=True)
    return json.loads(answer)


def differ(found: Sequence[Tensor], wanted: Sequence[Tensor]) -> bool:
    """Whether two kernels' results on stand-ins are further apart than rounding explains."""

    def is_off(x: Tensor, y: Tensor) -> Tensor:
        x, y = (t.detach().float() for t in (x, y))
        scale = y.nan_to_num(0, 0, 0).abs().max().clamp(min=_SMALLEST_SCALE)
        near = ((x - y).abs() <= _MOST_DIFFERENCE * scale) | (x == y) | (x.isnan() & y.isnan())
        return ~near.all()

    return any(is_off(x, y) for x, y in zip(found, wanted, strict=True) if y.numel())


def stand_in(
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    keys: int = 0,
) -> Tensor:
    """Random floats, booleans that hide nothing, or the last positions among so many keys."""
    extent = max(0, 1 + sum((n - 1) * step for n, step in zip(shape, strides)))
    if dtype.is_floating_point:
        data = torch.randn(extent, device=device).to(dtype)
    else:
        first = max(keys - extent, 1)
        data = torch.arange(first, first + extent, device=device).to(dtype)
    return data.as_strided(shape, strides)


@contextlib.contextmanager
def _outside_the_compiler(device: torch.device) -> Iterator[None]:
    with (
        on_real_tensors(),
        torch.inference_mode(False),
        torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x),
        torch.autocast(device.type, enabled=False),
        torch.cuda.device(device if device.type == "cuda" else -1),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
    ):
        yield
