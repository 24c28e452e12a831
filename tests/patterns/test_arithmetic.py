"""Integers wrap, casts round, indices are checked and gradients are missing, all as in eager."""

import math
import time

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from tests.helpers import DEVICE, arange, assert_accurate, coin, qkv, randn
from tests.patterns.harness import OPTIONS, assert_matches_eager, assert_same, rewritten

LENGTH, INF, LEAST, MOST = 270, math.inf, -(2**63), 2**63 - 1
sdpa = F.scaled_dot_product_attention


def attend(q, k, v, bias=0.0):
    return (q @ k.mT / 4 + bias).softmax(-1) @ v


def fuses(function, *args):
    compiled, sites = rewritten(function)
    assert_matches_eager(compiled, function, args, unit=1.0)
    return all(site.fused for site in sites) and bool(sites)


@pytest.mark.parametrize("extreme", [LEAST, LEAST + 100, MOST - 100, MOST])
@pytest.mark.parametrize(
    "visible",
    [
        lambda p, k: (p[:, None] - p >= 0) & (p[:, None] - p < 40),
        lambda p, k: p[:, None] - k >= 0,
        lambda p, k: k + p[:, None] < 150,
        lambda p, k: (p[:, None] - k).abs() < 40,
        lambda p, k: (p[:, None] + k) * 4 < 600,
    ],
    ids=["window", "difference", "sum", "distance", "multiple"],
)
def test_positions_that_wrap(visible, extreme):
    def f(q, k, v, positions):
        return sdpa(q, k, v, visible(positions, arange(LENGTH)))

    positions = arange(LENGTH).masked_fill(arange(LENGTH) < 100, extreme)
    assert fuses(f, *qkv(LENGTH, LENGTH, 16, (1, 1), grad=True), positions)


def test_a_scale_that_keeps_a_cast_in_range():
    def f(q, k, v):
        return attend((q * 1e-5).half(), k.half(), v.half())

    q, k, v = qkv(20, 20, 16)
    assert fuses(f, q * 1e5, k, v)


@pytest.mark.parametrize(
    "prepare",
    [lambda k: (k.bfloat16() * 0.3).float(), lambda k: (k * 0.3).bfloat16().float(), lambda k: k.bfloat16().float()],
    ids=["scaled as bfloat16", "scaled and rounded", "rounded"],
)  # fmt: skip
def test_an_operands_rounding_shows_in_a_float32_result(prepare):
    def f(q, k, v):
        return attend(q, prepare(k.repeat_interleave(2, 1)), v)

    q, k, v = qkv(20, 20, 16)
    assert fuses(f, q, k[:, :1], v)


def test_scores_that_the_user_widened():
    def f(q, k, v):
        wide = torch.promote_types(q.dtype, torch.float32)
        return (q.to(wide) @ k.to(wide).mT * 4).softmax(-1).to(v.dtype) @ v

    assert_accurate(rewritten(f, "auto")[0], f, *qkv(64, 64, 64, dtype=torch.bfloat16))


def test_a_float32_bias_under_autocast():
    def f(*args):
        with torch.autocast(DEVICE, torch.bfloat16):
            return attend(*args)

    assert_accurate(rewritten(f, "auto")[0], f, *qkv(8, 256, 16), 0.7 * arange(256))


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v, x: sdpa(q, k, v, x > 0),
        lambda q, k, v, x: attend(q, k, v, x.long()),
        lambda q, k, v, x: attend(q, k, v, x.detach()),
        lambda q, k, v, x: attend(q, k, v, x.floor()),
        lambda q, k, v, x: attend(q, k, v, torch.where(x > 0, x, -INF).clamp(min=-5)),
        lambda q, k, v, x: attend(q, k, v, torch.where(arange(9) >= 0, 1.0, x)),
        lambda q, k, v, x: (q @ k.mT).softmax(-1) * (x > 0) @ v,
        lambda q, k, v, x: (q @ k.mT > 0).float().softmax(-1) @ v,
    ],
    ids=[
        "compared",
        "cast",
        "detached",
        "floor",
        "compared and added",
        "unused",
        "weight",
        "scores",
    ],
)
def test_gradients_of_none_and_of_zeros(function):
    args = *qkv(9, 9, 8, grad=True), randn(9, 9, grad=True)
    found, wanted = (
        torch.autograd.grad(f(*args).square().sum(), args, allow_unused=True)
        for f in (rewritten(function)[0], function)
    )
    assert_same(found, wanted, unit=1.0)


def test_learned_bounds_that_meet():
    def f(q, k, v, bias, low, high):
        return attend(q, k, v, bias.clamp(low, high))

    levels = (randn(9, 9).round().requires_grad_() for _ in range(3))
    assert fuses(f, *qkv(9, 9, 8), *levels)


def test_the_log_sum_exp_of_frozen_scores_needs_no_gradient():
    def f(q, k, v):
        scores = q.detach() @ k.detach().mT
        return scores.logsumexp(-1), scores.softmax(-1) @ v

    assert fuses(f, *qkv(9, 9, 8, grad=True))


