import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import torch_tiles
from tests.helpers import (
    DEVICE,
    DTYPES,
    NOT_FINITE,
    arange,
    assert_accurate,
    coin,
    not_finite,
    observe,
    plain_attention,
    qkv,
    randn,
)
from torch_tiles import attention

pytestmark = pytest.mark.usefixtures("route")


def check(*args, **options):
    assert_accurate(partial(attention, **options), partial(plain_attention, **options), *args)


@pytest.mark.smoke
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("is_causal", [False, True])
def test_values_and_gradients(dtype, is_causal):
    check(*qkv(200, 300, 64, (1, 2), dtype=dtype, grad=True), is_causal=is_causal)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("key_size, value_size", [(1, 3), (24, 5), (80, 128), (256, 200), (300, 8)])
def test_head_sizes(key_size, value_size, dtype):
    query, key, _ = qkv(37, 83, key_size, (1, 2), dtype=dtype, grad=True)
    check(query, key, randn(1, 2, 83, value_size, dtype=dtype, grad=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        dict(is_causal=True, query_offset=130),
        dict(is_causal=True, query_offset=-70),
        dict(window=(140, 3)),
        dict(window=(2, 0), query_offset=5),
        dict(softcap=2.0, is_causal=True, scale=0.4),
        dict(scale=-0.2),
    ],
    ids=str,
)
def test_options(options, dtype):
    check(*qkv(260, 390, lead=(1, 1), dtype=dtype, grad=True), **options)


def test_an_offset_for_each_batch_entry():
    offsets = torch.tensor([200, -3], device=DEVICE)
    check(*qkv(70, 300, grad=True), is_causal=True, query_offset=offsets)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(140, 270), (2, 1, 1, 270), (1, 2, 140, 270), (140, 1)], ids=str)
def test_boolean_masks(shape, dtype):
    mask = coin(*shape) & (arange(shape[-1]) // 64 != 2)
    check(*qkv(140, 270, dtype=dtype, grad=True), mask, is_causal=shape[0] == 2)


@pytest.mark.parametrize("shape", [(2, 2, 70, 150), (70, 150), (2, 1, 150), (150,)], ids=str)
def test_float_masks_get_gradients(shape):
    check(*qkv(grad=True), randn(*shape, grad=True))


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min, -1e30])
def test_rows_with_no_visible_key(fill):
    """Zeros under -inf; the mean of all values under a finite fill, skipped tiles included."""
    visible = (arange(300) >= 150) & (arange(300) <= arange(300)[:, None])
    check(*qkv(300, 300, lead=(1, 2), grad=True), torch.where(visible, 0.0, fill))


@pytest.mark.parametrize("heads", [(6, 2, 2), (4, 1, 1), (4, 2, 1)], ids=str)
@pytest.mark.parametrize("rows", [1, 5, 70])
def test_grouped_heads(heads, rows):
    args = (randn(2, h, n, 16, grad=True) for h, n in zip(heads, (rows, 90, 90)))
    check(*args, enable_gqa=True, is_causal=True, query_offset=90 - rows)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [1, 8])
def test_decoding_splits_the_keys(rows, dtype):
    query, (key, value) = (
        randn(1, 4, rows, 64, dtype=dtype),
        qkv(1, 1500, 64, (1, 1), dtype=dtype)[1:],
    )
    check(query, key, value, enable_gqa=True)
    check(query, key, value, arange(1500) < 100, enable_gqa=True)
    check(query, key, value, torch.full((1500,), -1e30, device=DEVICE), enable_gqa=True)


@pytest.mark.parametrize("rows, heads", [(1, 32), (70, 2)])
def test_sinks(rows, heads):
    """A single row gets many sinks, since eager's largest error among two is a matter of luck."""

    def with_sinks(function):
        return lambda q, k, v, sinks: function(
            q, k, v, sinks=sinks, is_causal=True, query_offset=-2 if rows > 1 else 500
        )

    assert_accurate(
        with_sinks(attention),
        with_sinks(plain_attention),
        *qkv(rows, 600, lead=(2, heads), grad=True),
        randn(heads, grad=True),
    )


