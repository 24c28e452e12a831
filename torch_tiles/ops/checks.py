"""Argument checks and conversions that the public functions share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_tiles import compat
from torch_tiles.score.expr import FLOATS, MAX_INDEX, wide

_PLAIN = (Tensor, torch.nn.Parameter)
# By name, since importing these is slow. Each passes any op on to the tensors that it stands for.
_UNDERSTOOD = (
    "torch._subclasses.fake_tensor.FakeTensor",
    "torch._subclasses.functional_tensor.FunctionalTensor",
    "torch.distributed.tensor.DTensor",
    "torch.distributed._functional_collectives.AsyncCollectiveTensor",
)
_NUMPY = (np.generic, np.ndarray)


def tensors(least_rank: int, **named: Any) -> None:
    """Floating-point tensors of at least this rank, on one device."""
    for name, t in named.items():
        tensor(name, t, FLOATS, next(iter(named.values())))
        least_dimensions(name, t, least_rank)


def least_dimensions(name: str, t: Tensor, least: int) -> None:
    if t.dim() < least:
        raise ValueError(f"{name} needs at least {least} dimensions, got shape {list(t.shape)}")


def tensor(name: str, t: Any, dtypes: Sequence[torch.dtype], beside: Tensor) -> None:
    if not isinstance(t, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(t).__name__}")
    if type(t) not in _PLAIN:
        _subclass(name, type(t))
    if t.layout != torch.strided or t.is_nested:
        raise TypeError(
            f"{name} must be a dense tensor, got a {'nested' if t.is_nested else t.layout} one"
        )
    if t.dtype not in dtypes:
        raise TypeError(f"{name} must have one of the dtypes {list(dtypes)}, got {t.dtype}")
    if t.device != beside.device:
        raise ValueError(f"{name} is on {t.device}, but the other inputs are on {beside.device}")


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _subclass(name: str, kind: Any) -> None:
    """A kernel reads the storage, which need not hold what a subclass stands for."""
    if class_name(kind) in _UNDERSTOOD:
        return
    hooks = ("__torch_function__", "__torch_dispatch__")
    if issubclass(kind, torch.nn.Parameter) and all(
        getattr(kind, hook) is getattr(torch.nn.Parameter, hook) for hook in hooks
    ):
        return
    raise TypeError(f"{name} is a {class_name(kind)}, a tensor subclass that is not supported")


def same_dtype(**named: Tensor) -> None:
    dtypes = [autocast_dtype(t) for t in named.values()]
    if any(dtype != dtypes[0] for dtype in dtypes):
        found = ", ".join(f"{name} {t.dtype}" for name, t in named.items())
        raise TypeError(f"{', '.join(named)} must have one dtype, got {found}")


def out_dtype(dtype: Any) -> None:
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"out_dtype must be one of {list(FLOATS)}, got {dtype}")


def number(name: str, value: Any) -> Any:
    """A Python number, a symbolic one, or a 0-d tensor, from any scalar that PyTorch takes."""
    compiling = torch.compiler.is_compiling()
    if isinstance(value, _NUMPY) and value.ndim == 0:
        # Dynamo traces a NumPy scalar as a tensor.
        value = torch.as_tensor(value) if torch.compiler.is_dynamo_compiling() else value.item()
    if isinstance(value, Tensor) and value.dim() == 0 and not value.is_complex():
        tensor(name, value, (value.dtype,), value)
        if value.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} gets no gradient, so it must not require one")
        if not compiling and forward_ad.unpack_dual(value).tangent is not None:
            raise ValueError(f"{name} has no forward-mode derivative, so it must have no tangent")
        return value
    if not isinstance(value, int | float | torch.SymInt | torch.SymFloat):
        raise TypeError(f"{name} must be a number or a 0-d tensor, got {value!r}")
    if not compiling and isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value) if isinstance(value, bool) else value


def require(holds: Any, rule: str, value: Any) -> None:
    """For a condition on a `number`. A tensor's is checked without waiting for its device."""
    if not isinstance(holds, Tensor):
        if not holds:
            raise ValueError(f"{rule}, got {value}")
    elif type(holds) is Tensor and holds.is_cpu and not torch.compiler.is_compiling():
        require(bool(holds), rule, value)
    else:
        compat.assert_on_device(holds, rule)


