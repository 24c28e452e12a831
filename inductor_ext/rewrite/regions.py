"""Show the sites of a checkpointed region how their masks were made outside it.

A model builds its mask once and hands it to each checkpointed layer, where it is only a tensor.
So the calls that made it are copied into the region, for the matcher to follow. Afterwards every
copy is removed again, and the region is handed the outer tensors that its fused ops still read.
"""

from __future__ import annotations

import functools

from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from inductor_ext.compat.graphs import is_erased
from inductor_ext.match import calls, modes
from inductor_ext.match.find import may_be_site
from inductor_ext.match.reader import Reader
from inductor_ext.match.state import example, is_dense, tensors_in
from inductor_ext.match.writes import Writes
from inductor_ext.rewrite.emitter import Emitter
from inductor_ext.rewrite.snapshot import snapshot


class Surroundings:
    """The graph that calls the regions. It is only read if one of them has a site."""

    def __init__(self, module: GraphModule, autocasts: modes.Autocasts) -> None:
        self.module, self._autocasts = module, autocasts
        self._snapshots: dict[Node, Node] = {}

    @functools.cached_property
    def reader(self) -> Reader:
        return Reader(self.module.graph, Writes(self.module.graph), self._autocasts)

    @functools.cached_property
    def _emitter(self) -> Emitter:
        return Emitter(self.module.graph)

    def can_copy(self, node: Node, call: Node) -> bool:
        """Whether it would give the same tensor at `call`, and may be part of a mask."""
        tensors = tensors_in([example(n) for n in (node, *node.all_input_nodes)])
        if not node.op.startswith("call") or may_be_site(node):
            return False
        if node in calls.PRODUCT or node in calls.LINEAR:
            return False
        if not all(is_dense(x) and not x.requires_grad for x in tensors):
            return False
        reader = self.reader
        is_constant = not any(map(reader.writes.is_written, tensors))
        same_mode = reader.autocasts[node] == reader.autocasts[call]
        return is_constant and same_mode and bool(reader.steps(node))

    def pass_more(self, call: Node, nodes: list[Node]) -> None:
        """Tensors go as copies: our backward reads them, and eager's left them free to write."""
        emitter = self._emitter
        new = [n for n in nodes if isinstance(example(n), Tensor) and n not in self._snapshots]
        with emitter.before(call, training=False):
            made = {n: emitter.node(snapshot(emitter.tensor(n))) for n in new}
        self._snapshots |= made
        call.args = (*call.args, *(self._snapshots.get(n, n) for n in nodes))
        self.module.recompile()


class Region:
    def __init__(self, call: Node, outside: Surroundings) -> None:
        self.call, self.outside = call, outside
        self._inputs: dict[Node, Node] = {}  # the draft's own placeholders, by the outer node
        self.borrowed: dict[Node, Node] = {}  # what was added to the draft, by the outer node

    def borrow(self, draft: Graph) -> None:
        placeholders = draft.find_nodes(op="placeholder")
        arguments = self.call.args[1:]
        if len(placeholders) != len(arguments) or not any(map(may_be_site, draft.nodes)):
            return
        self._inputs = {x: n for x, n in zip(arguments, placeholders) if isinstance(x, Node)}
        copied: set[Node] = set()
        pending = [x for x in self._inputs if getattr(example(x), "ndim", 0) >= 2]
        while pending:
            if (node := pending.pop()) not in copied and self.outside.can_copy(node, self.call):
                copied.add(node)
                pending += node.all_input_nodes
        start = next(node for node in draft.nodes if node.op != "placeholder")
        order = sorted(copied)
        with draft.inserting_before(start):
            for x in (x for node in order for x in node.all_input_nodes):
                if x not in copied and x not in self._inputs and x not in self.borrowed:
                    self.borrowed[x] = _placeholder_for(draft, x)
            for node in order:
                copy = draft.node_copy(node, lambda x: self.borrowed.get(x) or self._inputs[x])
                self.borrowed[node] = copy
                if node in self._inputs:
                    self._inputs[node].replace_all_uses_with(copy)

    def give_back(self, draft: Graph) -> list[Node]:
        """Remove what was borrowed. Returns the outer nodes that the draft now takes as well."""
        borrowed = {x: copy for x, copy in self.borrowed.items() if not is_erased(copy)}
        added, copies = [], set(borrowed.values())
        start = next(n for n in draft.nodes if n.op != "placeholder" or n in copies)
        for x, copy in borrowed.items():
            if not copies.issuperset(copy.users):
                if x not in self._inputs:
                    with draft.inserting_before(start):
                        self._inputs[x] = _placeholder_for(draft, x)
                    added.append(x)
                copy.replace_all_uses_with(self._inputs[x])
        for copy in reversed(borrowed.values()):
            draft.erase_node(copy)
        return added


def _placeholder_for(graph: Graph, outer: Node) -> Node:
    node = graph.placeholder(f"outer_{outer.name}")
    node.target = node.name  # which is unique
    node.meta["example_value"] = example(outer)
    return node
