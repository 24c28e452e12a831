"""Find a graph's products with a matrix of weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch.fx import Graph, Node

from inductor_ext.match import calls
from inductor_ext.match.quantized import Quantized, read_quantized
from inductor_ext.match.reader import Reader
from inductor_ext.match.state import example, is_plain
from inductor_ext.match.writes import Writes

# Each argument's role, and then the keywords that it goes by.
_SIGNATURES: list[tuple[calls.Functions, dict[str, tuple[str, ...]]]] = [
    (calls.LINEAR, {"input": ("input",), "weight": ("weight",), "bias": ("bias",)}),
    (
        calls.Functions(*calls.spellings("addmm")),
        {"bias": ("input", "self"), "input": ("mat1",), "weight": ("mat2",)},
    ),
    (
        calls.Functions(*calls.spellings("mm", "matmul"), *calls.MATMUL_OPERATORS),
        {"input": ("input", "self"), "weight": ("mat2", "other")},
    ),
]


class Product(NamedTuple):
    node: Node
    input: Node
    weight: Node
    bias: Node | None = None  # a vector, with an entry for each column
    quantized: Quantized | None = None  # what the weight is made of

    @property
    def transposes(self) -> bool:
        return self.node in calls.LINEAR


def find_products(graph: Graph, writes: Writes | None = None) -> Iterator[Product]:
    """Pass the graph's `writes` if they are at hand."""
    products = [product for node in graph.nodes if node.users and (product := bind_product(node))]
    if not products or calls.takes_higher_derivatives(graph):
        return
    writes = writes or Writes(graph)
    reader = Reader(graph, writes, ())
    for product in products:
        out, x, w, *bias = tensors = [example(n) for n in product[:4] if n is not None]
        if not all(is_plain(t) and not writes.is_reshaped(t, product.node) for t in tensors):
            continue
        if not all(t.is_floating_point() and t.device == out.device for t in tensors):
            continue
        if w.dim() != 2 or x.dim() == 0 or 0 in (x.numel(), w.numel()) or not out.is_contiguous():
            continue
        if all(b.shape == out.shape[-1:] for b in bias):
            found = read_quantized(reader, product.weight, product.node, product.transposes)
            yield product._replace(quantized=found)


def bind_product(node: Node) -> Product | None:
    """None if the call is no product, or has further arguments such as `alpha` or `out`."""
    roles = next((roles for functions, roles in _SIGNATURES if node in functions), None)
    if roles is None:
        return None
    args = dict(zip(roles, node.args))
    args |= {role: x for role in roles for name, x in node.kwargs.items() if name in roles[role]}
    complete = len(args) == len(node.args) + len(node.kwargs) and {"input", "weight"} <= set(args)
    return Product(node, **args) if complete else None  # type: ignore[arg-type]
