"""A site that we decline gets Inductor's own fusion, wherever that gives eager's result."""

import math

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from inductor_ext.match.reader import Declined
from tests.helpers import qkv, randn
from tests.patterns.harness import assert_matches_eager

pytestmark = pytest.mark.once


@pytest.fixture(autouse=True)
def every_site_is_declined(monkeypatch):
    def decline(*_):
        raise Declined("of the test")

    monkeypatch.setattr("inductor_ext.match.find.match_attention", decline)


def is_fused_by_inductor(function, *args):
    compiled = torch.compile(function, backend="tiles")
    _, modules = run_and_get_code(assert_matches_eager, compiled, function, args)
    return "torch.ops.aten._scaled_dot_product" in "".join(modules)


def plain(q, k, v):
    return (q @ k.transpose(-2, -1) / 4.0).softmax(-1) @ v


def masked(q, k, v, mask):
    return (q @ k.transpose(-2, -1) / 4 + mask).softmax(-1) @ v


def with_dead_rows(*fills):
    mask = randn(2, 1, 24, 24)
    for row, fill in enumerate(fills):
        mask[0, :, row] = fill
    return mask


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.cpu
def test_without_a_mask(grad):
    assert is_fused_by_inductor(plain, *qkv(24, 24, 16, grad=grad))


@pytest.mark.cpu
def test_training_with_an_integer_scale():
    assert is_fused_by_inductor(
        lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v, *qkv(24, 24, 16, grad=True)
    )


@pytest.mark.cpu
def test_fully_masked_rows():
    assert is_fused_by_inductor(masked, *qkv(24, 24, 16), with_dead_rows(-math.inf, -1e30))


def test_gradients_of_fully_masked_rows():
    is_fused_by_inductor(masked, *qkv(24, 24, 16, grad=True), with_dead_rows(-1e30))


def test_a_mask_with_its_heads_innermost():
    def f(q, k, v, bias):
        return masked(q, k, v, bias.permute(2, 0, 1))

    is_fused_by_inductor(f, *qkv(32, 32, 16, (1, 12)), randn(32, 32, 12))


def test_a_nan_query_among_few_keys():
    q, k, v = qkv(8, 8, 16)
    q[0, 0, 2, 0] = math.nan
    is_fused_by_inductor(plain, q, k, v)
