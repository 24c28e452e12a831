"""`record`: report on whatever is compiled inside a `with` block."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.fx import GraphModule

from inductor_ext.compat.dispatch import is_fake
from inductor_ext.compat.dynamo import events
from inductor_ext.match import calls
from inductor_ext.report.site import SiteReport, source_of, users_frame
from inductor_ext.report.summary import GraphBreak, Report
from inductor_ext.report.tiles import find_tiles

_open: list[Report] = []
_SIDE_EFFECT = (
    "A side effect inside a checkpoint or another higher-order op",
    "If it is a checkpointed function that restores what it sets, call inductor_ext.enable(). "
    "Otherwise move the side effect out of it.",
)


@contextlib.contextmanager
def record() -> Iterator[Report]:
    """Gives a report that collects the sites of each graph that we compile inside the block."""
    report = Report()

    def note_break(frames: events.Frames, reason: str, hint: str) -> None:
        if "side_effects_in_bwd_under_checkpoint" in hint:  # a setting that can change results
            reason, hint = _SIDE_EFFECT
        found = GraphBreak(users_frame(frames), reason, hint)
        if found not in report.graph_breaks:
            report.graph_breaks.append(found)

    def note_graph() -> None:
        report.other_graphs += 1  # until `watched` claims it

    with events.graph_breaks(note_break), events.graphs(note_graph):
        _open.append(report)
        try:
            yield report
        finally:
            _open[:] = [each for each in _open if each is not report]


def watched(
    graph: GraphModule, compiled: Callable[..., Any], sites: list[SiteReport]
) -> Callable[..., Any]:
    """Report a graph's sites when it first runs: Dynamo may compile a graph and then discard it."""
    if not _open:
        return compiled
    for report in _open:
        report.other_graphs = max(report.other_graphs - 1, 0)
    pending = [(graph, sites, list(_open))]

    @functools.wraps(compiled)
    def call(*args: Any) -> Any:
        while pending and not any(map(is_fake, args)):  # DDP tries its pieces on fake tensors
            _add(*pending.pop(), args)
        return compiled(*args)

    return call


def _add(graph: GraphModule, sites: list[SiteReport], reports: list[Report], args: Any) -> None:
    find_tiles(graph, sites, args)
    softmaxes = [source_of(node) for node in calls.nodes_within(graph) if node in calls.SOFTMAX]
    for report in reports:
        report.graphs += 1
        report.softmaxes += softmaxes
        report.sites[:] = sorted(report.sites + sites, key=lambda site: site.kind != "attention")
