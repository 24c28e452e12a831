"""Programs that a rewrite gets wrong easily. Each must give eager's values and gradients."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import DEVICE, TRITON, arange, qkv, randn
from tests.patterns.harness import OPTIONS, assert_matches_eager, rewritten

LENGTH, INF, LOWEST, MOST = 270, math.inf, torch.finfo(torch.float32).min, 2**63 - 1


def lag():
    return arange(LENGTH) - arange(LENGTH)[:, None]


def tensor(data):
    return torch.tensor(data, device=DEVICE)


def attention(scores=lambda s, *_: s, probs=lambda p, *_: p):
    return lambda q, k, v, *rest: probs(scores(q @ k.mT / 4, *rest).softmax(-1), *rest) @ v


def check(function, *rest, fuses=True, grad=True):
    args = [*qkv(LENGTH, LENGTH, 16, (1, 2), grad=grad), *rest]
    for kernels in ["triton"] if TRITON else ["triton", "auto"]:
        torch.compiler.reset()
        compiled, sites = rewritten(function, kernels)
        assert_matches_eager(compiled, function, args, unit=1.0)
        assert [site.fused for site in sites] == [fuses], sites
    return sites[0]


def hiding(visible, fill=-INF):
    return attention(lambda s, *rest: s.masked_fill(~visible(*rest), fill))


def after_row_100():
    return (lag() <= 0) & (arange(LENGTH) >= 100)


@pytest.mark.parametrize(
    "visible",
    [
        lambda _: lag() <= MOST,
        lambda _: lag().abs() <= MOST,
        lambda ends: arange(LENGTH) <= ends[:, None],
        lambda ends: arange(LENGTH) // 16 <= ends[:, None] // 2,
        lambda ends: ends[:, None] >= ends,
    ],
    ids=["window", "two-sided window", "lengths", "chunks", "document ids"],
)
def test_the_largest_integers_as_limits(visible):
    check(hiding(visible, -1e9), tensor([-MOST - 1, 100, MOST]).repeat_interleave(LENGTH // 3))


def test_a_fill_that_another_mask_cancels():
    hide, show = torch.where(lag() > 0, -1e9, 0.0), torch.where(lag() > 100, 2e9, 0.0)
    check(attention(lambda s: s.masked_fill(lag() > 0, -1e9) + 1e9 * (lag() > 0)))
    check(attention(lambda s, b: s.masked_fill(lag() > 0, -1e9) + b), show)
    check(attention(lambda s, a, b: s + a + b), hide, show)


def test_a_fill_in_place_of_a_vast_score():
    check(attention(lambda s: (s * 1e10).masked_fill(lag() > 0, -1e9)), grad=False)


@pytest.mark.parametrize("value", [-1e9, -1.0])
def test_a_fill_that_is_a_tensor(value):
    site = check(attention(lambda s, fill: torch.where(lag() <= 0, s, fill)), tensor(value))
    assert site.mask.startswith("(k - q <= 0) |")


@pytest.mark.parametrize("divisor", [4.0, -4.0, 1e9])
def test_a_fill_divided_by_a_tensor(divisor):
    function = attention(lambda s, by: s.masked_fill(lag() > 0, -1e9) / by)
    assert check(function, tensor(divisor), grad=divisor > 0).mask


def test_a_score_that_is_nan_only_where_hidden():
    check(attention(lambda s: torch.where(lag() <= 0, (s - 50 * lag() + 30).log(), -INF)))


def test_a_row_of_nan_spreads_its_gradient_to_hidden_keys():
    bias = torch.where(lag() <= 0, 0.0, -INF)
    bias[7, 3] = math.nan
    check(attention(torch.add), bias)


def test_a_bound_that_is_nan():
    check(attention(torch.clamp), tensor(math.nan), grad=False)


def test_a_dead_row_with_a_dead_sink():
    def scores(s, sinks):
        return torch.cat([s.masked_fill(~after_row_100(), -INF), sinks.expand(1, 2, LENGTH, 1)], -1)

    check(
        attention(scores, lambda p, _: p[..., :-1]), tensor([-INF, 0.0]).view(2, 1, 1), grad=False
    )


def test_scales_that_keep_the_product_in_range():
    def f(q, k, v, big_q, big_k):
        return attention()(big_q * 1e-20, big_k * 1e-20, v)

    check(f, *(randn(1, 2, LENGTH, 16) * 1e20 for _ in range(2)))


def test_an_embedding_that_renormalises_its_table():
    check(
        attention(lambda s, table: s + F.embedding(lag().abs() // 40, table, max_norm=0.5)[..., 0]),
        randn(7, 1),
    )


def doubled_unseen(x):
    x = x + 1
    with torch.no_grad():
        x.mul_(2)
    return x


def test_writes_that_autograd_does_not_see():
    check(attention(doubled_unseen), fuses=False)
    check(lambda q, k, v: attention()(doubled_unseen(q), k, v))
    check(attention(lambda s, b: s + doubled_unseen(b)), randn(LENGTH, LENGTH, grad=True))


def test_a_constant_that_gets_a_gradient_afterwards():
    def scores(s, frozen, learned):
        with torch.no_grad():
            bias = frozen * 2
        bias += learned
        return s + bias

    check(attention(scores), *(randn(LENGTH, LENGTH, grad=True) for _ in range(2)))


def test_roundings_that_show_in_a_float32_result():
    def rounded(x):
        return x.bfloat16().float()

    check(attention(scores=rounded), fuses=False)
    check(attention(probs=rounded), fuses=False)


def test_halves_widened_for_a_float32_result():
    def f(*args):
        return hiding(lambda: lag() <= 0)(*(x.float() for x in args[3:]))

    check(f, *qkv(LENGTH, LENGTH, 16, (1, 2), dtype=torch.bfloat16))


@pytest.mark.parametrize(
    "change",
    [
        F.elu, F.celu, F.selu, F.mish, F.logsigmoid, F.hardswish, F.hardsigmoid, torch.atan, torch.asinh,
        lambda s: torch.expm1(s / 4) + torch.sinh(s / 4) - torch.cosh(s / 4),
        lambda s: torch.lerp(s, s.tanh(), 0.7) + torch.addcdiv(s, s, s.abs() + 1) + (s * s + 1).log10(),
        lambda s: F.threshold(s, -9.0, 1.0) + (lag() / 8).round() / 9 + (lag() / 8).trunc() / 9 + lag().fmod(3),
        lambda s: F.dropout(s, 0.5, False) + (lag() <= 0).float().log(),
    ],
    ids=range(13),
)  # fmt: skip
def test_pointwise_ops(change):
    check(attention(change))


@pytest.mark.parametrize(
    "fill, wipe",
    [
        (-INF, lambda p: p.nan_to_num()),
        (-INF, lambda p: torch.where(after_row_100(), p, 0) / 2),
        (LOWEST, lambda p: p.masked_fill(~after_row_100(), p.new_zeros(()))),
    ],
    ids=["nan_to_num", "where", "a finite fill"],
)
def test_dead_rows_wiped(fill, wipe):
    check(attention(lambda s: s.masked_fill(~after_row_100(), fill), wipe))


def test_nan_to_num_wipes_a_row_of_bad_data_too():
    bad = torch.where(arange(LENGTH)[:, None] == 9, math.nan, 0.0)
    check(attention(torch.add, lambda p, _: p.nan_to_num()), bad, grad=False)


def test_other_names_for_softmax():
    check(lambda q, k, v: F.softmin(q @ k.mT / 4, -1) @ v)
    check(lambda q, k, v: (q @ k.mT / 4).log_softmax(-1).exp() @ v)


def test_the_log_sum_exp_is_used_too():
    def gated(q, k, v, sinks):
        scores = q @ k.mT / 4 + torch.where(after_row_100(), 0, LOWEST)
        lse = scores.logsumexp(-1)
        gate = (lse - sinks).sigmoid()
        return scores.softmax(-1) @ (v * 2) * gate[..., None], lse

    def needed_first(q, k, v):
        scores = q @ k.mT / 4
        return scores.softmax(-1) @ (v * scores.logsumexp(-1, keepdim=True))

    check(gated, randn(2, 1, grad=True))
    check(needed_first, fuses=False)


def test_a_truncated_quotient_of_dynamic_sizes():
    def f(x, y):
        dividends = arange(x.size(0)) - 9, x.size(0) + 1
        return [torch.div(a, y.size(0), rounding_mode="trunc") for a in dividends]

    compiled = torch.compile(f, backend="tiles", dynamic=True, options=OPTIONS)
    assert_matches_eager(compiled, f, [randn(20), randn(4)])
