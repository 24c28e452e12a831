"""Rewrite every site of a graph and of its sub-graphs."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import NamedTuple

from torch.fx import Graph, GraphModule, Node

from inductor_ext.match import calls, forward_mode, modes
from inductor_ext.match.captures import Captures
from inductor_ext.match.find import Unfused, find_sites, may_be_site, reason_for
from inductor_ext.match.products import find_products
from inductor_ext.match.reader import Reader
from inductor_ext.match.site import Site
from inductor_ext.match.state import ancestors, example
from inductor_ext.match.writes import Writes
from inductor_ext.options import Options
from inductor_ext.report import Fusion, SiteReport, source_of
from inductor_ext.report.explicit import explicit_sites
from inductor_ext.report.formulas import Formulas
from inductor_ext.report.names import Names
from inductor_ext.rewrite.attention import AttentionRewriter
from inductor_ext.rewrite.draft import (
    draft_of,
    follow_in_place_ops,
    normalize_whole_assignments,
    remove_unused,
)
from inductor_ext.rewrite.emitter import Emitter
from inductor_ext.rewrite.matmul import rewrite_product, suits_template
from inductor_ext.rewrite.multihead import inline_multihead_attention
from inductor_ext.rewrite.normalization import normalize_around
from inductor_ext.rewrite.regions import Region, Surroundings
from inductor_ext.rewrite.subclasses import inline_quantized_products
from inductor_ext.rewrite.tables import mark_tables
from torch_tiles.triton_host.target import target_of

log = logging.getLogger(__name__)
Reports = list[tuple[Node, SiteReport]]
_STILL_BUILT = "; the scores are still built for their other uses"


class Scope(NamedTuple):
    """What a graph takes from those that call it."""

    autocasts: modes.Autocasts
    names: Names
    checkpointed: bool = False
    region: Region | None = None  # if it is itself the body of a checkpoint


def rewrite_graph(module: GraphModule, options: Options) -> list[SiteReport]:
    """A graph in which no site is replaced stays as it is, whatever goes wrong."""
    scope = Scope(modes.active_autocasts(), Names())
    with modes.clean_state():
        reports = _rewrite_module(module, options, scope)
    for report in reports:
        log.debug("%s at %s: %s", report.kind, report.source, report.reason or report.kernel)
    return reports


def _rewrite_module(module: GraphModule, options: Options, scope: Scope) -> list[SiteReport]:
    original, region = module.graph, scope.region
    try:
        draft = draft_of(module)
        forward_mode.unwrap_examples(draft)
        normalize_whole_assignments(draft)
        inline_multihead_attention(draft, scope.autocasts)
        inline_quantized_products(draft, scope.autocasts)
        if region:
            region.borrow(draft)
            scope.names.link({copy: outer for outer, copy in region.borrowed.items()})
        nodes, explicit = list(draft.nodes), explicit_sites(draft)
        reports = _replace_sites(draft, options, scope)
        if any(report.fused for _, report in reports):
            more = region.give_back(draft) if region else []
            draft.lint()
            module.graph = draft
            if region and more:
                region.outside.pass_more(region.call, more)
        reports += explicit
    except Exception as error:
        module.graph, reason = original, reason_for(error)
        nodes = list(original.nodes)
        anchors = [node for node in original.nodes if node in calls.SDPA or node in calls.SOFTMAX]
        reports = [(node, SiteReport("attention", source_of(node), reason)) for node in anchors]

    if not calls.takes_higher_derivatives(original):
        reports += _rewrite_bodies(module, options, scope)
    order = {node.name: i for i, node in enumerate(nodes)}
    return [report for _, report in sorted(reports, key=lambda pair: order.get(pair[0].name, 0))]


def _rewrite_bodies(module: GraphModule, options: Options, scope: Scope) -> Reports:
    reports: Reports = []
    outside = Surroundings(module, scope.autocasts)
    bodies = [(node, calls.subgraph_of(node)) for node in module.graph.find_nodes(op="get_attr")]
    autocasts = modes.autocasts_by_node(module.graph, scope.autocasts)
    for node, body in bodies:
        if body and (call := next(iter(node.users), None)):
            # Other calls of a shared body would not pass what it borrowed.
            is_own = sum(len(n.users) for n, other in bodies if other is body) == 1
            inner = Scope(
                autocasts[node],
                Names(scope.names, calls.bound_arguments(call, body)),
                scope.checkpointed or any(user in calls.CHECKPOINT for user in node.users),
                Region(call, outside) if call in calls.CHECKPOINT and is_own else None,
            )
            reports += [(node, each) for each in _rewrite_module(body, options, inner)]
    return reports


def _replace_sites(graph: Graph, options: Options, scope: Scope) -> Reports:
    reports: Reports = []
    emitter, writes = Emitter(graph), None

    def attempt(kind: str, anchors: list[Node], rewrite: Callable[[], list[Fusion]]) -> Reports:
        try:
            found = [SiteReport(kind, source_of(n), fusion=x) for n, x in zip(anchors, rewrite())]
        except Exception as error:  # a site that is left alone is still right
            reason = reason_for(error)
            found = [SiteReport(kind, source_of(n), reason) for n in anchors]
        return list(zip(anchors, found))

    if any(map(may_be_site, graph.nodes)):
        reader, captures, found = _read(graph, scope)
        unfused = [each.anchor for each in found if isinstance(each, Unfused)]
        if unfused and normalize_around(reader, unfused):
            reader, captures, found = _read(graph, scope)
        writes = reader.writes
        rewriter = AttentionRewriter(reader, captures, emitter, options, scope.checkpointed)
        sums = [terms for terms in found if isinstance(terms, list)]
        sites = [site for terms in sums for site in terms]
        formulas = Formulas(reader, captures, scope.names)
        written = [formulas.of(site, mark_tables(site.score, captures)) for site in sites]
        for terms in sums:
            anchors = [site.anchor for site in terms]
            reports += attempt("attention", anchors, functools.partial(rewriter.rewrite, terms))
        remove_unused(reader, list(emitter.replaced))
        needed = _needed(graph, writes)
        for site, (mask, score), (_, report) in zip(sites, written, reports):
            if report.fusion:
                why = report.fusion.why + _STILL_BUILT * (site.product in needed)
                report.fusion = report.fusion._replace(why=why, mask=mask, score=score)
        for anchor, reason in (each for each in found if isinstance(each, Unfused)):
            reports.append((anchor, SiteReport("attention", source_of(anchor), reason)))
    for product in find_products(graph, writes):
        if suits_template(product, options):
            rewrite = functools.partial(rewrite_product, product, emitter, options)
            reports += attempt("matmul", [product.node], lambda rewrite=rewrite: [rewrite()])  # type: ignore[misc]
            if not product.node.users:
                graph.erase_node(product.node)
    return reports


def _read(graph: Graph, scope: Scope) -> tuple[Reader, Captures, list[list[Site] | Unfused]]:
    writes = Writes(graph)
    follow_in_place_ops(writes)
    reader = Reader(graph, writes, scope.autocasts)
    captures = Captures(reader, compiles_head_size=lambda device: bool(target_of(device)))
    return reader, captures, list(find_sites(graph, reader, captures))


def _needed(graph: Graph, writes: Writes) -> set[Node]:
    """For the graph's outputs, or for what it writes into its inputs."""
    stores = [call for call, x in writes.in_place.items() if writes.is_input(example(x))]
    return ancestors([graph.output_node(), *stores])
