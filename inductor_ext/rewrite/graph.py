"""Rewrite every site of a graph and of its sub-graphs."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable

from torch.fx import Graph, GraphModule, Node

from inductor_ext.match import state
from inductor_ext.match.captures import Captures
from inductor_ext.match.find import Unfused, find_sites, reason_for
from inductor_ext.match.products import find_products
from inductor_ext.match.reader import Reader
from inductor_ext.options import Options
from inductor_ext.report import Fusion, SiteReport, source_of
from inductor_ext.rewrite.attention import AttentionRewriter
from inductor_ext.rewrite.division import floor_truncated_divisions
from inductor_ext.rewrite.emitter import Emitter
from inductor_ext.rewrite.matmul import rewrite_product, suits_template
from inductor_ext.rewrite.multihead import inline_multihead_attention

log = logging.getLogger(__name__)


def rewrite_graph(
    module: GraphModule, options: Options, outer: state.Autocasts = ()
) -> list[SiteReport]:
    graph = module.graph
    inline_multihead_attention(graph, outer)
    floor_truncated_divisions(graph)
    reader, emitter = Reader(graph, outer), Emitter(graph)
    captures = Captures(reader)
    rewriter = AttentionRewriter(reader, captures, emitter, options)
    reports: list[tuple[Node, SiteReport]] = []

    def attempt(kind: str, anchor: Node, rewrite: Callable[[], Fusion]) -> None:
        try:
            report = SiteReport(kind, source_of(anchor), fusion=rewrite())
        except Exception as error:  # a site that is left alone is still right
            report = SiteReport(kind, source_of(anchor), reason=reason_for(error))
        reports.append((anchor, report))

    for site in list(find_sites(graph, reader, captures)):
        if isinstance(site, Unfused):
            reports.append(
                (site.anchor, SiteReport("attention", source_of(site.anchor), site.reason))
            )
        else:
            attempt("attention", site.anchor, functools.partial(rewriter.rewrite, site))
    _remove_unused(graph, reader, list(emitter.replaced))
    for product in find_products(graph):
        if suits_template(product, options):
            rewrite = functools.partial(rewrite_product, product, emitter, options)
            attempt("matmul", product.node, rewrite)
    _remove_unused(graph, reader, list(emitter.replaced))
    module.recompile()
    for _, report in reports:
        log.debug("%s at %s: %s", report.kind, report.source, report.reason or report.kernel)

    for node in graph.find_nodes(op="get_attr"):
        inner = functools.reduce(getattr, str(node.target).split("."), module)
        if isinstance(inner, GraphModule) and node in reader.autocasts:
            reports += [
                (node, report) for report in rewrite_graph(inner, options, reader.autocasts[node])
            ]
    return [
        report
        for _, report in sorted(reports, key=lambda pair: reader.writes.position.get(pair[0], 0))
    ]


def _remove_unused(graph: Graph, reader: Reader, replaced: list[Node]) -> None:
    """What only the replaced nodes needed. In-place ops stay for functionalization to judge."""
    while replaced:
        node = replaced.pop()
        unused = not node._erased and not node.users and node in reader.live
        if unused and node not in reader.writes.writers and reader.steps(node):
            replaced += node.all_input_nodes
            graph.erase_node(node)
