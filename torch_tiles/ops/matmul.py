"""`plane_vec_matmul` and `split_k_relay`, which share one kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_tiles.kernels.plan import is_empty, known
from torch_tiles.ops import checks
from torch_tiles.ops.functions import Call, define_function
from torch_tiles.ops.library import Gradient, Implementation, define, fold_into_batch
from torch_tiles.portable import matmul as portable
from torch_tiles.routes import Route, Work, choose_route, machine_of

SPREADS = ("contiguous", "interleaved")
MOST_SPLITS = 1024


def plane_vec_matmul(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """`x[..., M, K] @ w[..., K, N] + bias`, accumulated in float32 and tuned for 1 to 16 rows."""
    return _matmul(x, w, bias, None, "contiguous", out_dtype, "xw")


def split_k_relay(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    splits: int | None = None,
    spread: str = "contiguous",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`a @ b + bias` in one launch, with K dealt to `splits` runs that are summed in order.

    With `splits` given, the bits of a row don't depend on the other rows.
    """
    return _matmul(a, b, bias, splits, spread, out_dtype, "ab")


def _check(
    a: Tensor, b: Tensor, bias: Any, splits: Any, spread: Any, out_dtype: Any, names: str
) -> tuple[Any, ...]:
    _check_operands({names[0]: a, names[1]: b}, bias, out_dtype)
    if splits is not None:
        splits = checks.position("splits", splits)
        if splits < 1:
            raise ValueError(f"splits must be at least 1, got {splits}")
    if spread not in SPREADS:
        raise ValueError(f"spread must be one of {SPREADS}, got {spread!r}")
    return a, b, bias, splits, spread == "interleaved", out_dtype


def _check_operands(operands: dict[str, Tensor], bias: Tensor | None, out_dtype: Any) -> None:
    checks.tensors(1, **operands)
    checks.same_dtype(**operands)
    checks.out_dtype(out_dtype)
    (left, x), (right, w) = operands.items()
    if x.shape[-1] != w.shape[-2:][0]:
        raise ValueError(f"{left} {list(x.shape)} and {right} {list(w.shape)} must agree in K")
    lead = checks.common_shape(
        f"the leading axes of {left} and {right}", x.shape[:-2], w.shape[:-2]
    )
    if bias is not None:
        checks.tensor("bias", bias, checks.FLOATS, x)
        checks.broadcasts_to("bias", bias, _result_shape(lead, x, w))


def _result_shape(lead: list[int], x: Tensor, w: Tensor) -> list[int]:
    """As in `torch.matmul`, a vector brings no axis of its own."""
    return [*lead, *x.shape[-2:-1], *w.shape[1:][-1:]]


def _arrange(
    x: Tensor, w: Tensor, bias: Tensor | None, splits: int | None, interleaved: bool, dtype: Any
) -> Call:
    x, w = checks.autocast(x), checks.autocast(w)
    lead = checks.common_shape("the operands", x.shape[:-2], w.shape[:-2])
    shape = _result_shape(lead, x, w)
    if w.dim() == 1:
        w, bias = w[:, None], None if bias is None else bias[..., None]
    if x.dim() == 1:
        x, bias = x[None], bias if bias is None or bias.dim() < 2 else bias.unsqueeze(-2)
    if lead and all(n == 1 for n in w.shape[:-2]) and (bias is None or bias.dim() < 2):
        x, w, lead = x.flatten(0, -2), w.view(w.shape[-2:]), []  # one pass over the weights
    x, w = checks.as_4d(x, lead, expand=True), checks.as_4d(w, lead, expand=True)
    if bias is not None:
        bias = checks.as_4d(bias, lead).expand(*x.shape[:3], w.shape[3])
    splits = splits and min(splits, MOST_SPLITS)
    return Call(
        relayed_matmul,
        (x, w, bias, splits, interleaved, dtype or x.dtype),
        lambda out: torch.ops.aten._unsafe_view.default(out, shape),  # no view, like `matmul`'s
    )


_matmul = define_function(
    "matmul(Tensor x, Tensor w, Tensor? bias, int? splits, bool interleaved,"
    " ScalarType? out_dtype) -> Tensor",
    _check,
    _arrange,
    autocasts=2,
)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Our GPU kernel is for skinny products alone, and a backward's are not."""
    if choose_route(work_of(a, b), machine_of(a.device)).route is Route.CPU:
        return relayed_matmul(a, b, None, None, False, a.dtype)
    # Inductor's `bmm` guards on the number of rows, which may depend on data.
    return (a[0, 0] @ b[0, 0])[None, None] if known(a.shape[0] * a.shape[1] == 1) else a @ b


def _save(ctx: Any, args: Any, _: Tensor) -> list[Tensor | None]:
    """No more than `torch.addmm` does, so that the rest may be written before the backward."""
    x, w, bias = args[:3]
    ctx.dtype, ctx.bias_dtype = x.dtype, None if bias is None else bias.dtype
    ctx.along_k = known(w.stride(2) == 1)
    return [x if ctx.needs_input_grad[1] else None, w if ctx.needs_input_grad[0] else None]


def _backward(ctx: Any, upstream: Tensor) -> list[Tensor | None]:
    x, w = ctx.saved_tensors
    d_out = upstream.to(ctx.dtype)
    d_x, d_w = _product(d_out, w.mT) if ctx.needs[0] else None, None
    if ctx.needs[1]:  # laid out as w is, so that a linear layer's gradient needs no copy
        d_w = _product(d_out.mT, x).mT if ctx.along_k else _product(x.mT, d_out)
    return [d_x, d_w, upstream.to(ctx.bias_dtype) if ctx.needs[2] else None, None, None, None]


def work_of(x: Tensor, w: Tensor, *_: Any) -> Work:
    return Work(x.dtype, is_empty(*x.shape, *w.shape))


# All tensors are 4-d, and expanded to one batch.
relayed_matmul = define(
    "relayed_matmul(Tensor x, Tensor w, Tensor? bias, int? splits, bool interleaved,"
    " ScalarType out_dtype) -> Tensor",
    Implementation(
        lambda x, w, *rest: x.new_empty(*x.shape[:3], w.shape[3], dtype=rest[-1]),
        work_of,
        portable.matmul,
        "matmul:plan_matmul",
        "matmul:matmul",
    ),
    Gradient(_save, _backward),
    fold_into_batch,
)
