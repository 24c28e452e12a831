import math
from functools import partial

import pytest
import torch

from tests.helpers import (
    DEVICE,
    DTYPES,
    arange,
    assert_accurate,
    coin,
    not_finite,
    plain_softmax,
    randn,
)
from torch_tiles import softmax, softmax_finish, softmax_tile

pytestmark = pytest.mark.usefixtures("route")


def plain(scores, mask=None, *, scale=1.0, causal=False):
    logits = scores * scale
    if mask is not None:
        logits = logits.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else logits + mask
    if causal:
        logits = logits.masked_fill(
            arange(scores.size(-1)) > arange(scores.size(-2))[:, None], -math.inf
        )
    return plain_softmax(logits)


def check(*args, **options):
    def ours(scores, mask=None):
        return softmax(scores, mask=mask, **options)

    assert_accurate(ours, partial(plain, **options), *args)


@pytest.mark.smoke
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_scale_and_both_masks(dtype):
    check(
        randn(2, 3, 37, 50, dtype=dtype, grad=True),
        coin(2, 1, 37, 50, heads=0.4),
        scale=0.3,
        causal=True,
    )


@pytest.mark.parametrize(
    "shape",
    [(1,), (3, 1), (5, 1000), (2, 40000), (1, 1000000), (2, 3, 2, 4, 9), (0, 4), (4, 0)],
    ids=str,
)
def test_shapes(shape):
    check(randn(*shape, grad=True))


def test_transposed_scores_and_a_learned_bias():
    check(randn(2, 1500, 20).mT.requires_grad_(), randn(1500, grad=True), scale=2.0)


def test_a_long_row_that_is_fully_masked():
    mask = torch.stack([arange(40000) < 0, arange(40000) > 39000])
    check(randn(2, 40000), mask)


def test_finite_fills_give_the_mean():
    fill = torch.full((7,), torch.finfo(torch.float32).min, device=DEVICE)
    torch.testing.assert_close(
        softmax(randn(3, 7), mask=fill), torch.full((3, 7), 1 / 7, device=DEVICE)
    )


def test_out_dtype():
    scores = randn(4, 9, dtype=torch.float16)
    torch.testing.assert_close(softmax(scores, out_dtype=torch.float32), scores.float().softmax(-1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_tiles_add_up_to_the_whole(dtype):
    def online(scores, values, mask):
        acc, state = 0.0, None
        for start in range(0, 48, 16):  # the last tile passes the bounds
            tile = slice(start, start + 16)
            probs, state, alpha = softmax_tile(
                scores[..., tile], state, scale=0.5, mask=mask[..., tile], causal=True,
                origin=(20, start), bounds=(44, 41),
            )  # fmt: skip
            acc = acc * alpha[..., None] + probs @ values[tile]
        return softmax_finish(acc, state)

    def whole(scores, values, mask):
        rows, columns = arange(20, 50)[:, None], arange(48)
        return (
            plain(scores, mask & (rows >= columns) & (rows < 44) & (columns < 41), scale=0.5)
            @ values
        )

    args = randn(2, 30, 48, dtype=dtype, grad=True), randn(48, 8, dtype=dtype, grad=True)
    if dtype == torch.float64:
        mask = coin(30, 48)
        torch.testing.assert_close(online(*args, mask), whole(*args, mask))
    else:
        assert_accurate(online, whole, *args, coin(30, 48, heads=0.2))


@pytest.mark.parametrize("length", [20, 40000])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_one_step(dtype, length):
    scores, m, l = randn(3, length, dtype=dtype), randn(3) + 2, randn(3).abs()
    probs, state, alpha = softmax_tile(scores, (m, l), out_dtype=torch.float32)
    m_new = torch.maximum(m, scores.amax(-1))
    wanted = (scores - m_new[:, None]).exp()
    torch.testing.assert_close((probs, state.m, alpha), (wanted, m_new, (m - m_new).exp()))
    torch.testing.assert_close(state.l, l * alpha + wanted.sum(-1))


@pytest.mark.parametrize("length", [20, 40000])
def test_rows_that_are_not_finite(length):
    close, scores = partial(torch.testing.assert_close, equal_nan=True), not_finite(length)
    close(softmax(scores), scores.softmax(-1))
    _, first, _ = softmax_tile(scores[:, :10])
    for _, state, _ in (softmax_tile(scores), softmax_tile(scores[:, 10:], first)):
        close((state.m, state.lse), (scores.amax(-1), scores.logsumexp(-1)))


def test_a_row_with_nothing_visible():
    probs, state, alpha = softmax_tile(randn(2, 5), mask=arange(5) < 0)
    assert not probs.any() and not state.l.any() and alpha.isfinite().all()
    assert not softmax_finish(probs, state).any()


@pytest.mark.once
def test_every_output_of_a_step_has_its_true_gradient():
    def step(scores, bias, m, l):
        probs, state, alpha = softmax_tile(scores, (m, l), scale=0.7, mask=bias, causal=True)
        return probs, *state, alpha, softmax_finish(probs, state)

    args = [randn(*shape, dtype=torch.float64, grad=True) for shape in ((4, 5), (5,), (4,), (4,))]
    assert torch.autograd.gradcheck(step, args) and torch.autograd.gradgradcheck(step, args)


@pytest.mark.parametrize("hidden", [0.0, math.nan, math.inf])
def test_a_shared_mask_hides_any_score(hidden):
    scores, mask = randn(3, 20, 700), coin(700)
    wanted = (scores * 0.3).masked_fill(~mask, -math.inf).softmax(-1)
    found = softmax(scores.masked_fill(~mask, hidden), scale=0.3, mask=mask)
    torch.testing.assert_close(found, wanted)
