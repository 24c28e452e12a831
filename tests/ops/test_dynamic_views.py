"""Compiled kernels take an aligned stride on trust, so one that isn't must never reach them."""

import pytest
import torch

import torch_tiles
from tests.helpers import observe, randn
from tests.patterns.harness import assert_same


@pytest.mark.triton
@pytest.mark.parametrize(
    "forget", [False, pytest.param(True, marks=pytest.mark.smoke)], ids=["guards", "disk cache"]
)
def test_aligned_views_and_then_others(forget):
    def attend(query, key):
        return torch_tiles.attention(query, key, key, is_causal=True)

    compiled = torch.compile(attend, backend="tiles", dynamic=True)
    for length, width, start in [(30, 56, 8), (41, 72, 8), (30, 53, 8), (30, 56, 5)]:
        if forget:
            torch.compiler.reset()
        wholes = (randn(2, 3, length, width, dtype=torch.half) for _ in range(2))
        args = [x[..., start : start + 16].requires_grad_() for x in wholes]
        assert_same(observe(compiled, args), observe(attend, args))
