"""Move a tensor's live rows together, and back. Both ways are gathers, and so are both gradients:
Inductor fuses those into their neighbours, and they need no atomics."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from inductor_ext.compat.graphs import data_dependent_size
from inductor_ext.match import axes
from inductor_ext.match.axes import Axis
from inductor_ext.padding.places import Place
from torch_tiles.ops.library import define_composite

_library = torch.library.Library("tiles", "FRAGMENT")
_library.define(
    "list_rows(Tensor live) -> (Tensor, Tensor)",
    tags=(torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe),
)


@torch.library.impl("tiles::list_rows", "CompositeExplicitAutograd", lib=_library)
def _list_rows(live: Tensor) -> tuple[Tensor, Tensor]:
    """At least one must be live. While the user captures a CUDA graph, all count as live."""
    if live.is_cuda and torch.cuda.is_current_stream_capturing():
        return tuple(torch.arange(len(live) + i, device=live.device) for i in range(2))  # type: ignore[return-value]
    return live.nonzero().view(-1), F.pad(live.cumsum(0), (1, 0))


@torch.library.register_fake("tiles::list_rows", lib=_library)
def _(live: Tensor) -> tuple[Tensor, Tensor]:
    count = data_dependent_size(live, at_least=1)
    return tuple(live.new_empty(n, dtype=torch.int64) for n in (count, live.shape[0] + 1))  # type: ignore[return-value]


class _MoveRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, indices: Tensor, before: Tensor, packs: bool) -> Tensor:
        ctx.save_for_backward(indices, before)
        ctx.packs = packs
        if packs:
            return torch.ops.aten._unsafe_index(x, [indices])
        is_live = (before[1:] > before[:-1]).view(-1, *[1] * (x.dim() - 1))
        latest = (before[1:] - 1).clamp(min=0)
        return torch.ops.aten._unsafe_index(x, [latest]).masked_fill(~is_live, 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _MoveRows.apply(gradient, *ctx.saved_tensors, not ctx.packs), None, None, None


define_composite(
    "move_rows(Tensor x, Tensor indices, Tensor before, bool packs) -> Tensor", _MoveRows.apply
)


class Packing(NamedTuple):
    """Rows are numbered through the whole batch."""

    indices: Tensor  # of the live rows
    before: Tensor  # how many live rows come before each row, and last their number

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.indices.shape[0]

    def pack(self, x: Tensor, place: Place) -> Tensor:
        packed = torch.ops.tiles.move_rows.default(by_row(x, place), *self, True)
        return _laid_out(packed, place, x.shape, (1, self.count))

    def unpack(self, x: Tensor, place: Place, shape: Sequence[int]) -> Tensor:
        """With zeros for the other rows."""
        listed = _listed(x, place, shape, (1, self.count))
        spread = torch.ops.tiles.move_rows.default(listed, *self, False)
        return _laid_out(spread, place, shape, place.rows.shape)


def _arrangement(
    place: Place, shape: Sequence[int], row_shape: Sequence[int]
) -> tuple[list[int], list[int], list[int]]:
    """The sizes of its factors, the order that puts the rows' axes first, and the features."""
    factors, own = place.factors(shape), (place.rows.batch, place.rows.position)
    sizes = [row_shape[own.index(x)] if isinstance(x, Axis) else x for x in factors]
    first = [i for axis in own for i, x in enumerate(factors) if x is axis]
    features = [i for i in range(len(factors)) if i not in first]
    return sizes, first + features, [sizes[i] for i in features]


def _listed(x: Tensor, place: Place, shape: Sequence[int], row_shape: Sequence[int]) -> Tensor:
    sizes, order, features = _arrangement(place, shape, row_shape)
    if order != sorted(order):
        x = x.reshape(sizes).permute(order)
    return x.reshape(math.prod(row_shape), *features)


def _laid_out(x: Tensor, place: Place, shape: Sequence[int], row_shape: Sequence[int]) -> Tensor:
    sizes, order, _ = _arrangement(place, shape, row_shape)
    if order != sorted(order):
        x = x.reshape([sizes[i] for i in order]).permute([order.index(i) for i in sorted(order)])
    is_packed = row_shape is not place.rows.shape
    return x.reshape(place.packed_shape(shape, row_shape[1]) if is_packed else shape)


def by_row(x: Tensor, place: Place) -> Tensor:
    """As [rows, *features]."""
    return _listed(x, place, x.shape, place.rows.shape)


def least_shape(place: Place, shape: Sequence[int]) -> list[int]:
    """With size 1 in the dimensions that hold no rows."""
    return [n if d in place.dims else 1 for d, n in enumerate(shape)]


def broadcastable(values: Tensor, place: Place, shape: Sequence[int]) -> Tensor:
    """One value for each row, laid out to broadcast to a tensor of this shape."""
    shape = least_shape(place, shape)
    features = _arrangement(place, shape, place.rows.shape)[2]
    listed = values.view(-1, *[1] * len(features)).expand(-1, *features)
    return _laid_out(listed, place, shape, place.rows.shape)


def along_all_rows(x: Tensor, place: Place, shape: Sequence[int]) -> Tensor:
    """Broadcast `x` along the dimensions that hold rows in a tensor of this shape."""
    own = [1] * (len(shape) - x.dim()) + list(x.shape)
    wanted = [shape[d] if d in place.dims else n for d, n in enumerate(own)]
    return x if len(own) == x.dim() and all(map(axes.equal, own, wanted)) else x.expand(wanted)
