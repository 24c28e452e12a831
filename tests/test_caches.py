"""A later process never gets what was compiled from other source."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import inductor_ext
import torch_tiles
from tests.helpers import DEVICE, INTERPRETING, TRITON

SCRIPT = f"""
import torch, inductor_ext.testing, torch_tiles
from torch._dynamo.utils import counters

if {INTERPRETING}:
    inductor_ext.testing.use_interpreter()

def by_hand(x):
    return (x @ x.mT).softmax(-1) @ x

def by_op(x):
    return torch_tiles.attention(x, x, x)

x = torch.ones(1, 1, 4, 16, device="{DEVICE}")
ours = torch.compile(by_hand, backend="tiles", options={{"tiles.kernels": "triton"}})
print(ours(x).mean().item(), torch.compile(by_op)(x).mean().item())
print(counters["aot_autograd"]["autograd_cache_hit"])
"""


def test_changed_source_is_compiled_again(tmp_path):
    for package in (torch_tiles, inductor_ext):
        shutil.copytree(Path(package.__file__).parent, tmp_path / package.__name__)

    def run():
        """The two results, and the number of graphs that came from the cache."""
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
        output = subprocess.check_output(
            [sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment
        )
        return [float(word) for word in output.split()]

    def edit(name, old, new):
        path = tmp_path / "torch_tiles" / name
        path.write_text(path.read_text().replace(old, new))

    assert run() == [1, 1, 0]
    assert run() == [1, 1, 2]
    edit("ops/attention.py", "checks.with_lead(out, lead)", "checks.with_lead(out * 3, lead)")
    edit("triton_device/softmax.py", "acc * (1.0 / l)", "acc * (2.0 / l)")
    assert run() == ([2, 6, 0] if TRITON else [1, 3, 0])
