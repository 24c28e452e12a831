"""The first thing to run on a GPU: compiled attention in 16 and 32 bits, against float64."""

import pytest
import torch

from benchmarks.attention_cases import by_hand, by_sdpa, data_for
from tests.helpers import DEVICE, assert_accurate, qkv
from tests.patterns.harness import OPTIONS

pytestmark = pytest.mark.gpu
LENGTH = 2200 if DEVICE == "cuda" else 130  # on an H100, long enough for the largest tiles


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "spelling, variant, size",
    [
        (by_hand, "causal", 128),
        (by_hand, "softcap window", 64),
        (by_hand, "t5", 64),
        (by_hand, "left-padded", 80),
        (by_hand, "sinks", 64),
        (by_sdpa, "packed", 128),
    ],
)
def test_training(spelling, variant, size, dtype):
    heads = 8 if DEVICE == "cuda" else 2
    data = data_for(variant, 2, heads, LENGTH).to(DEVICE)
    data = data.to(dtype).requires_grad_() if data.is_floating_point() else data
    args = *qkv(LENGTH, LENGTH, size, (2, heads), dtype=dtype, grad=True), data
    function = spelling(variant)
    compiled = torch.compile(function, backend="tiles", options=OPTIONS)
    used = variant in ("t5", "sinks")
    assert_accurate(compiled, function, *args[:3], data if used else data.detach())
