"""Argument checks and conversions that the public functions share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiles.score.expr import MAX_INDEX

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def tensors(least_rank: int, **named: Any) -> None:
    """Floating-point tensors of at least this rank, on one device."""
    for name, t in named.items():
        tensor(name, t, FLOATS, next(iter(named.values())))
        if t.dim() < least_rank:
            raise ValueError(
                f"{name} needs at least {least_rank} dimensions, got shape {list(t.shape)}"
            )


def tensor(name: str, t: Any, dtypes: Sequence[torch.dtype], beside: Tensor) -> None:
    if not isinstance(t, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(t).__name__}")
    if t.layout != torch.strided or t.is_nested:
        raise TypeError(
            f"{name} must be a dense tensor, got a {'nested' if t.is_nested else t.layout} one"
        )
    if t.dtype not in dtypes:
        raise TypeError(f"{name} must have one of the dtypes {list(dtypes)}, got {t.dtype}")
    if t.device != beside.device:
        raise ValueError(f"{name} is on {t.device}, but the other inputs are on {beside.device}")


def same_dtype(**named: Tensor) -> None:
    dtypes = [autocast_dtype(t) for t in named.values()]
    if any(dtype != dtypes[0] for dtype in dtypes):
        found = ", ".join(f"{name} {t.dtype}" for name, t in named.items())
        raise TypeError(f"{', '.join(named)} must have one dtype, got {found}")


def out_dtype(dtype: Any) -> None:
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"out_dtype must be one of {list(FLOATS)}, got {dtype}")


def number(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(
        value, int | float | torch.SymInt | torch.SymFloat
    ):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not torch.compiler.is_compiling() and not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")


def position(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not -MAX_INDEX < value < MAX_INDEX:
        raise ValueError(f"{name} is limited to 2^28 in size, got {value}")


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
    if not torch._C._is_any_autocast_enabled() or t.dtype not in FLOATS[:3] or t.is_meta:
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
    return t if len(lead) == 2 else t.view(*lead, *t.shape[2:])
