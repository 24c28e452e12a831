"""A run's data as Markdown tables."""

from __future__ import annotations

import statistics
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
    fastest = min(
        (peer for peer in _PEERS if peer in times), key=lambda peer: times[peer]["us"], default=""
    )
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


def render(run: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    ceilings = dict(run["ceilings"])
    bandwidth = ceilings.pop("bytes") / 1e9
    reading = f", a read at {ceilings.pop('read') / 1e9:.0f} GB/s" if "read" in ceilings else ""
    rates = " and ".join(f"{rate / 1e12:.3g} TFLOP/s in {name}" for name, rate in ceilings.items())
    parts = [
        f"{run['hardware']}; {run['dtype']}; {versions}; {run['date']}. "
        f"Ceilings in this run: matmuls at {rates}, a copy at {bandwidth:.0f} GB/s{reading}."
    ]
    for group, cases in by_group(run).items():
        rows = [_row(case, run["ceilings"]) for case in cases]
        columns = list(
            dict.fromkeys(key for row in rows for key, value in row.items() if value is not None)
        )
        numbers = {
            key: [row[key] for row in rows if isinstance(row.get(key), float)] for key in columns
        }
        if len(rows) > 1:
            rows.append(
                {"case": "geometric mean"}
                | {key: statistics.geometric_mean(xs) for key, xs in numbers.items() if xs}
            )
        parts += [
            f"### {group}",
            tabulate(
                [[row.get(key) for key in columns] for row in rows],
                columns,
                "github",
                floatfmt=".2f",
            ),
        ]
    parts += [
        f"FAILED {case['group']}: {case['name']}: {case['error']}"
        for case in run["cases"]
        if "error" in case
    ]
    return "\n\n".join(parts)
