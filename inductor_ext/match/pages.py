"""Follow gathered keys and values back to the pages that they are gathered from."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math

from inductor_ext.match import axes, caches
from inductor_ext.match.axes import Axis, Dim, Layout
from inductor_ext.match.captures import Captures
from inductor_ext.match.indexing import GATHERS, Follower
from inductor_ext.match.operands import AttentionOperand, trace_operand
from inductor_ext.match.pointwise import Unsupported
from inductor_ext.match.reader import Declined, Reader, Step, Value
from inductor_ext.match.site import AttentionAxes, Pages, Site, assign_axes, with_frame
from inductor_ext.match.state import example
from torch_tiles.score import expr as E
from torch_tiles.score.expr import Expr
from torch_tiles.score.program import MAX_DEPTH
from torch_tiles.sizes import hint


class _TableFollower(Follower):
    """Goes on through index arithmetic, which may be spelled for keys and again for values."""

    def _check_cost(self, value: Value, layout: Layout, found: Expr) -> None:
        if found.depth > MAX_DEPTH // 2:
            raise Unsupported("cheaper to load than to compute")

    def _check_worth_dividing(self, step: Step) -> None:
        pass

    def gather_of(self, operand: AttentionOperand) -> tuple[Step, Layout]:
        """And its output's layout. The operand may be a part of that, if the cache holds more."""
        if operand.gather:
            return operand.gather
        value, by, layout = (
            self.reader.value(operand.read.node),
            operand.read.reader,
            operand.layout,
        )
        way = []  # laid out last, since that may split axes and add guards
        while (step := self.reader.source(value, by)) and step.name not in GATHERS:
            if not axes.is_view(step) and step.name not in axes.PARTS:
                break
            way.append((step, value))
            value, by = step.first, step.node
        values = [value, *(output for _, output in way)]
        is_cut = self.training and any(x.cuts_gradient for x in values)
        if not step or step.name not in GATHERS or is_cut:
            raise Unsupported("no gather")
        for view, output in way:
            layout = self._before_view(view, output, layout)
        return step, layout


def finish(reader: Reader, captures: Captures, site: Site) -> Site:
    """The site with its axes assigned. It reads pages in place if one table gathers both keys and
    values."""
    site = caches.fold_scales(reader, captures, site)
    if not site.addends and not site.sums_rows:
        with contextlib.suppress(Declined, Unsupported):  # then the gathered tensors serve
            site = _paged(reader, captures, site)
    return with_frame(site, captures)


def _paged(reader: Reader, captures: Captures, site: Site) -> Site:
    frame, training = site.frame, example(site.result).requires_grad
    features = frame.key_features + frame.value_features
    follower = _TableFollower(reader, captures, features, frame.key, training)
    sources = [_source_of(follower, x) for x in (site.key, site.value)]
    if any(example(x.read.node).dtype != site.dtype_of(x) for x in sources):
        raise Unsupported("pages that would all be converted")
    held = [axes.leaves(*x.layout) for x in sources]
    picked = axes.read_by(*(axis.position for each in held for axis in each if axis.position))
    keys, own = axes.leaves(frame.key), axes.leaves(frame.batch, frame.heads)
    if picked.isdisjoint(keys) or not picked.isdisjoint(axes.leaves(features)):
        raise Unsupported("a gather of something else than keys")
    in_page = [axis not in picked and all(axis in each for each in held) for axis in keys]
    split = max(i for i, inside in enumerate(in_page) if not inside) + 1
    free = tuple(axis for axis in own if axis not in picked)

    def stacks(heads: Dim) -> list[Dim]:
        """All other axes of each source number its pages."""
        rest = axes.leaves(heads, keys[split:], features)
        return [tuple(axis for axis in each if axis not in rest) for each in held]

    def is_view(heads: Dim) -> bool:
        dims = zip(sources, stacks(heads))
        return all(_merges(x, dim) for x, stack in dims for dim in (stack, heads, keys[split:]))

    heads = next(filter(is_view, (free[-1:], free, ())), free[-1:])
    copies = not is_view(heads) or any(_is_copied(reader, x, site) for x in sources)
    if copies and _numel(sources[0]) > _numel(site.key):
        raise Unsupported("pages that cost more to copy than to gather")

    frame = frame._replace(batch=tuple(axis for axis in own if axis not in heads), heads=heads)
    table_frame = AttentionAxes(frame.batch, (), (), (), keys[:split], (), (), frame.pinned)
    key_pages, value_pages = stacks(heads)
    table, *others = (
        assign_axes(_number(captures, stack), table_frame, captures) for stack in stacks(heads)
    )
    if others != [table] or not axes.equal(axes.size_of(key_pages), axes.size_of(value_pages)):
        raise Unsupported("two tables")
    checks = [assign_axes(check, table_frame, captures) for check in follower.checks]
    pages = Pages(table, table_frame.shape, checks, key_pages, value_pages, keys[split:])
    return dataclasses.replace(site, frame=frame, key=sources[0], value=sources[1], pages=pages)


def _source_of(follower: _TableFollower, operand: AttentionOperand) -> AttentionOperand:
    step, layout = follower.gather_of(operand)
    source = trace_operand(
        follower.reader, follower.captures, step.first, follower.before_gather(step, layout),
        step.node, False, follower.training,
    )  # fmt: skip
    if source.dtype != step.first.dtype:
        raise Unsupported("pages that are rounded before the gather")
    layout, window = list(source.layout), []
    for d, dim in enumerate(layout):
        if len(dim) == 1 and dim[0].position and (run := _as_run(dim[0].position)):
            start, layout[d] = run
            window.append((d, start, axes.size_of(layout[d])))
    held = axes.leaves(*layout)
    if len(set(held)) < len(held) or not example(source.read.node).numel():
        raise Unsupported("a diagonal")
    read = source.read._replace(window=tuple(window))
    return operand._replace(read=read, layout=layout, cuts=())  # the gather took those in


def _as_run(position: Expr) -> tuple[int, Dim] | None:
    """If it counts along some axes from a constant: that, and the axes."""
    if position.is_const:
        return position.value, ()
    if position.op == "add" and position.args[1].is_const and (run := _as_run(position.args[0])):
        return run[0] + position.args[1].value, run[1]
    return (0, position.value) if position.op == "axes" else None


def _number(captures: Captures, stack: Dim) -> Expr:
    number = E.ZERO
    for axis in stack:
        number = number * captures.number(axis.size) + (axis.position or axes.placeholder((axis,)))
    return number


def _merges(source: AttentionOperand, dim: Dim) -> bool:
    """Whether these axes can be viewed as one dimension."""
    strides: dict[Axis, int] = {}
    for own, stride in zip(map(axes.leaves, source.layout), example(source.read.node).stride()):
        strides |= {axis: stride * axes.size_of(own[i + 1 :]) for i, axis in enumerate(own)}
    return all(
        axes.equal(strides.get(outer, 0), strides.get(inner, 0) * inner.size)
        for outer, inner in itertools.pairwise(dim)
    )


def _is_copied(reader: Reader, source: AttentionOperand, site: Site) -> bool:
    """Because it may be written before the fused op, or its backward, reads it."""
    writes, (node, by, *_) = reader.writes, source.read
    exposed = writes.is_callers(example(node)) or writes.is_written_after(example(node), by)
    overwritten = writes.before(node, by) != writes.before(node, site.result)
    return overwritten or (exposed and example(site.result).requires_grad)


def _numel(operand: AttentionOperand) -> int:
    return math.prod(map(hint, example(operand.read.node).shape))