@pytest.mark.parametrize(
    "weigh",
    [
        lambda p, x: (p * x).nan_to_num(),
        lambda p, x: p.nan_to_num() * x,
        lambda p, x: p.masked_fill(arange(9)[:, None] == 3, 0) * x,
        lambda p, x: (p * x).masked_fill(arange(9)[:, None] == 3, 0),
    ],
    ids=range(4),
)
def test_a_factor_that_is_nan(weigh):
    def f(q, k, v, x):
        return weigh((q @ k.mT).masked_fill(arange(9)[:, None] == 3, -1e9).softmax(-1), x) @ v

    fuses(f, *qkv(9, 9, 8), randn(9, 1).index_fill(0, arange(3, 5), math.nan))


@pytest.mark.once
@pytest.mark.skipif(DEVICE == "cuda", reason="a failed check ends the CUDA context")
@pytest.mark.parametrize(
    "pick, bad",
    [
        (lambda table, i: torch.ones(12, 9).tril()[i], 12),
        (lambda table, i: torch.ones(12, 9).tril()[i], -13),
        (lambda table, i: table[:12][i], 12),
        (lambda table, i: table.flip(0)[i], 20),
        (lambda table, i: F.embedding(i, table), -1),
        (lambda table, i: table.index_select(0, i), -1),
        (lambda table, i: table.gather(0, i[:, None].expand(-1, 9)), -1),
    ],
    ids=range(7),
)
def test_an_index_that_eager_refuses(pick, bad):
    def f(q, k, v, table, i):
        return attend(q, k, v, pick(table, i))

    compiled, sites = rewritten(f)
    args = *qkv(4, 9, 8), randn(20, 9), torch.tensor([0, 11, 5, 2])
    assert_matches_eager(compiled, f, args)
    assert sites[0].fused
    args[-1][2] = bad
    for function in (f, compiled):
        with pytest.raises((IndexError, RuntimeError), match=r"range|bounds"):
            function(*args)


@pytest.mark.smoke
def test_a_relative_position_bias_needs_no_reduction_and_no_check():
    """Inductor 2.11 writes past the end of a reduction over a bias that has its heads innermost."""

    def f(q, k, v, table):
        return attend(
            q, k, v, F.embedding(arange(32)[:, None] - arange(32) + 31, table).permute(2, 0, 1)
        )

    args = *qkv(32, 32, 16, (1, 12)), randn(63, 12)
    compiled = torch.compile(f, backend="tiles", options=OPTIONS)
    _, (code,) = run_and_get_code(assert_matches_eager, compiled, f, args)
    assert "tmp_acc" not in code and "index out of range in a mask" not in code


def buckets(q, k, v, table):
    bucket = torch.zeros(20, 20, dtype=torch.long, device=DEVICE)
    for edge in range(25):
        bucket = torch.where((arange(20)[:, None] - arange(20)).abs() > edge, bucket + 1, bucket)
    return attend(q, k, v, table.flatten()[bucket])


def shifts(q, k, v, bias):
    for step in range(20):
        bias = torch.maximum(bias, F.pad(bias[:, step % 3 + 1 :], (0, step % 3 + 1)))
    return attend(q, k, v, bias)


def mixtures(q, k, v, bias):
    scores = q @ k.mT + bias
    for step in range(22):
        scores = scores * (0.3 + step / 100) + scores * (0.7 - step / 99)
    return scores.softmax(-1) @ v


@pytest.mark.once
@pytest.mark.parametrize("function", [buckets, shifts, mixtures])
def test_shared_operands_take_no_exponential_time(function):
    start = time.process_time()
    assert fuses(function, *qkv(20, 20, 8), randn(20, 20, grad=True))
    assert time.process_time() - start < 30


@pytest.mark.once
def test_inductor_is_not_given_a_table_that_it_would_inline_for_ever():
    args = *qkv(20, 20, 8), randn(32)
    assert_matches_eager(torch.compile(buckets, backend="tiles"), buckets, args)


def graphs_for(function, calls, **options):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(function, backend="tiles", **options)
    for args in calls:
        assert_same(compiled(*args), function(*args))
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_changing_floats_take_no_graphs_of_their_own():
    def f(q, k, v, keep, x):
        scores = x * torch.tanh((q * x) @ k.mT / (x + 1)) - x * keep
        return (scores.masked_fill(~keep, -1e9) / x).softmax(-1) * x @ v

    args = *qkv(9, 9, 8), coin(9, 9)
    assert graphs_for(f, [(*args, 0.3 + i / 7) for i in range(5)]) == 2


@pytest.mark.once
@pytest.mark.skipif(DEVICE == "cuda", reason="Triton kernels are compiled for a head size")
def test_a_changing_head_size_takes_no_graph_of_its_own():
    def f(q, k, v):
        return (q @ k.mT * q.size(-1) ** -0.5).softmax(-1) @ v + sdpa(q, k, v)

    assert graphs_for(f, [qkv(9, 11, size, (2, 3)) for size in (8, 16, 24)], dynamic=True) == 1