def constant_or_tensor(value: Any, unused: Any, beside: Tensor) -> tuple[Any, Tensor | None]:
    """A `number` as (itself, None) if a kernel can hold it as a constant, else (unused, tensor).

    A symbolic number goes in a tensor, since as a constant it would take a graph for each value.
    """
    if not isinstance(value, Tensor) and (value is None or _is_static(value)):
        return value, None
    if isinstance(value, Tensor):
        value = value.detach().to(wide(beside.dtype))
        value = value if value.is_cpu else value.to(beside.device)
    # A product takes a scalar on the CPU without a copy to the device.
    return unused, beside.detach().new_ones((), dtype=wide(beside.dtype)) * value


def _is_static(value: Any) -> bool:
    if not torch.compiler.is_dynamo_compiling():  # where a symbol looks like a Python number
        return isinstance(value, int | float)
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(value)


def position(name: str, value: Any) -> Any:
    """A Python integer or a symbolic one, small enough for the kernels' index arithmetic."""
    if isinstance(value, _NUMPY) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if torch.compiler.is_exporting() and not _is_static(value):
        # A guard would narrow the range of lengths that the user declared.
        fits = torch.scalar_tensor(value, dtype=torch.int64, device="cpu").abs() < MAX_INDEX
        compat.assert_on_device(fits, f"{name} is limited to 2^28 in size")
    elif not -MAX_INDEX < value < MAX_INDEX:
        raise ValueError(f"{name} is limited to 2^28 in size, got {value}")
    return value


def pair(name: str, value: Any) -> None:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} must be a pair of integers, got {value!r}")


def broadcasts_to(name: str, t: Tensor, shape: Sequence[int]) -> None:
    fits = [n == 1 or n == wanted for n, wanted in zip(t.shape[::-1], shape[::-1])]
    if t.dim() > len(shape) or not all(fits):
        raise ValueError(f"{name} of shape {list(t.shape)} does not broadcast to {list(shape)}")


def common_shape(what: str, *shapes: Sequence[int]) -> list[int]:
    rank = max([len(shape) for shape in shapes])
    common = [1] * rank
    for shape in shapes:
        for i, n in enumerate(shape, rank - len(shape)):
            if n != 1 and common[i] != 1 and n != common[i]:
                raise ValueError(f"{what} don't broadcast: {[list(s) for s in shapes]}")
            common[i] = common[i] if n == 1 else n
    return common


def autocast_dtype(t: Tensor) -> torch.dtype:
    """The dtype that autocast gives an operand of a matrix product."""
    if not compat.any_autocast_enabled() or t.dtype not in FLOATS[:3] or t.is_meta:
        return t.dtype
    device = t.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else t.dtype


def autocast(t: Tensor) -> Tensor:
    dtype = autocast_dtype(t)
    return t if dtype == t.dtype else t.to(dtype)


def as_4d(t: Tensor, lead: Sequence[int], expand: bool = False) -> Tensor:
    """A matrix with leading axes that broadcast to `lead`, with those merged into two.

    Axes of size 1 stay so, unless `expand` is set or merging forbids it.
    """
    rank = max(len(lead), 2) + 2
    if t.dim() < rank:
        t = t[(None,) * (rank - t.dim())]
    if rank > 4:
        if expand or any(n != 1 for n in t.shape[:-3]):
            t = t.expand(*lead[:-1], *t.shape[-3:])
        t = t.flatten(0, -4)
    if expand:
        wanted = (math.prod(lead[:-1]), lead[-1] if lead else 1)
        t = t if t.shape[:2] == wanted else t.expand(*wanted, -1, -1)
    return t


def with_lead(t: Tensor, lead: Sequence[int]) -> Tensor:
    """The inverse of `as_4d`."""
    return t if len(lead) == 2 else reshaped(t, (*lead, *t.shape[2:]))


def reshaped(result: Tensor, shape: Sequence[int]) -> Tensor:
    """A new result in the rank of the input. It is no view, as autograd limits writes to those."""
    if result.dim() == len(shape):
        return result
    if result.requires_grad and not compat.under_torch_func():
        return _Reshape.apply(result, shape)
    return torch.ops.aten._unsafe_view.default(result, shape)


class _Reshape(torch.autograd.Function):
    """Unlike `_unsafe_view`, this lets a backward that saved the result notice a write to it."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, shape: Sequence[int]) -> Tensor:
        ctx.shape, ctx.new_shape = result.shape, shape
        ctx.set_materialize_grads(False)
        return result.view(shape).detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, None]:
        return None if upstream is None else upstream.reshape(ctx.shape), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent.reshape(ctx.new_shape)
