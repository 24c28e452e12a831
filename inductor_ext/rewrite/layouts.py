"""Between a site's own dimensions and strides and those of the fused op."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node

from inductor_ext.match import axes
from inductor_ext.match.axes import Dim, Layout
from inductor_ext.match.reader import Reader
from inductor_ext.match.site import Site
from inductor_ext.match.state import example
from torch_tiles.sizes import hint


def rearrange(x: Tensor, layout: Layout, wanted: list[Dim]) -> Tensor:
    """View `x` with other dimensions, expanded along the axes that it lacks."""
    have, order = axes.leaves(*layout), axes.leaves(*wanted)
    if [axes.leaves(dim) for dim in layout] == [axes.leaves(dim) for dim in wanted]:
        return x
    if have != order:
        x = x.reshape([axis.size for axis in have]).permute(
            [have.index(axis) for axis in order if axis in have]
        )
    if len(have) < len(order):
        x = x[tuple(slice(None) if axis in have else None for axis in order)].expand(
            [axis.size for axis in order]
        )
    return x.reshape([axes.size_of(dim) for dim in wanted])


def stored_like(x: Tensor, eager: Tensor) -> Tensor:
    """With eager's dtype and strides."""
    x, order = x.to(eager.dtype), _order_in_memory(eager)
    pairs = zip(x.shape, x.stride(), eager.stride())
    if all(axes.equal(n, 1) or axes.equal(ours, theirs) for n, ours, theirs in pairs):
        return x
    return x.permute(order).contiguous().permute([order.index(d) for d in range(x.dim())])


def wanted_layout(reader: Reader, site: Site) -> tuple[Layout, Node | None]:
    """The order in memory that the result is wanted in, and any call that copies it into that
    order at once, so that no one can see the strides in between."""
    layout, value = site.result_layout, reader.value(site.result)
    for step in reader.sole_path(value):
        if step.name == "clone" and step.output.fake.is_contiguous():
            return layout, step.node if step.args[
                "memory_format"
            ] == torch.contiguous_format else None
        if (order := axes.permutation(step)) is not None:
            layout = [layout[d] for d in order]
        elif step.name != "alias":
            break
    return [site.result_layout[d] for d in _order_in_memory(example(site.result))], None


def _order_in_memory(x: Tensor) -> list[int]:
    return sorted(range(x.dim()), key=lambda d: -hint(x.stride()[d]))
