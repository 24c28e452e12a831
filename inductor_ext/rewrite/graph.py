"""Rewrite every site of a graph and of its sub-graphs."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable

from torch.fx import Graph, GraphModule, Node

from inductor_ext.match import calls, modes
from inductor_ext.match.captures import Captures
from inductor_ext.match.find import Unfused, find_sites, may_be_site, reason_for
from inductor_ext.match.products import find_products
from inductor_ext.match.reader import Reader
from inductor_ext.match.writes import Writes
from inductor_ext.options import Options
from inductor_ext.report import Fusion, SiteReport, source_of
from inductor_ext.rewrite.attention import AttentionRewriter
from inductor_ext.rewrite.draft import draft_of, follow_in_place_ops
from inductor_ext.rewrite.emitter import Emitter
from inductor_ext.rewrite.matmul import rewrite_product, suits_template
from inductor_ext.rewrite.multihead import inline_multihead_attention
from torch_tiles.kernels.target import target_of

log = logging.getLogger(__name__)
Reports = list[tuple[Node, SiteReport]]


def rewrite_graph(module: GraphModule, options: Options) -> list[SiteReport]:
    """A graph in which no site is replaced stays as it is, whatever goes wrong."""
    autocasts = modes.active_autocasts()
    with modes.clean_state():
        reports = _rewrite_module(module, options, autocasts, checkpointed=False)
    for report in reports:
        log.debug("%s at %s: %s", report.kind, report.source, report.reason or report.kernel)
    return reports


def _rewrite_module(
    module: GraphModule, options: Options, outer: modes.Autocasts, checkpointed: bool
) -> list[SiteReport]:
    original = module.graph
    try:
        draft = draft_of(module)
        inline_multihead_attention(draft, outer)
        autocasts = modes.autocasts_by_node(draft, outer)
        reports = _replace_sites(draft, options, outer, checkpointed)
        if any(report.fused for _, report in reports):
            draft.lint()
            module.graph = draft
    except Exception as error:
        module.graph, reason = original, reason_for(error)
        autocasts = modes.autocasts_by_node(original, outer)
        anchors = [node for node in original.nodes if node in calls.SDPA or node in calls.SOFTMAX]
        reports = [(node, SiteReport("attention", source_of(node), reason)) for node in anchors]

    differentiates = calls.takes_higher_derivatives(original)
    for node, active in autocasts.items():
        if (body := calls.subgraph_of(node)) and not differentiates:
            inside = checkpointed or any(user in calls.CHECKPOINT for user in node.users)
            reports += [(node, each) for each in _rewrite_module(body, options, active, inside)]
    order = {node: i for i, node in enumerate(autocasts)}
    return [report for _, report in sorted(reports, key=lambda pair: order.get(pair[0], 0))]


def _replace_sites(
    graph: Graph, options: Options, outer: modes.Autocasts, checkpointed: bool
) -> Reports:
    reports: Reports = []
    emitter, writes = Emitter(graph), None

    def attempt(kind: str, anchor: Node, rewrite: Callable[[], Fusion]) -> None:
        try:
            report = SiteReport(kind, source_of(anchor), fusion=rewrite())
        except Exception as error:  # a site that is left alone is still right
            report = SiteReport(kind, source_of(anchor), reason=reason_for(error))
        reports.append((anchor, report))

    if any(map(may_be_site, graph.nodes)):
        writes = Writes(graph)
        follow_in_place_ops(writes)
        reader = Reader(graph, writes, outer)
        captures = Captures(reader, compiles_head_size=lambda device: bool(target_of(device)))
        rewriter = AttentionRewriter(reader, captures, emitter, options, checkpointed)
        for site in list(find_sites(graph, reader, captures)):
            if isinstance(site, Unfused):
                report = SiteReport("attention", source_of(site.anchor), site.reason)
                reports.append((site.anchor, report))
            else:
                attempt("attention", site.anchor, functools.partial(rewriter.rewrite, site))
        _remove_unused(graph, reader, list(emitter.replaced))
    for product in find_products(graph, writes):
        if suits_template(product, options):
            rewrite = functools.partial(rewrite_product, product, emitter, options)
            attempt("matmul", product.node, rewrite)
            if not product.node.users:
                graph.erase_node(product.node)
    return reports


def _remove_unused(graph: Graph, reader: Reader, replaced: list[Node]) -> None:
    """What only the replaced nodes needed. In-place ops stay for functionalization to judge."""
    while replaced:
        node = replaced.pop()
        unused = not node._erased and not node.users and node in reader.live
        if unused and node not in reader.writes.writers and reader.steps(node):
            replaced += node.all_input_nodes
            graph.erase_node(node)