@pytest.mark.parametrize("learns", [False, True])
def test_sinks_beside_large_logits(learns):
    query, key, value = qkv(1, 40, 32, (1, 64))
    query[..., 0], key[..., 0] = 40.0, 16.0  # logits near 160, whose log-sum-exp is coarse
    query, key = query.round(), key.round()  # but which are themselves exact

    def of_sinks(function):
        return lambda q, k, v, sinks: function(q, k, v, scale=0.25, sinks=sinks)

    sinks = (randn(64) + 163).requires_grad_(learns)
    assert_accurate(of_sinks(attention), of_sinks(plain_attention), query, key, value, sinks)


@pytest.mark.parametrize(
    "leads", [[()] * 3, [(3,)] * 3, [(2, 3, 2)] * 3, [(2, 1), (3,), (1, 1)]], ids=str
)
def test_ranks_and_broadcasting(leads):
    check(*(randn(*lead, n, 8, grad=True) for lead, n in zip(leads, (5, 9, 9))), coin(5, 9))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_strided_inputs_are_not_read_past(dtype):
    def inside_nan(length, step):
        padded = torch.full((2, 200, 3, 70), math.nan, dtype=dtype, device=DEVICE)
        return (
            padded[:, 1 : length + 1, :2, 1 : 1 + 24 * step : step]
            .normal_()
            .transpose(1, 2)
            .requires_grad_()
        )

    check(inside_nan(70, 1), inside_nan(150, 2), inside_nan(150, 1))


def test_output_is_laid_out_like_the_query():
    query = randn(2, 9, 3, 16).transpose(1, 2)
    assert attention(query, query, query).stride() == query.stride()


@pytest.mark.parametrize("rows, keys, batch", [(0, 5, 2), (5, 0, 2), (5, 5, 0)])
def test_empty_inputs(rows, keys, batch):
    args = qkv(rows, keys, 8, (batch, 2), grad=True)
    for mask in (None, coin(rows, keys)):
        found, wanted = (observe(f, (*args, mask)) for f in (attention, plain_attention))
        torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_single_key_gives_queries_and_keys_no_gradient(dtype):
    query, key, value = qkv(keys=1, dtype=dtype, grad=True)
    gradients = torch.autograd.grad(attention(query, key, value), (query, key), query)
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("rows", [2, 200])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_vast_scores_choose_one_key(dtype, rows):
    query, key, value = qkv(rows, 300, 24, (1, 1), dtype=dtype)
    query[:, :, 1::2] *= 1e4
    key, value = key * 1e4, value.requires_grad_()
    attend = partial(attention, is_causal=True, query_offset=150, scale=70.0)
    exact = partial(plain_attention, query.double(), key.double(), **attend.keywords)
    wanted = observe(lambda v: exact(v.double()).to(dtype), [value])
    torch.testing.assert_close(observe(partial(attend, query, key), [value]), wanted)


@pytest.mark.once
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("keys", [380, 1100, 2100])
@pytest.mark.parametrize("mean", [0, 8])
def test_long_sums(mean, keys, is_causal):
    """Values of one sign show the error of a running sum most."""
    query, key, value = qkv(keys, keys, 64, (1, 2), grad=True)
    check(query, key, value + mean, is_causal=is_causal)


def test_float64():
    args = qkv(dtype=torch.float64, grad=True)
    found, wanted = (
        observe(partial(f, window=(40, 0)), args) for f in (attention, plain_attention)
    )
    torch.testing.assert_close(found, wanted, rtol=1e-12, atol=1e-12)


def test_nan_behind_a_mask_stays_there():
    query, key, value = qkv()
    wanted = attention(query, key[:, :, :100], value[:, :, :100])
    key[:, :, 100:] = math.nan
    torch.testing.assert_close(attention(query, key, value, arange(150) < 100), wanted)


