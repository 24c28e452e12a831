"""Attention inside a compiled `torch.func.jvp`."""

import math

import pytest
import torch

from tests.helpers import arange, qkv, randn
from tests.patterns.harness import assert_matches_eager, recognised, rewritten


def logits(q, k):
    return (q @ k.mT / 4).masked_fill(arange(k.size(2)) > arange(q.size(2))[:, None], -math.inf)


def written_late(q, k, v, bias):
    late = torch.zeros(bias.shape, device=bias.device)
    view = late[None]
    late.add_(bias)
    return (logits(q, k) + view).softmax(-1) @ v


def without_gradient(q, k, v, bias):
    with torch.no_grad():  # which leaves the tangent
        scores = logits(q, k)
    return scores.softmax(-1) @ v


FUSED = {
    "causal": lambda q, k, v, bias: logits(q, k).softmax(-1) @ v,
    "a bias": lambda q, k, v, bias: (logits(q, k) + bias).softmax(-1) @ v,
    "a detached bias": lambda q, k, v, bias: (logits(q, k) + bias.detach()).softmax(-1) @ v,
    "a detached key": lambda q, k, v, bias: logits(q, (k * 2).detach()).softmax(-1) @ v,
    "a gain": lambda q, k, v, bias: (logits(q, k).softmax(-1) * bias[0]) @ v,
    "a sink": lambda q, k, v, bias: (
        torch.cat([logits(q, k), bias[0].expand(2, 2, 20, 1)], -1).softmax(-1)[..., :-1] @ v
    ),
    "no softmax": lambda q, k, v, bias: logits(q, k).sigmoid() @ v,
}
LEFT_ALONE = {
    "detached scores": lambda q, k, v, bias: logits(q, k).detach().softmax(-1) @ v,
    "a weight for each key": lambda q, k, v, bias: (logits(q, k).softmax(-1) * bias) @ v,
    "written late": written_late,
    "without gradient": without_gradient,
}


def with_tangents(function):
    def f(*args):
        return torch.func.jvp(function, args, tuple(x.detach().cos() for x in args))

    return f


def inputs(grad=False):
    return *qkv(20, 30, 8, grad=grad), randn(30, grad=grad)


@pytest.mark.parametrize("name", FUSED | LEFT_ALONE)
def test_tangents(name):
    function = with_tangents((FUSED | LEFT_ALONE)[name])
    compiled, sites = rewritten(function)
    assert_matches_eager(compiled, function, inputs())
    assert [site.fused for site in sites] == [name in FUSED]


@pytest.mark.parametrize("grad", [False, True])
def test_through_inductor(grad):
    assert "not fused" not in recognised(with_tangents(FUSED["a bias"]), *inputs(grad))


def test_under_no_grad_and_beside_a_site_that_trains():
    def f(*args):
        with torch.no_grad():
            target = with_tangents(FUSED["a detached bias"])(*args)[1]
        return FUSED["causal"](*args) - target

    compiled, sites = rewritten(f)
    assert_matches_eager(compiled, f, inputs(grad=True))
    assert [site.fused for site in sites] == [True, True]


def test_a_tangent_of_a_tangent_is_left_alone():
    function = with_tangents(with_tangents(FUSED["causal"]))
    compiled, sites = rewritten(function)
    assert_matches_eager(compiled, function, inputs())
    assert [site.fused for site in sites] == [False]
