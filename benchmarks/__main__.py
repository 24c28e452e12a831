"""Time torch-tiles beside its peers on the device at hand, after checking each result."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import platform
import tempfile
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from benchmarks import (
    attention_cases,
    compile_cases,
    measure,
    model_cases,
    op_cases,
    padding_cases,
    quantized_cases,
    tables,
    variant_cases,
    workflow_cases,
)
from benchmarks.case import DTYPE, GPU, Case

# Without these, fresh large allocations fault in page by page, which slows only our peers.
_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 35)}


def is_headline(case: Case) -> bool:
    """At most 16, which compile in one round: each kind of attention at one size."""
    if case.group in ("hand-written", "SDPA with a mask"):
        return "x6000x" in case.name
    trains = case.group == "training" and case.name.startswith(("softcap 1x24", "window 1x24"))
    return trains or case.group in ("plain", "decoding")


def describe_machine() -> dict[str, Any]:
    cpu = next(
        (
            line.split(":")[1].strip()
            for line in Path("/proc/cpuinfo").read_text().splitlines()
            if "model name" in line
        ),
        platform.machine(),
    )
    return {
        "hardware": torch.cuda.get_device_name()
        if GPU
        else f"{cpu}, {torch.get_num_threads()} cores, {torch.backends.cpu.get_cpu_capability()}",
        "dtype": str(DTYPE).removeprefix("torch."),
        "date": date.today().isoformat(),
        "versions": {
            name: metadata.version(name) for name in ("torch", "triton", "numba", "transformers")
        },
        "ceilings": measure.ceilings(),
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "only", nargs="*", help="run cases whose 'group: name' contains one of these"
    )
    parser.add_argument(
        "--quick", action="store_true", help="leave out max-autotune and the slowest cases"
    )
    parser.add_argument(
        "--part", choices=("headline", "rest"), help="only the GPU cases that matter most, or not"
    )
    parser.add_argument(
        "--jobs",
        type=int,
        default=min(os.cpu_count() or 1, 16) if GPU else 1,
        help="cases that compile at once",
    )
    parser.add_argument("--output", type=Path, help="a JSON file, updated after each case")
    options = parser.parse_args()
    chosen = [
        case
        for module in (
            op_cases,
            attention_cases,
            variant_cases,
            model_cases,
            padding_cases,
            quantized_cases,
            workflow_cases,
            compile_cases,
        )
        for case in module.cases()
        if (case.quick or not options.quick)
        and options.part in (None, "headline" if is_headline(case) else "rest")
        and any(part in f"{case.group}: {case.name}" for part in options.only or [""])
    ]
    if not chosen:
        parser.error(f"no case matches {options.only}")
    os.environ.update(_ALLOCATOR, TORCHINDUCTOR_COMPILE_THREADS="1")
    run: dict[str, Any] = {**describe_machine(), "cases": []}
    order = [(case.group, case.name) for case in chosen]
    torch.cuda.empty_cache()
    with (
        multiprocessing.get_context("spawn").Pool(min(options.jobs, len(chosen))) as pool,
        tempfile.NamedTemporaryFile() as lock,
        tqdm(total=len(chosen), disable=None) as progress,
    ):
        for start in range(0, len(chosen), options.jobs):
            jobs = [
                (case, options.quick, lock.name) for case in chosen[start : start + options.jobs]
            ]
            # Each is saved as it ends, in case the run is cut short.
            for result in pool.imap_unordered(measure.run_case, jobs):
                run["cases"].append(result)
                run["cases"].sort(key=lambda done: order.index((done["group"], done["name"])))
                progress.update()
                if options.output:
                    options.output.write_text(json.dumps(run, indent=1) + "\n")
    print(tables.render(run))
    return any("error" in case for case in run["cases"])


if __name__ == "__main__":
    raise SystemExit(main())
