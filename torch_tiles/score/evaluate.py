"""Evaluate expressions with PyTorch ops, over a box of (batch, head, query, key)."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr
from torch_tiles.score.operations import OPERATIONS
from torch_tiles.score.tile_states import TILE


class Box(NamedTuple):
    """Where to evaluate, and with what."""

    slices: tuple[slice, ...]  # along b, h, q, k
    captures: Sequence[Tensor]
    sizes: Sequence[int]
    device: torch.device

    @staticmethod
    def whole(
        shape: Sequence[int], captures: Sequence[Tensor], sizes: Sequence[int], device: torch.device
    ) -> Box:
        return Box(tuple(slice(0, n) for n in shape), captures, sizes, device)

    def along(self, axis: int, part: slice) -> Box:
        return Box((*self.slices[:axis], part, *self.slices[axis + 1 :]), *self[1:])

    def positions(self, axis: int) -> Tensor:
        part = self.slices[axis]
        steps = torch.arange(part.start, part.stop, dtype=torch.int32, device=self.device)
        return steps.view([part.stop - part.start if i == axis else 1 for i in range(4)])


def evaluate(root: Expr, box: Box, **leaves: Tensor) -> Tensor:
    """A 4-d tensor that broadcasts to the box."""
    values: dict[Expr, Tensor] = {}
    for e in _steps(root):
        values[e] = result = leaves[e.op] if e.op in leaves else _compute(e, values, box)
    return result if result.dim() == 4 else result.view(1, 1, 1, 1)


@functools.lru_cache(1024)
def _steps(root: Expr) -> list[Expr]:
    """In order, without the indices of loads that slicing serves."""
    order = E.walk(E.without_narrow(root))
    needed = {order[-1]}
    for e in reversed(order):
        if e in needed and not _is_window(e):
            needed.update(e.args)
    return [e for e in order if e in needed]


def _compute(e: Expr, values: dict[Expr, Tensor], box: Box) -> Tensor:
    if e.op in E.LOADS and _is_window(e):
        return _window(e, box)
    args = [values[arg] for arg in e.args]
    if e.op in ("const", "size"):
        number = e.value if e.is_const else box.sizes[e.value]
        return torch.full((), number, dtype=e.held_as, device=box.device)
    if e in E.AXES:
        return box.positions(E.AXES.index(e))
    if e.op == "lag":
        return box.positions(3) - box.positions(2) + args[0]
    if e.op in E.LOADS:
        return _gather(e, [arg.view(arg.shape or [1] * 4) for arg in args], box)
    if e.op == "cast":
        return args[0].to(e.held_as)
    if e.op in E.OVER_TILE:
        axes = [axis for axis in (2, 3) if E.AXES[axis].op in e.args[0].reads]
        return _over_tiles(args[0], axes, torch.amin if e.op == "tile_min" else torch.amax)
    if e.args[-1].dtype == torch.int64:
        held = torch.int64 if any(x.held_as == torch.int64 for x in (e, *e.args)) else torch.int32
        args = [arg if arg.dtype in (torch.bool, held) else arg.to(held) for arg in args]
    return OPERATIONS[e.op].torch(*args)


def _gather(load: Expr, index: list[Tensor], box: Box) -> Tensor:
    """Under dynamic shapes, plain positions are checked ahead by `narrow`, and not one by one.

    Inductor 2.11 miscompiles that check where a mask also compares the position.
    """
    capture = box.captures[load.value]
    if all(isinstance(n, int) for n in capture.shape):
        return capture[tuple(index)]
    for dim, i in enumerate(load.args):
        if i in E.AXES:
            capture = capture.narrow(dim, 0, box.slices[E.AXES.index(i)].stop)
        else:
            index[dim] = torch.arange(capture.shape[dim], device=box.device)[index[dim]]
    return torch.ops.aten._unsafe_index(capture, index)


@functools.lru_cache(4096)
def _is_window(e: Expr) -> bool:
    """Whether this is a load that slicing can serve, which is far faster than indexing."""
    if e.op not in E.LOADS:
        return False
    moving = [i for i in e.args if not i.is_const]
    axes = [axis for i in moving for axis in i.reads - {"size"}]
    plain = all(i in E.AXES or (_is_fixed_lag(i) and i is e.args[-1]) for i in moving)
    return plain and len(axes) == len(set(axes))


def _is_fixed_lag(e: Expr) -> bool:
    """An offset that is a size may be symbolic, and a window over it would fix the length."""
    return e.op == "lag" and e.args[0].is_const


def lag_window(e: Expr, box: Box) -> slice:
    """The part of a table over relative positions that the box reads."""
    rows, keys = box.slices[2:]
    offset = e.args[0]
    base = offset.value if offset.is_const else int(evaluate(offset, box))
    return slice(keys.start - (rows.stop - 1) + base, keys.stop - rows.start + base)


def _window(e: Expr, box: Box) -> Tensor:
    index: list[Any] = []
    axes: list[int] = []
    for i in e.args:
        if i.op == "lag":
            index.append(lag_window(i, box))
            axes += [2, 3]
        else:
            axes += [] if i.is_const else [E.AXES.index(i)]
            index.append(i.value if i.is_const else box.slices[axes[-1]])
    part = box.captures[e.value][tuple(index)]
    if e.args and e.args[-1].op == "lag":
        part = part.unfold(-1, box.slices[3].stop - box.slices[3].start, 1)
        # `flip` would store the result by columns, which is slow to add.
        part = part.index_select(-2, torch.arange(part.shape[-2] - 1, -1, -1, device=box.device))
    part = part.permute([axes.index(axis) for axis in sorted(axes)])
    return part[tuple(slice(None) if axis in axes else None for axis in range(4))]


def _over_tiles(x: Tensor, axes: list[int], reduce: Any) -> Tensor:
    dtype = x.dtype
    x = x.view(torch.uint8) if dtype == torch.bool else x  # bytes reduce in vectors
    for axis in axes:
        whole, ragged = x.split([x.shape[axis] // TILE * TILE, x.shape[axis] % TILE], axis)
        parts = [reduce(whole.unflatten(axis, (-1, TILE)), axis + 1)] if whole.numel() else []
        parts += [reduce(ragged, axis, keepdim=True)] if ragged.numel() else []
        x = torch.cat(parts, axis) if len(parts) > 1 else parts[0]
    return x.to(dtype)
