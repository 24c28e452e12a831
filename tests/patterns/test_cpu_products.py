"""Products on the CPU: few rows with their columns shared among threads, and many on oneDNN."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import inductor_ext
import torch_tiles
from tests.helpers import TRITON, assert_accurate, coin, qkv, randn
from tests.patterns.harness import assert_matches_eager
from torch_tiles.cpu import products

pytestmark = pytest.mark.skipif(TRITON, reason="the CPU route")


@pytest.fixture(autouse=True)
def three_threads_on_any_processor(monkeypatch):
    monkeypatch.setattr(products, "_is_mkl_on_amd", lambda: True)
    monkeypatch.setattr(products, "_onednn_is_faster", lambda: True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)


@pytest.fixture
def ways(caplog):
    caplog.set_level("DEBUG", "inductor_ext.rewrite.cpu_matmul")
    return lambda: [r.args[-1] for r in caplog.records if r.name.endswith("cpu_matmul")]


def layer(x, weight, bias):
    return F.linear(x, weight, bias)


def by_op(x, weight, bias):
    return torch_tiles.plane_vec_matmul(x, weight.T, bias)


@pytest.mark.parametrize("lead", [(1,), (2, 3), (3, 111)], ids=str)
@pytest.mark.parametrize("by_rows", [True, False])
def test_accuracy_through_each_interface(lead, by_rows):
    weight = randn(200, 3000) if by_rows else randn(3000, 200).T
    args = randn(*lead, 3000) + 1, weight + 1, randn(200)
    for function in (by_op, *(torch.compile(f, backend="tiles") for f in (layer, by_op))):
        assert_accurate(function, layer, *args)


@pytest.mark.parametrize("rows, kernel", [(4, "columns shared"), (500, "oneDNN")])
def test_each_spelling_keeps_eagers_strides(rows, kernel, ways):
    def f(x, w, bias):
        return F.linear(x, w), torch.addmm(bias, x, w.T), x[::2, None] @ w.T, x.mm(w[:7].T)

    args = randn(3000, rows).T, randn(300, 6000)[:, ::2] / 55, randn(rows, 1)
    assert_matches_eager(torch.compile(f, backend="tiles"), f, args)
    assert ways() == [kernel] * 3


def test_one_graph_serves_every_number_of_rows():
    compiled, weight = torch.compile(layer, backend="tiles", dynamic=True), randn(300, 700)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (500, 5, 40):
            assert_accurate(compiled, layer, randn(rows, 700), weight, randn(300))


def test_training_and_autocast_are_left_alone(ways):
    args = randn(4, 3000), randn(300, 3000, grad=True), None
    compiled = torch.compile(layer, backend="tiles")
    compiled(*args)
    with torch.no_grad(), torch.autocast("cpu"):
        compiled(*args)
    assert not ways()
    with torch.no_grad():
        assert not inductor_ext.explain(layer)(*args).sites
    assert ways() == ["columns shared"]


def test_forward_mode_and_vmap():
    def dual(x, weight):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(F.linear(forward_ad.make_dual(x, x * 2), weight))[1]

    def mapped(x, weight):
        return torch.vmap(F.linear, (0, None))(x.expand(2, -1, -1), weight)

    for f in (dual, mapped):
        args = randn(500, 700), randn(300, 700) / 26
        assert_matches_eager(torch.compile(f, backend="tiles"), f, args)


@pytest.mark.parametrize("m, n, k", [(64, 64, 16384), (33, 70, 9000), (40, 1, 500000)])
def test_deep_products(m, n, k):
    args = randn(m, k) + 1, randn(k, n) + 1, randn(n)
    assert products.go_deep(*args[:2])

    def plain(a, b, bias):
        return a @ b + bias

    relay = torch_tiles.split_k_relay
    for function in (relay, *(torch.compile(f, backend="tiles") for f in (relay, plain))):
        assert_accurate(function, plain, *args)


@pytest.mark.parametrize(
    "batch, length, dynamic, kernel",
    [(1, 64, None, "CPU, one band"), (4, 256, None, "CPU bands"), (4, 64, True, "CPU, one band")],
)
def test_short_attention_takes_the_op_if_it_has_enough_work(batch, length, dynamic, kernel):
    def f(q, k, v, keep):
        return (q @ k.mT / math.sqrt(q.size(3))).masked_fill(~keep, -1e9).softmax(-1) @ v

    args = *qkv(length, length, 64, (batch, 12)), coin(batch, 1, 1, length)
    with torch.no_grad():
        (site,) = inductor_ext.explain(f, dynamic=dynamic)(*args).sites
        assert_accurate(torch.compile(f, backend="tiles", dynamic=dynamic), f, *args)
    assert site.kernel == kernel


@pytest.mark.parametrize("size", [8, 64])
def test_a_dense_mask_is_never_widened_whole(size):
    args = *qkv(6000, 6000, size, (1, 1)), coin(6000, 6000)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        torch_tiles.attention(*args)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.function_events) < 6000**2
