"""One process tests one route, since Triton's interpreter can't share a process with its compiler.

With TRITON_INTERPRET=1 that is the Triton route on CPU tensors. Otherwise it is the GPU if there
is one, and the CPU route if not. Under `python -m tests.mock_gpu`, that GPU computes nothing.
"""

import os
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import DEVICE, INTERPRETING, TRITON

if INTERPRETING:
    from inductor_ext.testing import use_interpreter

    use_interpreter()

MOCKED = "MOCK_GPUS" in os.environ and DEVICE == "cuda"
if MOCKED:
    from tests.mock_gpu import control

    control.Compiler.shorten()
    control.compare_only_layouts()

# Last on the path, so each serves only on a machine that lacks the real package.
sys.path.append(str(Path(__file__).parent / "stand_ins"))

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

NEEDS = {
    "gpu": DEVICE == "cuda",
    "cpu": DEVICE == "cpu",
    "triton": TRITON,
    "once": not INTERPRETING,
    "reads_values": not MOCKED,
}
collect_ignore = [] if MOCKED else ["mock_gpu"]


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu: relies on what PyTorch does for CPU tensors")
    config.addinivalue_line("markers", "reads_values: branches on values, which the mock GPU lacks")


def pytest_collection_modifyitems(config, items):
    def runs(item):
        return all(met for need, met in NEEDS.items() if item.get_closest_marker(need))

    config.hook.pytest_deselected(items=[item for item in items if not runs(item)])
    items[:] = filter(runs, items)


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def no_fault_in_the_recogniser(caplog):
    """A fault only leaves a site unfused, so it would pass unseen."""
    yield
    faults = [
        r for r in caplog.get_records("call") if r.name.startswith("inductor_ext") and r.exc_info
    ]
    if faults:
        raise faults[0].exc_info[1]
