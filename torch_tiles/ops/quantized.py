"""The matmul that dequantises its weights as it reads them."""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tiles.ops import checks
from torch_tiles.ops.library import Gradient, Implementation, define
from torch_tiles.ops.quantized_cache import is_readable
from torch_tiles.ops.relayed_matmul import product
from torch_tiles.portable import quantized as portable
from torch_tiles.routes import Work
from torch_tiles.score import dequantization
from torch_tiles.score import expr as E
from torch_tiles.score.dequantization import BYTES, STORED, STORED_DTYPES, Nibbles
from torch_tiles.score.program import Program
from torch_tiles.sizes import is_empty

_TABLE_DTYPES = (*checks.FLOATS, *BYTES, torch.int16, torch.int32, torch.int64)


class Format(NamedTuple):
    """What a caller says about its weights."""

    scales: Tensor | None
    zero_points: Tensor | None
    group_size: int | None
    bits: int | None


def check_format(name: str, w: Tensor, lead: list[int], length: int, given: Format) -> None:
    """`length` is K, and `lead` the leading axes of the result."""
    scales, zero_points, group_size, bits = given
    if bits not in (None, 8 * w.dtype.itemsize) and (bits != 4 or w.dtype not in BYTES):
        raise ValueError(f"bits is {bits!r}, but {name} is {w.dtype}; 4 needs int8 or uint8")
    if scales is None and (zero_points is not None or group_size is not None):
        raise ValueError("zero_points and group_size need scales")
    if group_size is not None and (
        checks.position("group_size", group_size) < 1 or length % group_size
    ):
        raise ValueError(f"group_size {group_size} must divide K = {length}")
    for label, table in (("scales", scales), ("zero_points", zero_points)):
        if table is None:
            continue
        checks.tensor(label, table, checks.FLOATS if table is scales else _TABLE_DTYPES, w)
        groups = table.shape[-2] if table.dim() > 1 else 1
        wanted = length // group_size if group_size and table is scales else groups
        if groups != wanted or groups == 0 or length % groups:
            rule = f"be K / group_size = {wanted}" if groups != wanted else f"divide K = {length}"
            raise ValueError(f"{label} {list(table.shape)} has {groups} groups, which must {rule}")
        checks.broadcasts_to(label, table, [*lead, groups, w.shape[-1] if w.dim() > 1 else 1])


def scaling(tables: list[Tensor], length: int) -> str:
    """The program `(stored - zero_points) * scales`, for 4-d tables in the reverse order."""
    layouts = [
        (t.dtype, tuple(int(n) for n in t.shape[2:3]), tuple(bool(n != 1) for n in t.shape))
        for t in tables
    ]
    return _scaling(tuple(layouts), int(length) if any(varies[2] for *_, varies in layouts) else 0)


@functools.lru_cache(1024)
def _scaling(layouts: tuple[Any, ...], length: int) -> str:
    slots, values = itertools.count(), []
    for dtype, (groups,), varies in layouts:
        index = (E.B, E.H, E.K // max(length // groups, 1), E.Q)
        load = E.load(next(slots), (i if v else E.ZERO for i, v in zip(index, varies)), dtype)
        values.append(E.cast(load, torch.float32))
    centred = STORED - values[1] if values[1:] else STORED
    return Program(centred * values[0] if values else STORED).text


def _allocate(
    x: Tensor,
    w: Tensor,
    bias: Any,
    splits: Any,
    interleaved: bool,
    out_dtype: torch.dtype,
    nibbles: int,
    program: str,
    captures: Any,
) -> Tensor:
    if x.dtype not in checks.FLOATS[:3] or w.dtype not in (
        BYTES if Nibbles(nibbles) else STORED_DTYPES
    ):
        raise TypeError(f"quantized_matmul does not take {x.dtype} inputs with {w.dtype} weights")
    dequantization.check_captures(program, captures, [*w.shape[:2], w.shape[3], x.shape[3]])
    return x.new_empty(*x.shape[:3], w.shape[3], dtype=out_dtype)


def work_of(x: Tensor, w: Tensor, *_: Any) -> Work:
    unreadable = not is_readable(w.dtype, x.device)
    # No GPU kernel takes float64 either.
    return Work(torch.float64 if unreadable else x.dtype, is_empty(*x.shape, *w.shape))


def _save(ctx: Any, args: Any, _: Tensor) -> list[Tensor]:
    x, w, bias, *_, ctx.nibbles, ctx.program, captures = args
    ctx.dtype, ctx.bias_dtype = x.dtype, None if bias is None else bias.dtype
    return [w, *captures]


def _backward(ctx: Any, upstream: Tensor) -> list[Any]:
    w, *captures = ctx.saved_tensors
    needs_x, needs_w, needs_bias, *_, needs_captures = ctx.needs
    if needs_w or any(needs_captures):
        raise NotImplementedError("quantized_matmul gives no gradient to its weights or scales")
    d_x = None
    if needs_x:
        weights = portable.dequantized(w, ctx.nibbles, ctx.program, captures).to(ctx.dtype)
        d_x = product(upstream.to(ctx.dtype), weights.mT)
    d_bias = upstream.to(ctx.bias_dtype) if needs_bias else None
    return [d_x, None, d_bias, *[None] * 5, [None] * len(captures)]


def _vmap(op: Any, size: int, dims: Any, x: Tensor, w: Tensor, bias: Any, *rest: Any) -> Any:
    """Over `x` alone, its entries are more rows for one pass over the weights."""
    if bias is not None or dims[1] is not None or any(d is not None for d in dims[-1]):
        return None
    rows = x.movedim(dims[0], 2)
    return op(rows.flatten(2, 3), w, None, *rest).unflatten(2, rows.shape[2:4]).movedim(2, 0)


# `relayed_matmul`, with weights that `program` makes of the values in `w` and of `captures`.
quantized_matmul = define(
    "quantized_matmul(Tensor x, Tensor w, Tensor? bias, int? splits, bool interleaved,"
    " ScalarType out_dtype, int nibbles, str program, Tensor[] captures) -> Tensor",
    Implementation(
        _allocate, work_of, portable.matmul, "matmul:plan_matmul", "matmul:quantized_matmul"
    ),
    Gradient(_save, _backward),
    _vmap,
)
