"""Which steps run on packed rows: each product that needs only some, and what follows from it."""

from __future__ import annotations

from inductor_ext.match.reader import Step, Value
from inductor_ext.padding import attention, rowwise
from inductor_ext.padding.liveness import Everything, Liveness
from inductor_ext.padding.reasons import Reasons
from torch_tiles.sizes import hint


class PackingPlan:
    def __init__(self, liveness: Liveness) -> None:
        self.liveness, self.flow, self.places = liveness, liveness.flow, liveness.places
        self.packed: dict[Step, Reasons] = {}
        self.packed_keys: dict[Step, Reasons] = {}  # of each packed attention
        # Their other rows hold zeros or nonsense, from which a step could make a NaN gradient.
        self._partial: set[Value] = set()
        for step in self.flow.all_steps():
            need = liveness.of_step(step)
            if need is None or isinstance(need, Everything) or rowwise.reads_only_shape(step):
                continue
            follows, is_rowwise = (
                not self._partial.isdisjoint(step.inputs),
                self.places.is_rowwise(step),
            )
            if follows or (is_rowwise and step.name in rowwise.PRODUCTS):
                self._partial.update(step.outputs)
                if step.name == rowwise.ATTENTION:
                    self._pack_attention(step, need)
                elif is_rowwise and not rowwise.is_view(step):
                    self.packed[step] = need
        self.rewritten = {step.node for step in self.packed}
        self.needed_whole = self._needed_whole()

    def _pack_attention(self, step: Step, need: Reasons) -> None:
        keys = self.liveness.keys_read(step, need)
        sides = [self.places.of_heads(step.args[name]) for name in ("query", "key", "value")]
        if keys and all(sides) and self.places.is_rowwise(step) and attention.can_pack(step):
            self.packed[step], self.packed_keys[step] = need, keys

    def is_lazy(self, value: Value) -> bool:
        """Whether it is a view that is taken anew of its base, in whichever form it is wanted."""
        step = self.flow.maker(value)
        if step is None or not rowwise.is_view(step) or not self.places.is_rowwise(step):
            return False
        return all(map(self._is_at_hand, step.inputs))

    def _is_at_hand(self, value: Value) -> bool:
        if value.is_result or value.node in self.rewritten:
            return True
        step = self.flow.maker(value)
        return bool(step and rowwise.is_view(step) and all(map(self._is_at_hand, step.inputs)))

    def _needed_whole(self) -> set[Value]:
        """What a step or node that is not packed reads. A value that is missing here is garbage."""
        found = {
            x
            for n in self.flow.nodes
            if n not in self.flow.steps
            for x in self.flow.tensor_inputs(n)
        }
        for step in reversed(self.flow.all_steps()):
            if not self.liveness.of_step(step) or rowwise.reads_only_shape(step):
                continue
            if step in self.packed or self.is_lazy(step.output):
                found.update(
                    x for name, x in rowwise.operands(step) if not self.passes(step, name, x)
                )
                if step in self.packed or found.isdisjoint(step.outputs):
                    continue
            found.update(step.inputs)
        return found

    def passes(self, step: Step, name: str, x: Value) -> bool:
        """Whether a row-wise step can take this operand packed as it is."""
        if step.name == rowwise.ATTENTION and name in ("key", "value"):
            return self.places.of(x) == self.places.of(step.args["key"])
        place = self.places.of(x)
        return place is not None and place == self.places.of_operand(step, name, x)

    def operations(self, packed_only: bool = True) -> int:
        """The floating-point operations of the products, on the whole batch as it was traced."""
        steps = self.packed if packed_only else filter(self.liveness.of_step, self.flow.all_steps())
        products = [step for step in steps if step.name in rowwise.PRODUCTS]
        depths = (step.args[rowwise.PRODUCTS[step.name][0]].shape[-1] for step in products)
        return sum(2 * hint(s.output.fake.numel()) * hint(n) for s, n in zip(products, depths))
