"""Under "auto", keep a vendor kernel where it computes the same thing and is faster."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_tiles
from inductor_ext.compat.dispatch import FEWEST_SOUND_SDPA_KEYS, int8_weight_matmul
from inductor_ext.tuning import choices, timing
from torch_tiles.cpu.processor import FEW_ROWS
from torch_tiles.ops.library import implementations
from torch_tiles.ops.quantized import quantized_matmul
from torch_tiles.ops.relayed_matmul import relayed_matmul
from torch_tiles.routes import machine_of
from torch_tiles.score import expr as E
from torch_tiles.score.masking import masking_of, slope
from torch_tiles.score.program import Program
from torch_tiles.score.spans import key_span, linear_terms
from torch_tiles.sizes import hint, known, power_of_two

Layout = tuple[tuple[int, ...], tuple[int, ...]]
_MOST_TIMED_ROWS = 256  # more only repeat the same blocks
_CPU_MARGIN = 0.95  # a CPU's timings are noisy, and a tie should not change a model's bits


def may_time(device: torch.device) -> bool:
    on_cpu = device.type == "cpu" and not torch.are_deterministic_algorithms_enabled()
    return on_cpu or timing.may_decide(device)


def _sdpa_may_win(key: Tensor) -> bool:
    """On the CPU, only with matrix units that our kernels don't use."""
    machine = machine_of(key.device)
    if machine.gpu or not machine.cpu:
        return timing.may_decide(key.device)
    sound = known(key.shape[2] >= FEWEST_SOUND_SDPA_KEYS)
    return sound and machine.cpu.has_matrix_units(key.dtype) and may_time(key.device)


def _is_causal(score: E.Expr) -> bool:
    """Whether query q sees keys 0 to q, however the mask is spelled."""
    span = key_span(score)
    return bool(span and not span.start and span.stop and linear_terms(span.stop) == ({E.Q: 1}, 1))


def as_sdpa(
    program: Program, dropout: float, query: Tensor, key: Tensor, value: Tensor
) -> dict[str, Any] | None:
    """SDPA's arguments for this site, if it should have it."""
    masking = masking_of(program.score)
    scale = slope(masking.inner) if masking.inner.reads == {"score"} else None
    causal = _is_causal(program.score)
    if program.weight or not scale or scale < 0 or (masking.hides and not causal):
        return None
    options = dict(
        dropout_p=dropout,
        is_causal=causal,
        scale=scale,
        enable_gqa=bool(query.shape[1] != key.shape[1]),
    )
    if not _sdpa_may_win(key):
        return None
    contenders = (torch_tiles.attention, F.scaled_dot_product_attention)
    layouts = [_layout_of(x) for x in (query, key, value)]
    training = torch.is_grad_enabled()
    # Short of memory, ours stays: SDPA's fallback would build the whole matrix.
    ours_wins = _first_is_faster(contenders, layouts, query, options, training, untimed=True)
    return None if ours_wins else options


def blas_is_faster(x: Tensor, w: Tensor, bias: Tensor | None) -> bool:
    """For `x @ w + bias`, of two matrices."""
    layouts = [_layout_of(t) for t in (x, w)]
    if x.is_cpu:
        rows, depth = layouts[0][0]
        layouts[0] = (min(power_of_two(rows), _MOST_TIMED_ROWS), depth), (depth, 1)
    layouts += [] if bias is None else [((hint(w.shape[1]),), (1,))]
    ours = torch_tiles.plane_vec_matmul if machine_of(x.device).gpu else _as_compiled
    return not _first_is_faster((ours, _blas), layouts, x, {}, training=False, untimed=False)


