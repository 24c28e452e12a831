"""A repeated call runs from its plan, and must do all that the first call did."""

import gc
import weakref
from functools import partial

import pytest
import torch

import torch_tiles as tiles
from tests.helpers import DEVICE, arange, coin, observe, qkv, randn
from torch_tiles import plans
from torch_tiles.ops import checks


def step_with_a_mask(scores, m, l, mask):
    return tiles.softmax_tile(scores, (m, l), mask=mask)


def attend_with_all(q, k, v, bias, offsets, sinks):
    options = dict(is_causal=True, query_offset=offsets, sinks=sinks, return_state=True)
    return tiles.attention(q, k, v, bias, **options)


def linear(x, weight, bias):
    """The CPU's kernel would convert a bias of another dtype, and then keeps no plan."""
    return tiles.plane_vec_matmul(x, weight, checks.autocast(bias))


def shaped(*shapes):
    return [randn(*shape, grad=True) for shape in shapes]


CALLS = {
    "attention": lambda: (tiles.attention, qkv(5, 9, 8, grad=True)),
    "three axes": lambda: (tiles.attention, qkv(5, 9, 8, (2,), grad=True)),
    "shared keys": lambda: (tiles.attention, shaped((2, 2, 5, 8), (9, 8), (9, 8))),
    "a tile map": lambda: (tiles.attention, [*qkv(20, 300, 8, (1, 1), grad=True), coin(300)]),
    "every tensor": lambda: (
        attend_with_all,
        [*qkv(5, 9, 8, grad=True), *shaped((5, 9)), arange(2) + int(coin()), *shaped((2,))],
    ),
    "dropout": lambda: (partial(tiles.attention, dropout_p=0.5), qkv(5, 9, 8, grad=True)),
    "softmax": lambda: (lambda x, bias: tiles.softmax(x, mask=bias), shaped((5, 9), (9,))),
    "softmax_tile": lambda: (step_with_a_mask, shaped((5, 9), (5,), (5,), (5, 9))),
    "linear": lambda: (linear, shaped((2, 3, 9), (9, 5), (5,))),
    "relay": lambda: (partial(tiles.split_k_relay, splits=2), shaped((3, 200), (200,))),
}


@pytest.fixture(autouse=True)
def no_plans(monkeypatch):
    monkeypatch.setattr(plans, "cache", {})


@pytest.mark.parametrize("mode", ["inference", "training", "autocast"])
@pytest.mark.parametrize("name", CALLS)
def test_a_repeat_on_new_data_gives_what_a_first_call_gives(name, mode, monkeypatch):
    def run(args):
        torch.manual_seed(1)
        with (
            torch.set_grad_enabled(mode != "inference"),
            torch.autocast(DEVICE, torch.bfloat16, enabled=mode == "autocast"),
        ):
            return observe(function, args)

    (function, first), (_, second) = CALLS[name](), CALLS[name]()
    wanted = run(second)
    plans.cache.clear()
    run(first)
    monkeypatch.setattr(checks, "tensors", None)  # a call that is not planned would fail
    torch.testing.assert_close(run(second), wanted, rtol=0, atol=0, check_stride=True)


def test_a_plan_made_for_one_tensor_in_three_places_serves_three():
    args = qkv(9, 9, 8)
    wanted = tiles.attention(*args)
    plans.cache.clear()
    tiles.attention(*[args[0]] * 3)
    assert torch.equal(tiles.attention(*args), wanted)


@pytest.mark.parametrize("name", CALLS)
def test_a_plan_keeps_no_tensor_alive(name):
    function, args = CALLS[name]()
    tensors = [weakref.ref(x) for x in (*args, *observe(function, args))]
    del args
    gc.collect()
    assert plans.cache and not any(x() is not None for x in tensors)


def test_an_equal_value_of_another_type_is_still_checked():
    args = qkv(5, 9, 8)
    tiles.attention(*args, window=(1, 0))
    with pytest.raises(TypeError, match="window"):
        tiles.attention(*args, window=(True, 0))


def test_a_lazily_negated_tensor_is_read_as_negated():
    x = randn(3, 8)
    for _ in range(2):
        torch.testing.assert_close(tiles.softmax(x), x.softmax(-1))
        torch.testing.assert_close(tiles.softmax(torch._neg_view(x)), (-x).softmax(-1))


def test_a_planned_call_has_second_derivatives():
    x = randn(3, 8, grad=True)

    def curvature(softmax):
        (slope,) = torch.autograd.grad(softmax(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    for _ in range(2):
        torch.testing.assert_close(curvature(tiles.softmax), curvature(lambda y: y.softmax(-1)))
