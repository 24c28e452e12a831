"""Quantised weights, from the call to the launch."""

import pytest
import torch
import torch.nn.functional as F

import torch_tiles
from tests.mock_gpu.control import T4, empty, kinds, peak_bytes

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("rows", [1, 8])
def test_the_op_is_one_launch(rows):
    x, w, scales = empty(rows, 4096), empty(512, 2048, dtype=torch.uint8), empty(512, 32)

    def call():
        return torch_tiles.plane_vec_matmul(x, w.T, scales=scales.T, zero_points=scales.T, bits=4)

    call()
    assert kinds(call) == ["ours"]


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_a_layer_with_its_epilogue_is_one_launch_and_no_copy(dtype):
    def layer(x, w, scales, bias):
        return F.gelu(F.linear(x, w.to(x.dtype)) * scales + bias)

    compiled = torch.compile(layer, backend="tiles", fullgraph=True)
    args = empty(4, 1024), empty(16384, 1024, dtype=dtype), empty(16384), empty(16384)
    compiled(*args)
    assert kinds(compiled, *args) == ["ours"]
    assert peak_bytes(compiled, *args) < args[1].nbytes // 16


def test_a_card_without_triton_runs_it_in_pytorch():
    x, w = empty(2, 64, dtype=torch.float16, device=T4), empty(64, 8, dtype=torch.int8, device=T4)
    assert "ours" not in kinds(torch_tiles.plane_vec_matmul, x, w, scales=x[0, :8])
