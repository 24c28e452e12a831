"""Carry out a plan: list the live rows once, and run the packed steps on them."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from inductor_ext.compat.dispatch import tree_map_only
from inductor_ext.match import modes
from inductor_ext.match.reader import Declined, Step, Value
from inductor_ext.match.state import example, tensors_in
from inductor_ext.padding import packing, rowwise
from inductor_ext.padding.attention import PackedProgram
from inductor_ext.padding.dataflow import is_in_place
from inductor_ext.padding.packing import Packing
from inductor_ext.padding.plan import PackingPlan
from inductor_ext.padding.reasons import Reason, Reasons
from inductor_ext.rewrite.emitter import Emitter
from inductor_ext.rewrite.layouts import stored_like
from torch_tiles.compat import schema_of
from torch_tiles.ops.scored_attention import attend
from torch_tiles.score import expr as E
from torch_tiles.score.masking import masking_of
from torch_tiles.score.program import Program, parse


def call(step: Step, args: dict[str, Any], shape: list[int] | None = None) -> list[Tensor]:
    """The step on other tensors, which it leaves unchanged. `shape` is then its output's."""
    first = next(iter(args.values()))
    if step.op is None:
        return [first]
    if rowwise.is_reshape(step):  # the strides may not allow a view any more
        return [first.reshape(shape or step.output.shape)]
    if shape and step.name == "expand":
        return [first.expand(shape)]
    if shape and step.name == "slice" and rowwise.is_pointwise(step):  # of all the rows
        return [first]
    schema = schema_of(step.op).arguments
    positional = [args[a.name] for a in schema if not a.kwarg_only]
    if is_in_place(step):
        positional[0] = first.clone()
    return tensors_in(
        step.op(*positional, **{a.name: args[a.name] for a in schema if a.kwarg_only})
    )


class _LiveRows:
    """Computes reasons ahead of the first packed step, and again whatever they read after it."""

    call = staticmethod(call)

    def __init__(self, emitter: Emitter, start: Node) -> None:
        self._emitter, self._start = emitter, start
        self._outputs = functools.cache(self._replay)
        self._reason = functools.cache(self._compute)
        self.live = functools.cache(self._union)

    def fetch(self, value: Value) -> Tensor:
        if value.is_result and value.node < self._start:
            return self._emitter.tensor(value.node).detach()
        assert value.made_by is not None
        return self._outputs(value.made_by)[value.made_by.outputs.index(value)]

    def _replay(self, step: Step) -> list[Tensor]:
        return _checked(step, call(step, tree_map_only(Value, self.fetch, step.args)))

    def _compute(self, reason: Reason) -> Tensor:
        return reason.compute(self)

    def _union(self, reasons: Reasons) -> Tensor:
        ordered = sorted(reasons, key=lambda reason: reason.order)  # the same graph each time
        return functools.reduce(operator.or_, map(self._reason, ordered))


def _checked(step: Step, outputs: list[Tensor]) -> list[Tensor]:
    if [x.dtype for x in outputs] != [x.dtype for x in step.outputs]:
        raise Declined(f"autocast would change the dtype of `{step.name}` if it were moved")
    return outputs


