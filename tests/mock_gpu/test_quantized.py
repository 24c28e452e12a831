"""Quantised weights and caches, from the call to the launch."""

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
    args = empty(4, 1024), empty(32768, 1024, dtype=dtype), empty(32768), empty(32768)
    compiled(*args)
    assert kinds(compiled, *args) == ["ours"]
    assert peak_bytes(compiled, *args) < args[1].nbytes // 16


def test_a_card_without_triton_runs_it_in_pytorch():
    x, w = empty(2, 64, dtype=torch.float16, device=T4), empty(64, 8, dtype=torch.int8, device=T4)
    assert "ours" not in kinds(torch_tiles.plane_vec_matmul, x, w, scales=x[0, :8])


@pytest.mark.parametrize("rows", [1, 256])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_attention_is_one_launch_and_copies_no_cache(rows, dtype):
    def by_hand(query, key, value, k_scale, v_scale):
        key, value = (x.to(query.dtype) * s for x, s in ((key, k_scale), (value, v_scale)))
        return F.scaled_dot_product_attention(query, key, value, enable_gqa=True)

    def op(query, key, value, k_scale, v_scale):
        return torch_tiles.attention(
            query, key, value, enable_gqa=True, k_scale=k_scale, v_scale=v_scale
        )

    cache = [empty(16, 8, 8192, 128, dtype=dtype) for _ in range(2)]
    args = empty(16, 16, rows, 128), *cache, empty(16, 8, 8192, 1), empty(8, 1, 1)
    for function in (op, torch.compile(by_hand, backend="tiles", fullgraph=True)):
        function(*args)
        assert kinds(function, *args) == ["ours"]
        assert peak_bytes(function, *args) < cache[0].nbytes // 4
