"""Redraw the manual's tables and plot from the data in `benchmarks/results`."""

from __future__ import annotations

import json
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks import tables

ROOT = Path(__file__).parent.parent
MARK = "<!-- The rest is written by `python -m benchmarks.publish`. -->"
PLOTTED = (
    "forward",
    "hand-written",
    "held out",
    "SDPA with a mask",
    "training",
    "decoding",
    "models",
    "plain",
    "variants",
    "padding, reranking",
    "padding, embedding",
    "padding, fine-tuning",
    "quantised models",
    "workflows",
)


def main() -> None:
    runs = [
        json.loads(path.read_text())
        for path in sorted((ROOT / "benchmarks/results").glob("*.json"))
    ]
    page = ROOT / "docs/benchmarks.md"
    sections = [f"## {run['hardware']}\n\n{tables.summarise(run)}" for run in runs]
    page.write_text("\n\n".join([page.read_text().split(MARK)[0] + MARK, *sections]) + "\n")

    figure, (panels,) = plt.subplots(
        1, len(runs), figsize=(5 * len(runs), 3.6), layout="constrained", squeeze=False
    )
    for run, panel in zip(runs, panels):
        groups = {name: cases for name, cases in tables.by_group(run).items() if name in PLOTTED}
        for row, cases in enumerate(groups.values()):
            ratios = [
                r for case in cases if (r := tables.ratio(case, "stock", tables.clock_of(case)))
            ]
            means = tables.mean_ratios(cases, run)
            mean, fastest = means["vs stock"], means["vs best peer"]
            panel.barh(row, mean - 1, left=1, color="#9ecae1")
            panel.plot(ratios, [row] * len(ratios), ".", color="#08519c")
            label = "against the fastest peer that was timed" if run is runs[0] and not row else ""
            panel.plot(fastest, row, "D", color="#e6550d", markersize=4, label=label)
            panel.annotate(f"{mean:.1f}x", (max(ratios), row), (6, -3), textcoords="offset points")
        panel.set(
            xscale="log",
            title=f"{run['hardware']}",
            xlabel="times faster than stock torch.compile",
        )
        panel.set_yticks(range(len(groups)), list(groups))
        panel.margins(x=0.25)
        panel.xaxis.set_major_formatter("{x:g}")
        panel.invert_yaxis()
    figure.legend(loc="outside lower center", frameon=False)
    figure.savefig(ROOT / "docs/speed.png", dpi=110)


if __name__ == "__main__":
    main()
