"""Every place in a graph that is attention, or looks enough like it to deserve a reason."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from inductor_ext.match import calls, tracing
from inductor_ext.match.attention import match_attention
from inductor_ext.match.captures import Captures
from inductor_ext.match.pointwise import Unsupported
from inductor_ext.match.reader import Declined, Reader
from inductor_ext.match.sdpa import match_sdpa
from inductor_ext.match.site import Site
from inductor_ext.match.softmax import read_softmax
from inductor_ext.match.state import example

log = logging.getLogger(__name__)

_UNREADABLE = (
    "its tensors are subclasses, have data-dependent sizes, or are inside a torch.func transform"
)
_RESHAPED = "one of its tensors is reshaped in place, or given as `out`"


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


def may_be_site(node: Node) -> bool:
    return node in calls.SDPA or node in calls.SOFTMAX or node in calls.EXP


def find_sites(graph: Graph, reader: Reader, captures: Captures) -> Iterator[Site | Unfused]:
    differentiates = calls.takes_higher_derivatives(graph)
    for node in graph.nodes:
        is_sdpa = node in calls.SDPA
        if node not in reader.live or not may_be_site(node):
            continue
        try:
            steps = reader.steps(node)
            if not steps and node not in calls.EXP:
                raise Declined(_UNREADABLE if not tracing.can_trace(node) else _RESHAPED)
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
            frontier = {n for each in frontier for n in neighbours(each) if n not in calls.TOP_K}
            if any(n in calls.PRODUCT for n in frontier):
                return True
            frontier = {n for n in frontier if n not in calls.LINEAR or example(n).dim() > 3}
        return False

    is_tensor = isinstance(example(node), torch.Tensor)
    return is_tensor and reaches(lambda n: n.all_input_nodes, 30) and reaches(lambda n: n.users, 15)