class Rewriter:
    def __init__(self, plan: PackingPlan) -> None:
        self.plan, self.flow, self.places = plan, plan.flow, plan.places
        self.emitter = Emitter(self.flow.graph)
        self._packings: dict[Reasons, Packing] = {}
        self._made: dict[Value, Tensor] = {}  # by rewritten nodes, packed as their steps are
        self._cache: dict[Any, Any] = {}

    def run(self, packs: bool) -> None:
        """Unless it `packs`, only the returned padding is zeroed."""
        liveness, output = self.plan.liveness, self.flow.graph.output_node()
        wanted = [*self.plan.packed.values(), *self.plan.packed_keys.values()] if packs else []
        with self._before(liveness.start, training=False):
            rows = _LiveRows(self.emitter, liveness.start)
            real = {x: rows.live(reasons) for x, reasons in liveness.zeroed.items()}
            self._list_rows({reasons: rows.live(reasons) for reasons in wanted})
        rewritten = self.plan.rewritten if packs else set()
        for node in self.flow.nodes:
            if node in rewritten or self._picks_from(node) in rewritten:
                self._rewrite(node)
        for x, is_real in real.items():
            node = self.emitter.replaced.get(x.node, x.node)
            with self._before(x.node, x.fake.requires_grad), self.emitter.earlier(output):
                kept = packing.broadcastable(is_real, self.places.of(x), x.shape)  # type: ignore[arg-type]
                zeroed = stored_like(self.emitter.tensor(node).masked_fill(~kept, 0), x.fake)
            output.replace_input_with(node, self.emitter.node(zeroed))
        self._remove_unused()

    @staticmethod
    def _picks_from(node: Node) -> Any:
        is_pick = node.target is operator.getitem and isinstance(
            example(node.args[0]), tuple | list
        )
        return node.args[0] if is_pick else None

    @contextlib.contextmanager
    def _before(self, node: Node, training: bool) -> Iterator[None]:
        with (
            modes.autocasting(self.flow.reader.autocasts[node]),
            self.emitter.before(node, training),
        ):
            yield

    def _list_rows(self, live: dict[Reasons, Tensor]) -> None:
        if not live:
            return
        # No tensor may be empty. Keeping all rows in all packings is always right.
        all_have_rows = functools.reduce(operator.and_, (x.any() for x in live.values()))
        for reasons, x in live.items():
            with x.fake_mode.shape_env.ignore_fresh_unbacked_symbols():  # type: ignore[attr-defined]
                found = Packing(*torch.ops.tiles.list_rows.default(x | ~all_have_rows))
            self.emitter.take_sizes_from(self.emitter.node(found.indices))
            self._packings[reasons] = found

    def _rewrite(self, node: Node) -> None:
        results = tensors_in(example(node))
        training = node not in self.flow.reader.untracked and any(x.requires_grad for x in results)
        with self._before(node, training):
            for step in self.flow.steps[node]:
                if self.plan.liveness.of_step(step) and not rowwise.is_view(step):
                    self._made.update(
                        zip(step.outputs, self._run(step, self.plan.packed.get(step)))
                    )
            if not isinstance(eager := example(node), Tensor):
                return
            if (value := self.flow.value(node)) in self.plan.needed_whole:
                new = stored_like(self._assemble(value, None), eager)
            else:  # only its shape is still read
                new = torch.empty_strided(
                    eager.shape, eager.stride(), dtype=eager.dtype, device=eager.device
                )
        self.emitter.replace(node, new)

    def _shared(self, key: Any, make: Callable[[], Any]) -> Any:
        if (key := (key, torch.is_grad_enabled())) not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    def _get(self, value: Value, rows: Reasons | None) -> Tensor:
        """Packed to these rows, or whole."""
        if rows is None and value.is_result:
            return self.emitter.tensor(self.emitter.replaced.get(value.node, value.node))
        return self._assemble(value, rows)

    def _assemble(self, value: Value, rows: Reasons | None) -> Tensor:
        step, place = value.made_by, self.places.of(value)
        has = self.plan.packed.get(step)  # type: ignore[arg-type]
        if value in self._made and has == rows:
            return self._made[value]
        if value not in self._made and (rows is None or self.plan.is_lazy(value)):
            assert step is not None
            x = self._shared((step, rows), lambda: self._run(step, rows))[step.outputs.index(value)]
            return x.detach() if value.cuts_gradient else x
        assert place is not None

        def convert() -> Tensor:
            if has:
                whole = self._packings[has].unpack(self._made[value], place, value.shape)
            else:
                whole = self._get(value, None)
            return (
                self._packings[rows].pack(whole, place) if rows else stored_like(whole, value.fake)
            )

        return self._shared((value, rows), convert)

    def _run(self, step: Step, rows: Reasons | None) -> list[Tensor]:
        if step.name == rowwise.ATTENTION:
            return self._attend(step, rows)
        if rowwise.reads_only_shape(step):
            args = tree_map_only(Value, _uninitialised, step.args)
            return _checked(step, call(step, args))
        args = {
            name: tree_map_only(Value, functools.partial(self._operand, step, rows, name), arg)
            for name, arg in step.args.items()
        }
        place = self.places.of(step.output)
        shape = rows and place.packed_shape(step.output.shape, self._packings[rows].count)  # type: ignore[union-attr]
        return _checked(step, call(step, args, shape or None))

    def _operand(self, step: Step, rows: Reasons | None, name: str, x: Value) -> Tensor:
        if rows and self.plan.passes(step, name, x):
            return self._get(x, rows)
        whole = self._get(x, None)
        if rows is None:
            return whole
        place = self.places.of_operand(step, name, x)
        if place is None and not self.places.varies_by_row(step, name, x):
            return whole

        def pack() -> Tensor:
            own: Any = place or self.places.of(step.output)
            full = whole if place else packing.along_all_rows(whole, own, step.output.shape)
            return self._packings[rows].pack(full, own)

        return self._shared(
            (x, rows, place, self.places.of(step.output), len(step.output.shape)), pack
        )

    def _attend(self, step: Step, rows: Reasons | None) -> list[Tensor]:
        args, keys = step.args, self.plan.packed_keys.get(step)
        whole = functools.partial(self._get, rows=None)
        query, sinks = (
            args[k] and self._operand(step, rows, k, args[k]) for k in ("query", "sinks")
        )
        key, value = (self._get(args[name], keys) for name in ("key", "value"))
        if rows and keys:
            places: Any = self.places.of(step.output), self.places.of(args["key"])
            query_side, key_side = zip((self._packings[rows], self._packings[keys]), places)
            packed = PackedProgram(
                step, query_side, key_side, whole, self.flow.canonical, self._shared
            )
            program, captures = packed.program, packed.captures
        else:
            program, captures = parse(args["program"]), [*map(whole, args["captures"])]
        mask = _mask_key(program, captures), repr((args["sizes"], query.shape, key.shape))
        return list(attend(
            query, key, value, program, captures, args["sizes"], sinks, args["token_major"],
            functools.partial(self._shared, mask),
        ))  # fmt: skip

    def _remove_unused(self) -> None:
        reader, original = self.flow.reader, self.flow.reader.autocasts
        for node in reversed(self.flow.graph.nodes):
            is_ours = node not in original and bool(tensors_in(example(node)))
            is_dead = node in original and node not in reader.live and node.op.startswith("call")
            if not node.users and (is_ours or is_dead or self._is_spent(node)):
                self.flow.graph.erase_node(node)

    def _is_spent(self, node: Node) -> bool:
        return node in self.flow.steps


def _uninitialised(value: Value) -> Tensor:
    x = value.fake
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


def _mask_key(program: Program, captures: list[Tensor]) -> Any:
    visible, unmasked, *_ = masking_of(program.score)
    slots = sorted(E.slots_of(visible) | E.slots_of(unmasked))
    return visible, unmasked, *(id(captures[slot]) for slot in slots)
