"""What is run on a real GPU, where a fault in the tool would waste the run."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from benchmarks import attention_cases, measure, model_cases, op_cases, tables, tune
from benchmarks.__main__ import describe_machine, is_headline
from inductor_ext import check
from tests.mock_gpu.control import activity, kinds

pytestmark = pytest.mark.gpu
ROOT = Path(__file__).parents[2]
# The sanitizer's options, and then a program.
FAKE_SANITIZER = '#!/bin/sh\nwhile [ "${1#--}" != "$1" ]; do shift 2; done\nexec "$@"\n'
SHORT_COMPILER = "from tests.mock_gpu.control import Compiler\nCompiler.shorten()\n"


def script(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


def bare_python(folder):
    """One with this one's packages, but for ours and `expecttest`."""
    packages = folder / "packages"
    packages.mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in path.name for name in ("torch_tiles", "inductor_ext", "expecttest")):
            (packages / path.name).symlink_to(path)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    (site,) = folder.glob("venv/lib/*/site-packages")
    (site / "packages.pth").write_text(str(packages))
    (site / "sitecustomize.py").write_text(SHORT_COMPILER)
    return folder / "venv" / "bin" / "python"


def test_gpu_sh_needs_only_the_tracked_files(tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    for name in ("benchmarks", "docs", "inductor_ext", "tests", "torch_tiles"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, source)
    script(tmp_path / "compute-sanitizer", FAKE_SANITIZER)
    environment = {
        k: x for k, x in os.environ.items() if not k.startswith(("PYTHONPATH", "PYTEST"))
    }
    environment |= dict(
        PYTHON=str(bare_python(tmp_path)), PATH=f"{tmp_path}:{os.environ['PATH']}", LIMIT="3000",
        TESTS="test_a_fill_survives and 1e+30 or test_triangles", CASES="decoding: batch 1,",
        PYTEST_XDIST_AUTO_NUM_WORKERS="0",
    )  # fmt: skip
    steps = ["values", "headline", "sanitizer", "tests"]
    done = subprocess.run([source / "benchmarks" / "gpu.sh", out, *steps], env=environment)
    logs = {step: (out / f"{step}.log").read_text() for step in steps}
    assert done.returncode == 0, "\n".join(log[-3000:] for log in logs.values())
    assert "1 passed" in logs["values"] and "2 passed" in logs["tests"]
    assert logs["sanitizer"].count("launched the templates") == 2
    (case,) = json.loads((out / "headline.json").read_text())["cases"]
    assert {"tiles", "stock"} <= set(case["device"])


def test_the_headline_cases_compile_in_one_round():
    cases = [case for module in (op_cases, attention_cases, model_cases) for case in module.cases()]
    groups = [case.group for case in cases if is_headline(case)]
    assert len(groups) <= 16 and len(set(groups)) == 5


def test_a_benchmark_of_an_op_gives_a_table(tmp_path):
    case = next(case for case in op_cases.cases() if case.group == "split_k_relay")
    result = measure.run_case((case, True, script(tmp_path / "lock", "")))
    assert "error" not in result, result["error"]
    assert "vs unsplit" in tables.render(describe_machine() | {"cases": [result]})


def test_the_tuner_runs_the_tiles_that_it_names():
    workload = next(w for w in tune.workloads() if w.name == "decode 1 1 2048")
    calls = workload.build()[:1]
    for candidate in workload.candidates[:2]:
        with tune.forced(candidate):
            assert list(tune.microseconds(calls)) == ["attention"]
            assert activity(calls[0])[-1].programs == 8 * candidate.runs


@pytest.mark.parametrize("device", ["cuda:1", "cuda:3"])
def test_the_check(device, capsys):
    assert ("ours" in kinds(check.main, ["--device", device])) == (device == "cuda:1")
    printed = capsys.readouterr().out
    assert "Mock" in printed and printed.count(" ok ") == 16, printed
