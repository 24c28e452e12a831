"""Every place in a graph that is attention, or looks enough like it to deserve a reason."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from inductor_ext.match.attention import match_attention
from inductor_ext.match.captures import Captures
from inductor_ext.match.pointwise import Unsupported
from inductor_ext.match.reader import Declined, Reader
from inductor_ext.match.sdpa import match_sdpa
from inductor_ext.match.site import Site
from inductor_ext.match.softmax import may_be_softmax, read_softmax
from inductor_ext.match.state import example, name_of

log = logging.getLogger(__name__)

PRODUCT_NAMES = {"matmul", "bmm", "mm", "baddbmm", "einsum"}
_HIGHER_DERIVATIVES = {"_enter_dual_level", "_jvp_increment_nesting", "grad"}
_UNREADABLE = (
    "its tensors are subclasses, have data-dependent sizes, or are inside a torch.func transform"
)


class Unfused(NamedTuple):
    anchor: Node
    reason: str


def reason_for(error: Exception) -> str:
    """Call while handling it."""
    if isinstance(error, Declined):
        return str(error)
    if isinstance(error, Unsupported):
        return f"the score involves {error}"
    log.exception("a fault in torch-tiles left a site unfused")
    return f"internal error: {error!r}"


def takes_higher_derivatives(graph: Graph) -> bool:
    return any(name_of(node) in _HIGHER_DERIVATIVES for node in graph.nodes)


def find_sites(graph: Graph, reader: Reader, captures: Captures) -> Iterator[Site | Unfused]:
    differentiates = takes_higher_derivatives(graph)
    for node in graph.nodes:
        is_sdpa = name_of(node) == "scaled_dot_product_attention"
        if node not in reader.live or not (is_sdpa or may_be_softmax(node)):
            continue
        try:
            steps = reader.steps(node)
            if not steps and (is_sdpa or "softmax" in name_of(node)):
                raise Declined(_UNREADABLE)
            if is_sdpa:
                site = match_sdpa(reader, captures, steps[0])
            elif softmax := read_softmax(reader, node):
                site = match_attention(reader, captures, node, softmax)
            else:
                continue
            if differentiates:
                raise Declined("the graph takes forward-mode or higher derivatives")
            yield site
        except Exception as error:  # a site that is left alone is still right
            reason = reason_for(error)
            if is_sdpa or _lies_between_products(node):
                yield Unfused(node, reason)


def _lies_between_products(node: Node) -> bool:
    """Tells attention from the softmax of a classifier or a router."""

    def reaches(neighbours: Callable[[Node], Iterable[Node]], distance: int) -> bool:
        frontier = {node}
        for _ in range(distance):
            frontier = {n for each in frontier for n in neighbours(each) if name_of(n) != "topk"}
            if any(name_of(n).strip("_") in PRODUCT_NAMES for n in frontier):
                return True
            frontier = {n for n in frontier if name_of(n) != "linear" or example(n).dim() > 3}
        return False

    is_tensor = isinstance(example(node), torch.Tensor)
    return is_tensor and reaches(lambda n: n.all_input_nodes, 30) and reaches(lambda n: n.users, 15)
