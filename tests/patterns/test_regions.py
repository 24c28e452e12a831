"""A mask that is made outside a checkpointed region is followed into it."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

from tests.helpers import arange, coin, randn
from tests.patterns.harness import OPTIONS, assert_matches_eager, assert_same, rewritten

LENGTH = 75


def by_hand(x, mask):
    return (x @ x.mT / 4).masked_fill(~mask, -1e9).softmax(-1) @ x


def by_sdpa(x, mask):
    return F.scaled_dot_product_attention(x, x, x, mask)


def layers(layer, x, mask):
    for _ in range(2):
        x = checkpoint(layer, x, mask, use_reentrant=False)
    return x


def causal(padding):
    steps = arange(padding.size(1))
    return padding[:, None, None] & (steps <= steps[:, None])


def inputs(length=LENGTH):
    return randn(2, 2, length, 16, grad=True), coin(2, length)


@pytest.mark.once
@pytest.mark.smoke
def test_no_square_mask_is_built_and_its_source_may_be_written_before_the_backward():
    def f(x, padding):
        return layers(by_hand, x, causal(padding))

    def gradient(function, x, padding):
        out = function(x, padding)
        padding.logical_not_()
        return out, torch.autograd.grad(out, x, out.detach())

    x, padding = inputs()
    compiled = torch.compile(f, backend="tiles", options=OPTIONS, fullgraph=True)
    found, modules = run_and_get_code(gradient, compiled, x, padding.clone())
    assert_same(found, gradient(f, x, padding))
    assert len(modules) == 2 and not re.search(rf"{LENGTH}, {LENGTH}[\])]", "".join(modules))


@pytest.mark.once
@pytest.mark.parametrize("layer", [by_hand, by_sdpa])
def test_dynamic_lengths(layer):
    def f(x, padding):
        return layers(layer, x, causal(padding))

    compiled, sites = rewritten(f, dynamic=True)
    for length in (LENGTH, 30):
        assert_matches_eager(compiled, f, inputs(length))
    assert [site.mask for site in sites] == ["padding[b, k] & (k <= q)"] * 2


@pytest.mark.once
@pytest.mark.parametrize("written", ["mask", "padding"])
def test_a_write_between_the_making_and_the_region(written):
    def f(x, padding):
        mask = causal(padding)
        (mask if written == "mask" else padding)[..., :5] = True
        return layers(by_hand, x, mask)

    compiled, sites = rewritten(f)
    assert_matches_eager(compiled, f, inputs())
    assert [site.fused for site in sites] == [True, True]


@pytest.mark.once
def test_a_region_that_uses_its_mask_for_more_is_still_handed_it():
    def layer(x, bias):
        return (x @ x.mT / 4 + bias).softmax(-1) @ x + bias.exp().mean(-1, keepdim=True)

    def f(x, padding):
        return layers(layer, x, torch.where(causal(padding) | (arange(LENGTH) == 0), 0, -math.inf))

    compiled, sites = rewritten(f)
    assert_matches_eager(compiled, f, inputs())
    assert [site.mask for site in sites] == ["(padding[b, k] & (k <= q)) | (k == 0)"] * 2


@pytest.mark.once
def test_a_random_mask_is_drawn_once():
    def f(x):
        mask = (torch.rand_like(x[0, 0, :, 0]) < 0.5) | (arange(LENGTH) <= arange(LENGTH)[:, None])
        return layers(by_sdpa, x, mask), mask

    x = inputs()[0]
    found, mask = rewritten(f)[0](x)
    assert_same(found, layers(by_sdpa, x, mask))


@pytest.mark.once
def test_a_region_with_no_fused_site_stays_as_it_is():
    def layer(x, mask):
        weights = (x @ x.mT).masked_fill(~mask, -1e9).softmax(-1)
        return weights.square() @ x

    def f(x, padding):
        return layers(layer, x, causal(padding))

    compiled, sites = rewritten(f)  # which asserts it
    assert_matches_eager(compiled, f, inputs())
    assert [site.fused for site in sites] == [False, False]
