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
from torch._dispatch.python import no_python_dispatcher
from torch._inductor.codecache import write_atomic
from torch._inductor.runtime.runtime_utils import cache_dir

from inductor_ext.passes import SOURCE_DIGEST
from torch_tiles.kernels.target import tf32_allowed
from torch_tiles.routes import machine_of


def decided(question: Any, device: torch.device, contest: Callable[[], Any]) -> Any:
    """What `contest` returns, as JSON, the first time that this question is asked."""
    machine = machine_of(device)
    model: Any = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    if machine.cpu:
        model = sorted(machine.cpu.features), torch.get_num_threads()
    key = repr((question, model, machine.gpu, torch.__version__, SOURCE_DIGEST, tf32_allowed()))
    record = Path(cache_dir(), "torch_tiles", hashlib.sha256(key.encode()).hexdigest())
    with contextlib.suppress(OSError, ValueError):  # absent, or cut short
        return json.loads(record.read_text())
    with _outside_the_compiler(device):
        answer = json.dumps(contest())
    with contextlib.suppress(OSError):
        write_atomic(str(record), answer, make_dirs=True)
    return json.loads(answer)


def stand_in(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Random floats, booleans that hide nothing, or positions."""
    extent = max(0, 1 + sum((n - 1) * step for n, step in zip(shape, strides)))
    if dtype.is_floating_point:
        data = torch.rand(extent, dtype=dtype, device=device)
    else:
        data = torch.arange(1, extent + 1, device=device).to(dtype)
    return data.as_strided(shape, strides)


@contextlib.contextmanager
def _outside_the_compiler(device: torch.device) -> Iterator[None]:
    with (
        torch._C.DisableTorchFunction(),
        torch.utils._python_dispatch._disable_current_modes(),
        no_python_dispatcher(),
        torch._guards.tracing(None),
        torch.inference_mode(False),
        torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x),
        torch.autocast(device.type, enabled=False),
        torch.cuda.device(device if device.type == "cuda" else -1),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
    ):
        yield
