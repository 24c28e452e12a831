"""The ways from softmaxes to the products that take their weights.

One softmax may reach several products, and one product may take a sum of several softmaxes. A sum
along the keys counts as a product too, with values that are all one.
"""

from __future__ import annotations

import collections
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from inductor_ext.match import axes, pointwise
from inductor_ext.match.indexing import TRIANGLES
from inductor_ext.match.reader import Declined, Reader, Step, Value, describe_use
from inductor_ext.match.softmax import Softmax
from inductor_ext.match.state import dependents_until
from torch_tiles.sizes import hint

PRODUCTS = ("bmm", "mm")
_MOST_TERMS, _LONGEST = 4, 100


class Link(NamedTuple):
    """A step, with those of its input and output that are the probabilities."""

    step: Step
    input: Value
    output: Value
    is_sum: bool = False  # of these and other probabilities


class Tail(NamedTuple):
    """From one softmax to the node that holds the second product."""

    softmax: Softmax
    before: list[Link]
    product: Step
    side: int  # which factor the probabilities are
    after: list[Step]


def cannot_fuse(use: Any) -> Declined:
    return Declined(f"the probabilities {describe_use(use)}, which we can't fuse")


class Tails:
    """Of one graph's softmaxes."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.products: dict[Node, dict[tuple[Step, int], list[Softmax]]] = {}  # and the sides
        self._starts: dict[Value, Softmax] = {}
        self._reached: set[Value] = set()

    def add(self, softmax: Softmax) -> None:
        """Note the products that it reaches. Declines if there are none."""
        reader, seen, found, obstacles = self.reader, {softmax.probs}, [], []
        pending = collections.deque([softmax.probs])
        while pending and len(seen) < _MOST_TERMS * _LONGEST:
            value = pending.popleft()
            for use in onward_uses(reader, value, softmax):
                if not isinstance(use, Step) or not reader.source(value, use.node):
                    obstacles.append(use)
                elif use.name in (*PRODUCTS, "sum"):
                    found.append((use, use.inputs.index(value)))
                elif _passes_on(use):
                    pending += [x for x in use.outputs if x not in seen]
                    seen.update(use.outputs)
                else:
                    obstacles.append(use)
        if all(step.name == "sum" for step, _ in found):
            obstacles += [step for step, _ in found]
            unused = Declined("the probabilities are not used")
            raise cannot_fuse(obstacles[0]) if obstacles else unused
        self._starts[softmax.probs] = softmax
        self._reached |= seen
        for step, side in found:
            self.products.setdefault(step.node, {}).setdefault((step, side), []).append(softmax)

    def into(self, product: Step, side: int) -> list[Tail]:
        """One for each term of the product's factor."""
        after = views_after(self.reader, product)
        terms = self._terms(product.inputs[side], product.node, _LONGEST)
        return [Tail(softmax, links, product, side, after) for softmax, links in terms]

    def _terms(self, value: Value, by: Node, depth: int) -> list[tuple[Softmax, list[Link]]]:
        step = self.reader.source(value, by)
        if step is None or not depth:
            raise Declined("the probabilities are written in place through another view")
        if value in self._starts:
            return [(self._starts[value], [])]
        carriers = [x for x in step.inputs if x in self._reached]
        is_sum = step.name in ("add", "sub") and len(set(carriers)) == 2
        if not is_sum:  # a smaller one is a factor, such as a router's gate for each head
            carriers = [max(carriers, key=lambda x: hint(x.fake.numel()))]
        terms = []
        for x in carriers:
            for softmax, links in self._terms(x, step.node, depth - 1):
                terms.append((softmax, [*links, Link(step, x, value, is_sum)]))
            if len(terms) > _MOST_TERMS:
                raise Declined(f"more than {_MOST_TERMS} sets of probabilities are summed")
        return terms


def _passes_on(step: Step) -> bool:
    is_part = step.name in axes.PARTS
    return axes.is_view(step) or is_part or pointwise.is_pointwise(step) or step.name == "dropout"


def views_after(reader: Reader, product: Step) -> list[Step]:
    """From a product to the result of the call that holds it."""
    after, result, onward = [], product.output, reader.sole_path(product.output)
    while not result.is_result:
        view = next(onward, None)
        if view is None or not axes.is_view(view):
            raise Declined("the second product is part of a larger contraction")
        after.append(view)
        result = view.output
    return after


def onward_uses(reader: Reader, value: Value, softmax: Softmax) -> list[Step | Node]:
    """Those that take the probabilities out of the softmax, as one of its own copies may."""

    def leads_on(use: Any) -> bool:
        if use not in softmax.steps:
            return True
        copies = axes.is_copy(use) or use.name == "_to_copy"
        return copies and any(map(leads_on, reader.uses(use.output)))

    return list(filter(leads_on, reader.uses(value)))


def check_other_uses(reader: Reader, tail: Tail, terms: Sequence[Tail]) -> None:
    """Other uses keep their own probabilities, so they must be able to do without ours."""
    own = [link.step for link in tail.before] + [tail.product]
    values = [tail.softmax.probs, *(link.output for link in tail.before)]
    others = [
        [use for use in onward_uses(reader, value, tail.softmax) if use is not step]
        for value, step in zip(values, own)
    ]
    for use in _flat(others):
        if not isinstance(use, Step) and use.op != "output":  # a hook, perhaps
            raise Declined(f"the probabilities {describe_use(use)} as well")
        sums = {link.step for link in tail.before if link.is_sum}
        for end in ends_of(reader, use, stop=own):
            is_fusable = isinstance(end, Step) and end.name in (*PRODUCTS, "sum")
            if not is_fusable and end not in sums and feeds(end, tail.product.node):
                raise Declined(f"the probabilities {describe_use(use)} as well")
    for i, step in enumerate(own):
        if step.name == "dropout" and not axes.is_copy(step):
            if sum(step is link.step for term in terms for link in term.before) > 1:
                raise Declined("one dropout serves a sum of probabilities")
            seen_by = others if step.node in reader.writes.writers else others[i + 1 :]
            for use in _flat(seen_by):
                raise Declined(f"the probabilities {describe_use(use)} as well, after dropout")


def ends_of(reader: Reader, use: Step | Node, stop: Container[Step] = ()) -> list[Step | Node]:
    """Where a use leads through views and pointwise ops."""
    pending, seen, ends = [use], {use}, []
    while pending:
        use = pending.pop()
        if (
            not isinstance(use, Step)
            or use in stop
            or not (_passes_on(use) or use.name in TRIANGLES)
        ):
            ends.append(use)
        else:
            later = {
                x: None for output in use.outputs for x in reader.uses(output) if x not in seen
            }
            seen.update(later)
            pending += later
    return ends


def feeds(use: Step | Node, result: Node) -> bool:
    node = use.node if isinstance(use, Step) else use
    return node is result or result in dependents_until(node, result)


def _flat(lists: Iterable[list[Step | Node]]) -> list[Step | Node]:
    return [x for each in lists for x in each]
