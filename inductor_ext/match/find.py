"""Every place in a graph that is attention, or looks enough like it to deserve a reason."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from inductor_ext.match import calls, forward_mode, tracing, unnormalised
from inductor_ext.match.attention import match_attention
from inductor_ext.match.captures import Captures
from inductor_ext.match.pointwise import Unsupported
from inductor_ext.match.reader import Declined, Reader, Step, Value
from inductor_ext.match.sdpa import match_sdpa
from inductor_ext.match.site import Site
from inductor_ext.match.softmax import read_softmax
from inductor_ext.match.state import dependents_until, example
from inductor_ext.match.tails import PRODUCTS, Tail, Tails, check_other_uses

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
    has_softmax = node in calls.SDPA or node in calls.SOFTMAX or node in calls.EXP
    return has_softmax or (node in calls.PRODUCT and reaches_product(node, _inputs, 30))


def find_sites(graph: Graph, reader: Reader, captures: Captures) -> Iterator[list[Site] | Unfused]:
    """Each list holds the terms of one result."""
    only_forward_mode = any(map(forward_mode.is_inside, graph.nodes))
    differentiates = calls.takes_higher_derivatives(graph) and not only_forward_mode
    paths = Tails(reader)
    anchors: dict[Value, Node] = {}  # of the softmaxes, by their probabilities
    reasons: dict[Node, str | None] = {}  # None once one of its products is matched
    results: set[Node] = set()

    def match_sum(product: Step, side: int) -> list[Site]:
        terms = paths.into(product, side)
        for tail in terms:
            check_other_uses(reader, tail, terms)
        return [match_attention(reader, captures, anchors[x.softmax.probs], x) for x in terms]

    def note_softmax(node: Node) -> Site | None:
        """Its sites come with its products, but a call of SDPA is one itself."""
        steps = reader.steps(node)
        if not steps and node not in calls.EXP:
            raise Declined(_UNREADABLE if not tracing.can_trace(node) else _RESHAPED)
        softmax = None if node in calls.SDPA else read_softmax(reader, node)
        if differentiates and (softmax or node in calls.SDPA):
            raise Declined("the graph takes derivatives other than by one `torch.func.jvp`")
        if softmax:
            paths.add(softmax)
            anchors[softmax.probs] = node
            reasons[node] = "the probabilities only scale those of another softmax"
        return match_sdpa(reader, captures, steps[0]) if node in calls.SDPA else None

    def sums_at(node: Node) -> list[list[Site]]:
        for (product, side), softmaxes in paths.products.get(node, {}).items():
            try:
                return [match_sum(product, side)]
            except Exception as error:
                reason, nodes = reason_for(error), [anchors[x.probs] for x in softmaxes]
                if product.name in PRODUCTS:
                    reasons.update({n: reasons[n] and reason for n in nodes})
        if node in paths.products or node in results or not may_be_site(node):
            return []
        if node in calls.PRODUCT:
            return [] if differentiates else [[x] for x in _without_softmax(reader, captures, node)]
        return [[site]] if (site := note_softmax(node)) else []

    for node in filter(reader.live.__contains__, graph.nodes):
        try:
            sums = sums_at(node)
        except Exception as error:  # a site that is left alone is still right
            sums, reasons[node] = [], reason_for(error)
        for sites in sums:
            if sites[0].result not in results:
                results.add(sites[0].result)
                reasons.update({n: None for site in sites for n in _served_by(site)})
                yield sites
    for node, why in reasons.items():
        if why and (node in calls.SDPA or _lies_between_products(node)):
            yield Unfused(node, why)


def _without_softmax(reader: Reader, captures: Captures, node: Node) -> list[Site]:
    """Every site that shares this product's scores. Unless returned, they must not be built.

    Most chains of products are no attention, so those that are left alone get no reason.
    """

    output = node.graph.output_node()

    def match(product: Step | Node) -> tuple[Tail, Site]:
        if isinstance(product, Step) and product.name in (*PRODUCTS, "sum"):
            for side in range(len(product.inputs)):
                with contextlib.suppress(Declined, Unsupported):
                    tail = unnormalised.tail_into(reader, product, side)
                    check_other_uses(reader, tail, [tail])
                    return tail, match_attention(reader, captures, product.node, tail)
        raise Declined("no attention")

    with contextlib.suppress(Declined):
        for product in [step for step in reader.steps(node) if step.name in PRODUCTS][-1:]:
            tail, site = match(product)
            if unnormalised.is_attention(reader, captures, site):
                others = unnormalised.other_ends(reader, tail, site)
                sites = [site, *(match(end)[1] for end in others if end is not output)]
                return sorted(sites, key=lambda site: site.result)
    return []


def _served_by(site: Site) -> list[Node]:
    """Its anchor, and any `exp` that was no softmax but is fused as a weight."""
    if site.normalises or site.product is None:
        return [site.anchor]
    return [
        site.anchor,
        *(n for n in dependents_until(site.product, site.result) if n in calls.EXP),
    ]


def _inputs(node: Node) -> list[Node]:
    return node.all_input_nodes


def reaches_product(node: Node, neighbours: Callable[[Node], Iterable[Node]], steps: int) -> bool:
    frontier = {node}
    for _ in range(steps):
        frontier = {n for each in frontier for n in neighbours(each) if n not in calls.TOP_K}
        if any(n in calls.PRODUCT for n in frontier):
            return True
        frontier = {n for n in frontier if n not in calls.LINEAR or example(n).dim() > 3}
    return False


def _lies_between_products(node: Node) -> bool:
    """Tells attention from the softmax of a classifier or a router."""
    return (
        isinstance(example(node), torch.Tensor)
        and reaches_product(node, _inputs, 30)
        and reaches_product(node, lambda n: n.users, 15)
    )
