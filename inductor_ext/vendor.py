"""Under "auto", keep a vendor kernel where it computes the same thing and is faster.

Each contest is timed once for a kind of GPU and a shape, and kept beside Inductor's caches.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dispatch.python import no_python_dispatcher
from torch._inductor.codecache import write_atomic
from torch._inductor.runtime.runtime_utils import cache_dir

import torch_tiles
from inductor_ext.passes import source_digest
from inductor_ext.timing import PAST_L2, device_microseconds
from torch_tiles.kernels.plan import hint
from torch_tiles.kernels.target import target_of, tf32_allowed
from torch_tiles.score import expr as E
from torch_tiles.score.masking import masking_of, slope
from torch_tiles.score.program import Program


def as_sdpa(
    program: Program, dropout: float, query: Tensor, key: Tensor, value: Tensor
) -> dict[str, Any] | None:
    """SDPA's arguments for this site, if it should have it."""
    masking = masking_of(program.score)
    scale = slope(masking.inner) if masking.inner.reads == {"score"} else None
    causal = masking.visible is masking.unmasked and masking.visible in (
        E.K <= E.Q,
        E.Q - E.K >= 0,
        E.K - E.Q <= 0,
    )
    if program.weight or not scale or scale < 0 or (masking.hides and not causal):
        return None
    options = dict(
        dropout_p=dropout,
        is_causal=causal,
        scale=scale,
        enable_gqa=bool(query.shape[1] != key.shape[1]),
    )
    if not query.is_cuda or torch.are_deterministic_algorithms_enabled():
        return None
    contenders = (torch_tiles.attention, F.scaled_dot_product_attention)
    return (
        None
        if _first_is_faster(contenders, (query, key, value), options, torch.is_grad_enabled())
        else options
    )


def beats_blas(x: Tensor, w: Tensor, bias: Tensor | None) -> bool:
    if torch.are_deterministic_algorithms_enabled():
        return False
    contenders = (torch_tiles.plane_vec_matmul, _blas)
    return _first_is_faster(contenders, (x, w) if bias is None else (x, w, bias), {}, False)


def _blas(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    return x @ w if bias is None else torch.addmm(bias, x, w)


def _first_is_faster(
    contenders: Sequence[Callable[..., Tensor]],
    examples: Sequence[Tensor],
    options: dict[str, Any],
    training: bool,
) -> bool:
    device, dtype = examples[0].device, examples[0].dtype
    layouts = [(tuple(map(hint, x.shape)), tuple(map(hint, x.stride()))) for x in examples]
    card = torch.cuda.get_device_properties(device).name, target_of(device), torch.__version__
    key = repr(
        (
            source_digest(),
            card,
            contenders[0].__name__,
            layouts,
            dtype,
            options,
            training,
            tf32_allowed(),
        )
    )
    record = Path(cache_dir(), "torch_tiles", hashlib.sha256(key.encode()).hexdigest())
    if not record.exists():
        with _outside_the_compiler(device), torch.set_grad_enabled(training):
            copies = (
                1
                if training
                else min(
                    16,
                    1 + PAST_L2 // sum(torch.Size(s).numel() * dtype.itemsize for s, _ in layouts),
                )
            )
            data = [
                [_random(*layout, dtype, device).requires_grad_(training) for layout in layouts]
                for _ in range(copies)
            ]
            ours, theirs = (
                _time(functools.partial(f, **options), data, training) for f in contenders
            )
        write_atomic(str(record), "ours" if ours < theirs else "vendor", make_dirs=True)
    return record.read_text() == "ours"


def _random(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    extent = 1 + sum((n - 1) * step for n, step in zip(shape, strides))
    return torch.randn(extent, dtype=dtype, device=device).as_strided(shape, strides)


def _time(function: Callable[..., Tensor], data: list[list[Tensor]], training: bool) -> float:
    def call(args: list[Tensor]) -> None:
        out = function(*args)
        if training:
            torch.autograd.grad(out, args, out)

    try:
        return device_microseconds([functools.partial(call, args) for args in data] * 2)
    except torch.OutOfMemoryError:  # SDPA's fallback builds the whole matrix
        return float("inf")


@contextlib.contextmanager
def _outside_the_compiler(device: torch.device) -> Iterator[None]:
    with (
        torch._C.DisableTorchFunction(),
        torch.utils._python_dispatch._disable_current_modes(),
        no_python_dispatcher(),
        torch._guards.tracing(None),
        torch.inference_mode(False),
        torch.autocast(device.type, enabled=False),
        torch.cuda.device(device),
        torch.random.fork_rng([device]),
    ):
        yield
