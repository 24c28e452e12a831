"""Packed rows on a GPU: a wait to count them, and none where that can't pay."""

import pytest
import torch

import inductor_ext
from tests.helpers import observe
from tests.mock_gpu.control import empty, kinds
from tests.padding.pieces import Model

pytestmark = pytest.mark.gpu
MODEL = Model(("causal sdpa", "mlp"), "mean pooling")


def run(batch, grad=False, **settings):
    """Its padding site, and what a second call asks of the GPU."""
    args = (
        empty(batch, 1024, 256, grad=grad),
        empty(256, 256, grad=grad),
        empty(batch, 1024, dtype=torch.bool),
    )
    compiled = torch.compile(MODEL.run, backend="tiles", **settings)
    with inductor_ext.record() as report:
        observe(compiled, args)
    (site,) = (site for site in report.sites if site.kind == "padding")
    return site, kinds(compiled, *args)


@torch.enable_grad()
def test_large_work_is_packed_and_waits_only_before_its_layers(monkeypatch):
    def half_of_the_rows(live, nonzero=torch.Tensor.nonzero):
        nonzero(live)  # it waits, but the mock has no values to count
        return empty(len(live) // 2, 1, dtype=torch.int64)

    monkeypatch.setattr(torch.Tensor, "nonzero", half_of_the_rows)
    site, asked = run(512, grad=True)
    assert site.fused and asked.count("wait") == 2  # for the pooled rows, and for their keys
    assert "wait" not in asked[asked.index("ours") :]


def test_small_work_keeps_its_rows():
    site, asked = run(2)
    assert "too small" in site.reason and "wait" not in asked


def test_cuda_graphs_keep_the_rows():
    site, _ = run(1280, mode="reduce-overhead")
    assert "CUDA graph" in site.reason


def test_a_users_own_capture_lists_all_rows_without_waiting():
    live = empty(100, dtype=torch.bool)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        indices, before = torch.ops.tiles.list_rows(live)
    assert (len(indices), len(before)) == (100, 101)