def dequantizing_first_is_faster(x: Tensor, w: Tensor, bias: Tensor | None, *rest: Any) -> bool:
    """For the arguments of `quantized_matmul`.

    Stock writes the weights out in `x`'s dtype for BLAS, which a cast stands for here. For plain
    int8 weights and bfloat16 rows on a CPU, it has a kernel of PyTorch's.
    """
    *constants, program, captures = rest
    device, rows, length = (
        x.device,
        min(power_of_two(hint(x.shape[2])), _MOST_TIMED_ROWS),
        hint(x.shape[3]),
    )
    ours = implementations[quantized_matmul]
    layouts = [(*_layout_of(t), t.dtype) for t in (w, *captures)]
    is_plain_int8 = w.dtype == torch.int8 and not captures and w.shape[2] == length
    packs = (
        is_plain_int8
        and x.is_cpu
        and x.dtype == torch.bfloat16
        and known(w.stride(2) == 1)
        and length % 32 == 0
    )

    def measure() -> bool:
        inputs = torch.randn(1, 1, rows, length, dtype=x.dtype, device=device)
        copies = timing.copies_past_cache(hint(w.numel()) * w.itemsize, 512 if x.is_cpu else 16)
        data = [
            [choices.stand_in(*each, device) for each in layouts]
            for _ in range(copies if rows <= 2 * FEW_ROWS else 1)
        ]
        unscaled = inputs.new_ones(hint(w.shape[3]))

        def fused(run: Any, stored: Tensor, *tables: Tensor) -> Tensor:
            return run(inputs, stored, None, *constants, program, list(tables))

        def stock(stored: Tensor, *_: Tensor) -> Any:
            if packs:
                return int8_weight_matmul(inputs[0, 0], stored[0, 0].T, unscaled)
            return [
                part @ stored[0, 0].to(x.dtype) for part in inputs[0, 0].split(stored.shape[2], 1)
            ]

        kernel = functools.partial(
            fused, ours.on_cpu if x.is_cpu and not machine_of(device).gpu else ours
        )
        if _differ([kernel(*data[0])], [fused(ours.in_pytorch, *data[0])], layouts):
            return False
        return _wins(
            [[functools.partial(f, *args) for args in data] for f in (kernel, stock)], device
        )

    question = "quantized", rows, x.dtype, layouts, constants, program
    return not choices.decided(question, device, measure, False)


def _differ(ours: Sequence[Tensor], theirs: Sequence[Tensor], layouts: Any) -> bool:
    if differ := choices.differ(ours, theirs):
        warnings.warn(
            f"torch-tiles: our kernel and PyTorch's differ on {ours[0].dtype} inputs of sizes and "
            f"strides {layouts}, so PyTorch's is used. Please report this, with the output "
            "of `python -m inductor_ext.check`.",
            stacklevel=1,
        )
    return differ


def _wins(calls: Sequence[Sequence[Callable[[], Any]]], device: torch.device) -> bool:
    """Whether the first contender's calls are faster."""
    if device.type != "cpu":
        ours, theirs = (timing.device_microseconds([*each] * 2) for each in calls)
        return ours < theirs
    ours, theirs = timing.host_microseconds(calls)
    return ours < theirs * _CPU_MARGIN


def _as_compiled(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    """The call that a compiled graph makes. The public function's checks would lose us the race."""
    bias = None if bias is None else bias.expand(1, 1, len(x), -1)
    return relayed_matmul.on_cpu(x[None, None], w[None, None], bias, None, False, x.dtype)


def _layout_of(x: Tensor) -> Layout:
    return tuple(map(hint, x.shape)), tuple(map(hint, x.stride()))


def _blas(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    return x @ w if bias is None else torch.addmm(bias, x, w)


def _first_is_faster(
    contenders: Sequence[Callable[..., Tensor]],
    layouts: list[Layout],
    like: Tensor,
    options: dict[str, Any],
    training: bool,
    untimed: bool,
) -> bool:
    device, dtype = like.device, like.dtype

    def call(function: Callable[..., Tensor], args: list[Tensor]) -> None:
        out = function(*args, **options)
        if training:
            torch.autograd.grad(out, args, out)

    def results(function: Callable[..., Tensor], args: list[Tensor]) -> list[Tensor]:
        out = function(*args, **{k: 0.0 if k == "dropout_p" else x for k, x in options.items()})
        # Detached: a graph that lived on would tie the inputs to this stream, and break a capture.
        return [out.detach(), *(torch.autograd.grad(out, args, out) if training else ())]

    def measure() -> bool:
        size = sum(math.prod(shape) for shape, _ in layouts) * dtype.itemsize
        # Only a product of a few rows waits for a CPU's memory.
        rotates = not training and (device.type != "cpu" or layouts[0][0][-2] <= FEW_ROWS)
        # A model's small layers together outgrow a CPU's last cache, which is far larger than one.
        copies = timing.copies_past_cache(size, 512 if device.type == "cpu" else 16)
        data = [
            [choices.stand_in(*each, dtype, device).requires_grad_(training) for each in layouts]
            for _ in range(copies if rotates else 1)
        ]
        calls = [[functools.partial(call, f, args) for args in data] for f in contenders]
        with torch.set_grad_enabled(training):
            ours, theirs = (results(f, data[0]) for f in contenders)
            return not _differ(ours, theirs, layouts) and _wins(calls, device)

    question = contenders[0].__name__, layouts, dtype, options, training
    return choices.decided(question, device, measure, untimed)
