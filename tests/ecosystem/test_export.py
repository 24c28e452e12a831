import subprocess
import sys
from pathlib import Path

import pytest
import torch

import inductor_ext
import torch_tiles
from tests.helpers import DEVICE, arange, coin, qkv, randn
from tests.patterns.harness import OPTIONS, assert_same

pytestmark = pytest.mark.once


class CallsOps(torch.nn.Module):
    def forward(self, q, k, v, keep, weight):
        out = torch_tiles.attention(q, k, v, keep, window=(90, 0), softcap=9.0)
        return torch_tiles.softmax(torch_tiles.split_k_relay(out, weight, splits=2), causal=True)


@pytest.mark.parametrize("decomposed", [False, True])
def test_saved_programs_load_in_a_new_process(decomposed, tmp_path):
    args = (*qkv(70, 300), coin(300), randn(32, 5))
    program = torch.export.export(CallsOps(), args)
    torch.export.save(
        program.run_decompositions() if decomposed else program, tmp_path / "program.pt2"
    )
    torch.save((args, CallsOps()(*args)), tmp_path / "data.pt")
    script = """
import torch, torch_tiles
args, wanted = torch.load("data.pt")
torch.testing.assert_close(torch.export.load("program.pt2").module()(*args), wanted)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.smoke
@pytest.mark.parametrize("form", ["whole", "decomposed"])
def test_programs_of_format_1_give_the_results_that_they_gave_then(form):
    """They call every op, and were exported by version 0.1.0 on torch 2.11."""
    stored = Path(__file__).parent / "stored"
    args, wanted = torch.load(stored / "format1-results.pt")
    assert_same(torch.export.load(stored / f"format1-{form}.pt2").module()(*args), wanted)


class Windowed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(32, 96, device=DEVICE)

    def forward(self, x, keep):
        q, k, v = self.project(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        steps = arange(x.size(1))
        visible = ((steps[:, None] - steps).abs() < 50) & keep[:, None, None]
        return (q @ k.mT / 4).masked_fill(~visible, -1e9).softmax(-1) @ v


@torch.no_grad()
def test_aot_inductor_with_a_dynamic_length(tmp_path):
    model, length = Windowed(), {1: torch.export.Dim("length", min=2, max=4096)}
    program = torch.export.export(
        model, (randn(2, 300, 32), coin(2, 300)), dynamic_shapes=(length, length)
    )
    before = str(program)
    path = inductor_ext.aoti_compile_and_package(
        program, package_path=str(tmp_path / "model.pt2"), options=OPTIONS
    )
    assert str(program) == before and b"scored_attention" in (tmp_path / "model.pt2").read_bytes()
    args = randn(2, 411, 32), coin(2, 411)
    assert_same(torch._inductor.aoti_load_package(path)(*args), model(*args))
