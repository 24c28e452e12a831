"""The report on a program: its sites, its graph breaks, and why it has no attention."""

from __future__ import annotations

import collections
import dataclasses
import html
import json
import os
from typing import NamedTuple

from tabulate import tabulate

from inductor_ext.report.site import SiteReport

_FIELDS = ("kind", "source", "fused", "kernel", "why", "mask", "score", "skipped", "reason")


class GraphBreak(NamedTuple):
    source: str
    reason: str
    hint: str


@dataclasses.dataclass(repr=False)
class Report:
    sites: list[SiteReport] = dataclasses.field(default_factory=list)
    graph_breaks: list[GraphBreak] = dataclasses.field(default_factory=list)
    graphs: int = 0  # that we compiled
    other_graphs: int = 0  # that another backend did
    softmaxes: list[str] = dataclasses.field(default_factory=list)  # their sources, in our graphs

    @property
    def advice(self) -> str | None:
        """Why no attention was found, and what to change; None if some was."""
        if any(site.kind == "attention" for site in self.sites):
            return None
        if self.other_graphs and not self.graphs:
            return (
                'Another backend compiled this. Pass backend="tiles", or call '
                "inductor_ext.enable() before torch.compile is called."
            )
        if self.graph_breaks:
            return (
                "No attention reached the backend. A graph break inside it, or in a loop or a "
                "checkpoint around it, leaves it to eager. Remove the breaks that are listed."
            )
        if not self.graphs:
            return (
                "Nothing was compiled. torch.compile(model) covers only model(...), not methods "
                "such as encode() or generate(): use model.compile(), or compile model.forward. "
                "If it was compiled earlier, or Dynamo gave up on it then, call "
                "torch.compiler.reset() first."
            )
        if self.softmaxes:
            return (
                f"The softmax at {os.path.basename(self.softmaxes[0])} is not attention that we "
                "know: it must take one matrix product, and feed another, in the same graph."
            )
        return (
            "The compiled code has no softmax and no scaled_dot_product_attention. If its "
            "attention is a custom op, or another library's kernel, use the PyTorch spelling."
        )

    def _table(self, style: str) -> str:
        """Sites that are alike, as a model's layers are, share a row."""
        counts = collections.Counter(map(_row, self.sites))
        rows = [(count, *row) for row, count in counts.items()]
        headers = ("sites", "kind", "source", "kernel", "skipped", "visible where", "score")
        widths = [None, None, None, 36, None, 44, 36] if style != "html" else None
        return tabulate(rows, headers, style, maxcolwidths=widths) if rows else ""

    def _notes(self) -> list[str]:
        breaks = [
            f"Graph break at {each.source}: {each.reason.rstrip('.')}. {each.hint}".strip()
            for each in self.graph_breaks
        ]
        total = f"{sum(site.fused for site in self.sites)} of {len(self.sites)} sites fused"
        return [total, *filter(None, [self.advice]), *breaks]

    def __repr__(self) -> str:
        return "\n".join([self._table("simple"), *self._notes()]).lstrip("\n")

    def _repr_html_(self) -> str:
        return self._table("html") + "".join(f"<p>{html.escape(x)}</p>" for x in self._notes())

    def to_json(self) -> str:
        sites = [{name: getattr(site, name) for name in _FIELDS} for site in self.sites]
        breaks = [each._asdict() for each in self.graph_breaks]
        return json.dumps({"sites": sites, "graph_breaks": breaks, "advice": self.advice})


def _row(site: SiteReport) -> tuple[str, ...]:
    outcome = f"{site.kernel}: {site.why}" if site.fused else f"not fused: {site.reason}"
    skipped = "" if site.skipped is None else f"{site.skipped:.0%}"
    source = os.path.basename(site.source)
    return site.kind, source, outcome, skipped, site.mask or "", site.score or ""
