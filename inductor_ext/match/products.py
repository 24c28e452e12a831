"""Find a graph's products with a matrix of weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from inductor_ext.match.find import takes_higher_derivatives
from inductor_ext.match.state import example, is_builtin, is_plain, name_of

_ARGUMENTS = {
    "linear": ("input", "weight", "bias"),
    "addmm": ("bias", "input", "weight"),
    "mm": ("input", "weight"),
    "matmul": ("input", "weight"),
}


class Product(NamedTuple):
    node: Node
    input: Node
    weight: Node
    bias: Node | None = None

    @property
    def transposes(self) -> bool:
        return name_of(self.node) == "linear"


def find_products(graph: Graph) -> Iterator[Product]:
    for node in [] if takes_higher_derivatives(graph) else list(graph.nodes):
        names, out = _ARGUMENTS.get(name_of(node)), example(node)
        if not names or not is_builtin(node) or not node.users or not is_plain(out):
            continue
        args = dict(zip(names, node.args)) | dict(node.kwargs)
        if not {"input", "weight"} <= set(args) <= set(names):  # no alpha, beta or out
            continue
        product = Product(node, **args)  # type: ignore[arg-type]
        tensors = [example(n) for n in product[1:] if n is not None]
        if not all(is_plain(t) and not has_free_unbacked_symbols(t) for t in tensors):
            continue
        x, w = tensors[:2]
        if w.dim() == 2 and x.dim() > 0 and out.is_contiguous() and 0 not in (x.numel(), w.numel()):
            yield product
