"""A site's queries, keys and values as the fused op takes them."""

from __future__ import annotations

import torch
from torch import Tensor

from inductor_ext.match import axes
from inductor_ext.match.axes import Dim, Layout
from inductor_ext.match.operands import AttentionOperand, Cut
from inductor_ext.match.site import Site
from inductor_ext.rewrite.layouts import rearrange
from inductor_ext.rewrite.tables import OpInputs


def operands_of(site: Site, inputs: OpInputs) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """And the page table, if there is one."""
    frame, pages = site.frame, site.pages

    def arranged(operand: AttentionOperand, *dims: Dim) -> Tensor:
        x, layout = inputs.fetch(operand.read, operand.dtype), operand.layout
        for cut in operand.cuts:
            x, layout = _taken(cut, x, layout)
        for axis in [axis for axis in axes.leaves(*layout) if axis in frame.pinned]:
            rest: list[Dim] = [(other,) for other in axes.leaves(*layout) if other is not axis]
            x, layout = rearrange(x, layout, [(axis,), *rest]).select(0, frame.pinned[axis]), rest
        return rearrange(x, layout, list(dims)).to(site.dtype_of(operand))

    rows, columns = frame.score_dims[:3], [frame.batch, frame.heads, frame.key]
    query = arranged(site.query, *rows, frame.key_features)
    if pages:
        for check in pages.checks:
            inputs.require(check, pages.shape)
        key = arranged(site.key, pages.of_keys, frame.heads, pages.within, frame.key_features)
        value = arranged(
            site.value, pages.of_values, frame.heads, pages.within, frame.value_features
        )
        return query, key, value, inputs.tabulate(pages.table, pages.shape)[:, 0, 0]
    key = arranged(site.key, *columns, frame.key_features)
    if site.addends:
        queries, keys = [query], [key]
        for addend in site.addends:
            more = arranged(addend.query, *rows, addend.features)
            queries.append(more if addend.factor == 1 else more * addend.factor)
            keys.append(arranged(addend.key, *columns, addend.features))
        query, key = torch.cat(queries, -1), torch.cat(keys, -1)
    if site.sums_rows:
        return query, key, key.new_ones([*key.shape[:3], 1]), None
    return query, key, arranged(site.value, *columns, frame.value_features), None


def _taken(cut: Cut, x: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
    rest: Layout = [(axis,) for axis in axes.leaves(*layout) if axis is not cut.whole]
    args = [0 if name == "dim" else arg for name, arg in cut.step.args.items()]
    parts = cut.step.op(rearrange(x, layout, [(cut.whole,), *rest]), *args[1:])
    x = parts if isinstance(parts, Tensor) else parts[cut.output]
    return x, [cut.part, *rest] if x.dim() > len(rest) else rest
