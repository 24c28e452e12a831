"""A run's data as Markdown tables. `python -m benchmarks.tables FILE` prints every row."""

from __future__ import annotations

import json
import statistics
import sys
from pathlib import Path
from typing import Any

from tabulate import tabulate

_PEERS = (
    "eager",
    "stock",
    "stock max-autotune",
    "sdpa",
    "flex",
    "unsplit",
    "openvino",
    "onnxruntime",
    "keep",
)
_OP = "tiles eager op"
_OUR_OTHER_FORMS = {
    "tiles 16-bit cache": "vs our 16-bit cache",
    "our op, contiguous": "vs our contiguous cache",
    "our op, forward alone": "vs our forward alone",
}


def ratio(case: dict[str, Any], peer: str, clock: str, ours: str = "tiles") -> float | None:
    """How many times faster we are."""
    times = case.get(clock, {})
    return times[peer]["us"] / times[ours]["us"] if peer in times and ours in times else None


def clock_of(case: dict[str, Any]) -> str:
    return "device" if "tiles" in case.get("device", {}) else "wall"


def fastest_peer(case: dict[str, Any]) -> str:
    times = case[clock_of(case)]
    return min(peers_of(case), key=lambda peer: times[peer]["us"], default="")


def peers_of(case: dict[str, Any]) -> tuple[str, ...]:
    return tuple(peer for peer in _PEERS if peer in case[clock_of(case)])