def test_state_is_the_maximum_and_the_sum():
    query, key, value = qkv()
    _, state = attention(query, key, value, scale=0.3, return_state=True)
    logits = query @ key.mT * 0.3
    torch.testing.assert_close(state.m, logits.amax(-1))
    torch.testing.assert_close(state.lse, logits.logsumexp(-1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows, keys", [(70, 150), (1, 2100)])
def test_the_state_of_rows_that_are_not_finite(rows, keys, dtype):
    query, key, value = qkv(rows, keys, lead=(1, len(NOT_FINITE)), dtype=dtype)
    query[..., 0] = 1.0
    key[0, :, :, 0] = not_finite(keys)
    out, state = attention(query, key, value, scale=0.3, return_state=True)
    logits = query.float() @ key.float().mT * 0.3
    torch.testing.assert_close(state.m, logits.amax(-1), equal_nan=True)
    torch.testing.assert_close(state.lse.to(dtype), logits.logsumexp(-1).to(dtype), equal_nan=True)
    assert torch.equal(out.isnan(), (logits.softmax(-1) @ value.float()).isnan())


def test_shards_merge_in_values_and_gradients():
    def sharded(query, key, value):
        shards = [
            attention(
                query,
                key[:, :, a:b],
                value[:, :, a:b],
                is_causal=True,
                query_offset=-a,
                return_state=True,
            )
            for a, b in [(0, 30), (30, 100), (100, 150)]
        ]
        out, state = torch_tiles.merge_attention(*zip(*shards))
        return out, state.lse

    def whole(query, key, value):
        logits = (query @ key.mT * 32**-0.5).masked_fill(
            arange(150) > arange(70)[:, None], -math.inf
        )
        return logits.softmax(-1) @ value, logits.logsumexp(-1)

    assert_accurate(sharded, whole, *qkv(grad=True))


@pytest.mark.parametrize("needed", range(3))
def test_one_input_needs_a_gradient(needed):
    args = qkv()
    args[needed].requires_grad_()
    check(*args, is_causal=True)


def test_same_bits_every_time():
    args = [
        *qkv(130, 700, dtype=torch.float16, grad=True),
        randn(700, dtype=torch.float16, grad=True),
    ]
    assert all(map(torch.equal, observe(attention, args), observe(attention, args)))


def test_autocast_follows_sdpa():
    args = qkv(9, 9)
    with torch.autocast(DEVICE, torch.bfloat16):
        found, wanted = attention(*args), F.scaled_dot_product_attention(*args)
    torch.testing.assert_close(found, wanted, rtol=2e-2, atol=2e-2)


class TestDropout:
    @staticmethod
    def kept(p=0.25):
        """With equal scores and the identity for values, the output is the mask."""
        zeros = torch.zeros(2, 3, 128, 128, device=DEVICE)
        out = attention(zeros, zeros, torch.eye(128, device=DEVICE), dropout_p=p)
        torch.testing.assert_close(out[out != 0], torch.full_like(out[out != 0], 1 / 128 / (1 - p)))
        return (out != 0).float()

    def test_rate_and_independence(self):
        first, second = self.kept(), self.kept()
        assert abs(first.mean() - 0.75) < 0.006
        for other in (second, first.mT, *(first.roll(1, axis) for axis in range(4))):
            assert (
                abs(torch.corrcoef(torch.stack([first.flatten(), other.flatten()]))[0, 1]) < 0.025
            )

    def test_follows_the_seed(self):
        first = self.kept()
        torch.manual_seed(0)
        assert torch.equal(first, self.kept())

    def test_backward_uses_the_forward_mask(self):
        weight = self.kept() / 0.75

        def ours(*args):
            torch.manual_seed(0)
            return attention(*args, dropout_p=0.25)

        def plain(query, key, value):
            return ((query @ key.mT / 4).softmax(-1) * weight.to(query.dtype)) @ value

        assert_accurate(ours, plain, *qkv(128, 128, 16, (2, 3), grad=True))
