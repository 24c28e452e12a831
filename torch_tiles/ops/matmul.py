"""`plane_vec_matmul` and `split_k_relay`, which share one kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_tiles.ops import checks, quantized
from torch_tiles.ops.functions import OpCall, define_function
from torch_tiles.ops.relayed_matmul import relayed_matmul
from torch_tiles.portable.quantized import unpacked
from torch_tiles.score.dequantization import STORED_DTYPES, Nibbles

SPREADS = ("contiguous", "interleaved")
MOST_SPLITS = 1024


def plane_vec_matmul(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    scales: Tensor | None = None,
    zero_points: Tensor | None = None,
    group_size: int | None = None,
    bits: int | None = None,
) -> Tensor:
    """`x[..., M, K] @ w[..., K, N] + bias`, accumulated in float32 and tuned for 1 to 16 rows.

    `w` may be of any float type, int8 or uint8, and stands for `(w - zero_points) * scales`. Those
    broadcast to `[..., groups, N]`, where the groups divide K. With `bits=4`, `w` is
    `[..., K / 2, N]`, and the low half of each byte comes first.
    """
    quantization = scales, zero_points, group_size, bits
    return _matmul(x, w, bias, None, "contiguous", out_dtype, "xw", *quantization)


def split_k_relay(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    splits: int | None = None,
    spread: str = "contiguous",
    out_dtype: torch.dtype | None = None,
    scales: Tensor | None = None,
    zero_points: Tensor | None = None,
    group_size: int | None = None,
    bits: int | None = None,
) -> Tensor:
    """`a @ b + bias` in one launch, as `splits` partial sums along K that are added in order.

    With `splits` given, the bits of a row don't depend on the other rows. `b` may be quantised as
    for `plane_vec_matmul`.
    """
    quantization = scales, zero_points, group_size, bits
    return _matmul(a, b, bias, splits, spread, out_dtype, "ab", *quantization)


def _check(
    x: Tensor,
    w: Tensor,
    bias: Any,
    splits: Any,
    spread: Any,
    out_dtype: Any,
    names: str,
    *quantization: Any,
) -> tuple[Any, ...]:
    left, right, given = names[0], names[1], quantized.Format(*quantization)
    checks.tensors(1, **{left: x})
    checks.tensor(right, w, (*STORED_DTYPES, torch.float64), x)
    checks.out_dtype(out_dtype)
    if w.dim() == 0 or x.shape[-1] != w.shape[-2:][0] * (2 if given.bits == 4 else 1):
        packed = ", two to a byte," if given.bits == 4 else ""
        raise ValueError(
            f"{left} {list(x.shape)} and {right} {list(w.shape)}{packed} must agree in K"
        )
    lead = checks.common_shape(
        f"the leading axes of {left} and {right}", x.shape[:-2], w.shape[:-2]
    )
    quantized.check_format(right, w, list(w.shape[:-2]), x.shape[-1], given)
    if bias is not None:
        checks.tensor("bias", bias, checks.FLOATS, x)
        checks.broadcasts_to("bias", bias, _result_shape(lead, x, w))
    if splits is not None:
        splits = checks.position("splits", splits)
        if splits < 1:
            raise ValueError(f"splits must be at least 1, got {splits}")
    if spread not in SPREADS:
        raise ValueError(f"spread must be one of {SPREADS}, got {spread!r}")
    interleaved = spread == "interleaved"
    return (
        x,
        w,
        bias,
        splits,
        interleaved,
        out_dtype,
        given.scales,
        given.zero_points,
        given.bits == 4,
    )


def _result_shape(lead: list[int], x: Tensor, w: Tensor) -> list[int]:
    """As in `torch.matmul`, a vector brings no axis of its own."""
    return [*lead, *x.shape[-2:-1], *w.shape[1:][-1:]]


def _arrange(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    splits: int | None,
    interleaved: bool,
    dtype: Any,
    scales: Tensor | None = None,
    zero_points: Tensor | None = None,
    packed: bool = False,
) -> OpCall:
    x, w = checks.autocast(x), checks.autocast(w)
    tables = [t for t in (scales, zero_points) if t is not None]
    lead = checks.common_shape("the operands", x.shape[:-2], w.shape[:-2])
    shape, dtype = _result_shape(lead, x, w), dtype or x.dtype
    if w.dim() == 1:
        w, bias = w[:, None], None if bias is None else bias[..., None]
    if x.dim() == 1:
        x, bias = x[None], bias if bias is None or bias.dim() < 2 else bias.unsqueeze(-2)
    if lead and all(n == 1 for n in w.shape[:-2]) and (bias is None or bias.dim() < 2):
        x, w, lead = x.flatten(0, -2), w.view(w.shape[-2:]), []  # one pass over the weights
        tables = [t.view(t.shape[-2:]) for t in tables]
    x, w = checks.as_4d(x, lead, expand=True), checks.as_4d(w, lead, expand=True)
    if bias is not None:
        bias = checks.as_4d(bias, lead).expand(*x.shape[:3], w.shape[3])
    op, quantization = relayed_matmul, tuple[Any, ...]()
    if tables or w.dtype != x.dtype:
        tables = [checks.as_4d(t, lead) for t in tables]
        nibbles = Nibbles.LOW_FIRST if packed else Nibbles.NONE
        learns = torch.is_grad_enabled() and any(t.requires_grad for t in (w, *tables))
        if learns or torch.float64 in (x.dtype, w.dtype, *(t.dtype for t in tables)):
            x, w = _in_full(x, w, nibbles, tables)
        else:
            op, quantization = (
                quantized.quantized_matmul,
                (nibbles.value, quantized.scaling(tables, x.shape[3]), tables),
            )
    return OpCall(
        op,
        (x, w, bias, splits and min(splits, MOST_SPLITS), interleaved, dtype, *quantization),
        lambda out: torch.ops.aten._unsafe_view.default(out, shape),  # no view, like `matmul`'s
    )


def _in_full(x: Tensor, w: Tensor, nibbles: int, tables: list[Tensor]) -> tuple[Tensor, Tensor]:
    """With the weights dequantised by PyTorch, for float64 and for their own gradients."""
    dtype = (
        torch.float64
        if torch.float64 in (x.dtype, w.dtype, *(t.dtype for t in tables))
        else torch.float32
    )
    w = (unpacked(w, nibbles) if nibbles else w).to(dtype)
    spread = [t.to(dtype).repeat_interleave(w.shape[2] // t.shape[2], 2) for t in tables]
    return x.to(dtype), (w - sum(spread[1:])) * spread[0] if spread else w


_matmul = define_function(
    "matmul(Tensor x, Tensor w, Tensor? bias, int? splits, bool interleaved,"
    " ScalarType? out_dtype, Tensor? scales=None, Tensor? zero_points=None, bool packed=False)"
    " -> Tensor",
    _check,
    _arrange,
    autocasts=2,
)