def by_group(run: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    groups: dict[str, list[dict[str, Any]]] = {}
    for case in run["cases"]:
        if "error" not in case:
            groups.setdefault(case["group"], []).append(case)
    return groups


def _compile_row(case: dict[str, Any]) -> dict[str, Any]:
    row = {"case": case["name"]}
    for state in ("cold", "warm"):
        ours, stock = (case["first_call_s"][name][state] for name in ("tiles", "stock"))
        row |= {
            f"{state}, s (stock)": f"{ours:.1f} ({stock:.1f})",
            f"{state}: vs stock": stock / ours,
        }
    return row


def _row(case: dict[str, Any], ceilings: dict[str, float]) -> dict[str, Any]:
    if "seconds" in case:
        return {"case": case["name"], "seconds": f"{case['seconds']:.2f} s"}
    if "first_call_s" in case:
        return _compile_row(case)
    clock = clock_of(case)
    times = case[clock]
    row: dict[str, Any] = {
        "case": case["name"],
        "ours, µs": f"{times['tiles']['us']:.1f} ±{times['tiles']['spread']:.0%}",
    }
    row |= {f"vs {peer}": ratio(case, peer, clock) for peer in _PEERS}
    fastest = fastest_peer(case)
    row["vs best peer"] = ratio(case, fastest, clock)
    row["eager op vs best peer"] = ratio(case, fastest, clock, _OP)
    row |= {title: ratio(case, name, clock) for name, title in _OUR_OTHER_FORMS.items()}
    if clock == "device":
        peer = "stock" if "stock" in case["wall"] else "eager"
        row[f"with host: vs {peer}"] = ratio(case, peer, "wall")
        row["with host: eager op vs eager"] = (
            ratio(case, "eager", "wall", _OP) if not case["flops"] else None
        )
    if case.get("tokens"):
        ours, stock = (case["tokens"] / times[name]["us"] * 1e6 for name in ("tiles", "stock"))
        row["tokens/s (stock)"] = f"{ours:.1f} ({stock:.1f})"
    if "peak_mb" in case:
        row["peak MB (stock)"] = f"{case['peak_mb']['tiles']} ({case['peak_mb']['stock']})"
    if work := next((name for name in ("flops", "bytes") if case[name]), None):
        best = min(times[name]["us"] for name in ("tiles", _OP) if name in times)
        only_reads = case["group"] in ("quantised op", "quantised caches") and "read" in ceilings
        ceiling = ceilings[case["dtype"] if work == "flops" else "read" if only_reads else work]
        row["of ceiling"] = f"{case[work] / best * 1e6 / ceiling:.0%}"
    return row


def _machine(run: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    ceilings = dict(run["ceilings"])
    bandwidth = ceilings.pop("bytes") / 1e9
    reading = f", a read at {ceilings.pop('read') / 1e9:.0f} GB/s" if "read" in ceilings else ""
    rates = " and ".join(f"{rate / 1e12:.3g} TFLOP/s in {name}" for name, rate in ceilings.items())
    return (
        f"{run['hardware']}; {run['dtype']}; {versions}; {run['date']}. "
        f"Ceilings in this run: matmuls at {rates}, a copy at {bandwidth:.0f} GB/s{reading}."
    )


def _table(rows: list[dict[str, Any]]) -> str:
    keys = dict.fromkeys(key for row in rows for key in row)
    columns = [key for key in keys if any(row.get(key) is not None for row in rows)]
    cells = [[row.get(key) for key in columns] for row in rows]
    return tabulate(cells, columns, "github", floatfmt=".2f")


def _means(rows: list[dict[str, Any]]) -> dict[str, float]:
    """Geometric, of each column of ratios."""
    ratios = [(key, x) for row in rows for key, x in row.items() if isinstance(x, float)]
    return {
        column: statistics.geometric_mean(x for key, x in ratios if key == column)
        for column, _ in ratios
    }


def mean_ratios(cases: list[dict[str, Any]], run: dict[str, Any]) -> dict[str, float]:
    return _means([_row(case, run["ceilings"]) for case in cases])


def _extent(values: list[float], form: str) -> str | None:
    ends = dict.fromkeys(format(end(values), form) for end in (min, max) if values)
    return " to ".join(ends) or None


def _summary_row(title: str, cases: list[dict[str, Any]], run: dict[str, Any]) -> dict[str, Any]:
    rows = [_row(case, run["ceilings"]) for case in cases]
    means, fastest = _means(rows), list(map(fastest_peer, cases))
    spreads = [
        case[clock_of(case)][name]["spread"]
        for case, peer in zip(cases, fastest)
        for name in ("tiles", peer)
    ]
    return {
        "Group (cases)": f"{title} ({len(cases)})",
        "Peers, the fastest in bold": ", ".join(
            f"**{peer}**" if peer in fastest else peer for peer in peers_of(cases[0])
        ),
        "vs fastest": means["vs best peer"],
        "Range": _extent([row["vs best peer"] for row in rows if len(rows) > 1], ".2f"),
        "vs stock": means.get("vs stock"),
        "Eager op vs fastest": means.get("eager op vs best peer"),
        "Spread": f"±{max(spreads):.0%}",
    }


def summarise(run: dict[str, Any]) -> str:
    """A row for each group's cases that have one dtype and the same peers."""
    timed: dict[tuple[str, tuple[str, ...]], list[dict[str, Any]]] = {}
    first_calls = []
    for group, cases in by_group(run).items():
        if "wall" not in cases[0]:
            rows = [_row(case, run["ceilings"]) for case in cases]
            first_calls.append(
                _table([{group.capitalize(): row.pop("case"), **row} for row in rows])
            )
            continue
        for case in cases:
            title = group if case["dtype"] == run["dtype"] else f"{group}, {case['dtype']}"
            timed.setdefault((title, peers_of(case)), []).append(case)
    summary = _table([_summary_row(title, cases, run) for (title, _), cases in timed.items()])
    return "\n\n".join([_machine(run), summary, *first_calls, *_failures(run)])


def _failures(run: dict[str, Any]) -> list[str]:
    failed = (case for case in run["cases"] if "error" in case)
    return [f"FAILED {case['group']}: {case['name']}: {case['error']}" for case in failed]


def render(run: dict[str, Any]) -> str:
    parts = [_machine(run)]
    for group, cases in by_group(run).items():
        rows = [_row(case, run["ceilings"]) for case in cases]
        if len(rows) > 1 and (means := _means(rows)):
            rows.append({"case": "geometric mean", **means})
        parts += [f"### {group}", _table(rows)]
    return "\n\n".join([*parts, *_failures(run)])


if __name__ == "__main__":
    print(render(json.loads(Path(sys.argv[1]).read_text())))
