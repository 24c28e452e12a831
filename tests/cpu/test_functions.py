"""The functions that the CPU kernels compute themselves."""

import math

import pytest
import torch

from tests.helpers import TRITON
from torch_tiles.score import expr as E
from torch_tiles.score.program import Program

pytestmark = pytest.mark.skipif(TRITON, reason="the CPU route")


def soft_capped(x, scale, cap):
    """A row of one score has that score for its maximum."""
    text = Program(E.apply("tanh", E.score() * scale) * cap).text
    step = torch.ops.tiles.scored_softmax_step
    return step(x.view(1, 1, -1, 1), text, [], [], None, None, x.dtype)[1].flatten()


@pytest.mark.parametrize("scale, cap", [(1.0, 1.0), (2**-8, 32.0), (0.75, 50.0), (-0.5, -2.0)])
@pytest.mark.parametrize("largest", [0.189, 0.89, 2.09, 3.79, 5.0])
def test_soft_caps_are_exact_to_float32(largest, scale, cap):
    x = torch.linspace(-largest, largest, 1 << 16) / scale
    wanted = (x.double() * scale).tanh() * cap
    torch.testing.assert_close(soft_capped(x, scale, cap).double(), wanted, rtol=2**-22, atol=0)


@pytest.mark.parametrize("odd", [math.nan, math.inf, -math.inf, 1e30, 1e-40])
def test_soft_caps_of_extreme_scores(odd):
    x = torch.randn(1 << 16)
    x[777] = odd
    torch.testing.assert_close(soft_capped(x, 0.02, 50.0), (x * 0.02).tanh() * 50, equal_nan=True)


@pytest.mark.parametrize("base", [0.97, 0.5, 1.0, 10.0, 1 - 2**-20, 0.0, -2.0, math.inf])
def test_powers_of_one_base_are_exact_to_float32(base):
    odd = torch.tensor([0, 3, math.inf, -math.inf, math.nan, 1e30, -1e30])
    x = torch.cat([torch.linspace(-30, 30, 4001), torch.arange(2000.0), odd])
    text = Program(E.apply("pow", base, E.score())).text
    step = torch.ops.tiles.scored_softmax_step
    found = step(x.view(1, 1, -1, 1), text, [], [], None, None, x.dtype)[1].flatten()
    wanted = (torch.tensor(base).double() ** x.double()).float()
    kept = ~wanted.isnan()  # a maximum need not keep a NaN
    torch.testing.assert_close(found[kept], wanted[kept], rtol=2**-22, atol=1e-44)
