"""A copy that is really made. It is an op, since Inductor would drop a `clone`."""

from __future__ import annotations

import torch
from torch import Tensor

from inductor_ext.match import axes
from torch_tiles.sizes import hint


def _extent(x: Tensor) -> int:
    """The elements of storage that a tensor spans."""
    return 1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.stride()))


@torch.library.custom_op("tiles::snapshot", mutates_args=())
def _snapshot(x: Tensor, overlaps: bool) -> Tensor:
    if overlaps:
        return x.as_strided((_extent(x),), (1,)).clone().as_strided(x.shape, x.stride())
    return x.clone()


@_snapshot.register_fake
def _(x: Tensor, overlaps: bool) -> Tensor:
    return x.new_empty_strided(x.shape, x.stride()) if overlaps else torch.empty_like(x)


_snapshot.register_autograd(lambda _, gradient: (gradient, None))
SNAPSHOT = torch.ops.tiles.snapshot.default


def snapshot(x: Tensor) -> Tensor:
    """No larger than the tensor's storage, even if it is expanded or unfolded."""
    # The gradient of an expanded input has a value for each of its elements.
    repeats = [axes.equal(stride, 0) and not x.requires_grad for stride in x.stride()]
    part = x[tuple(slice(1 if r else None) for r in repeats)] if any(repeats) else x
    copy = SNAPSHOT(part, hint(_extent(part)) < hint(part.numel()))
    return copy.expand(x.shape) if any(repeats) else copy
