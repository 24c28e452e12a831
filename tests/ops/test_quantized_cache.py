"""Keys and values of 8 bits, against attention over the dequantised cache."""

import math

import pytest
import torch

import torch_tiles as tiles
from tests.helpers import (
    DEVICE,
    INTERPRETING,
    arange,
    assert_accurate,
    observe,
    plain_attention,
    randn,
)
from tests.patterns.harness import assert_same

pytestmark = pytest.mark.usefixtures("route")
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# The dtypes of query, key and value. The CPU's loops are slow to compile, so they get one set.
USUAL = torch.bfloat16, torch.int8, E4M3
FLOAT16 = torch.float16, E4M3, torch.int8
FORMATS = pytest.mark.parametrize(
    "dtypes",
    [
        pytest.param(USUAL, id="bfloat16"),
        pytest.param(FLOAT16, id="float16", marks=pytest.mark.triton),
        pytest.param((torch.float32, E5M2, torch.float32), id="float32", marks=pytest.mark.triton),
    ],
)
ROWS = pytest.mark.parametrize("rows", [2, 20])


def quantize(x, dtype, shared=(-1,)):
    """The stored tensor, and a scale that is shared along these axes."""
    if dtype.itemsize > 1:
        return x.to(dtype), None
    scale = x.abs().amax(shared, keepdim=True) / 127
    return (x / scale).round().to(dtype), scale


def dequantize(x, scale, dtype):
    return x.to(dtype) if scale is None else (x.double() * scale).to(dtype)


def cache(dtypes, *shape, shared=(-1,), sizes=(24, 32), size_of_values=1.0):
    gains = (randn(*shape, 1).div(2).exp() * gain for gain in (1, size_of_values))
    return [quantize(randn(*shape, n) * g, t, shared) for n, g, t in zip(sizes, gains, dtypes[1:])]


def check(query, keys, values, **options):
    def ours(query):
        scales = dict(k_scale=keys[1], v_scale=values[1])
        return tiles.attention(query, keys[0], values[0], enable_gqa=True, **scales, **options)

    def plain(query):
        dense = (dequantize(*x, query.dtype) for x in (keys, values))
        return plain_attention(query, *dense, enable_gqa=True, **options)

    for _ in range(2):  # the second call is planned
        assert_accurate(ours, plain, query)


@ROWS
@FORMATS
@pytest.mark.parametrize("shared", [(0, 1, 2, 3), (0, 2, 3), (3,)], ids=["tensor", "head", "token"])
def test_scales(rows, dtypes, shared):
    query, stored = randn(2, 4, rows, 24, dtype=dtypes[0]), cache(dtypes, 2, 2, 150, shared=shared)
    check(query, *stored, is_causal=True, query_offset=120)


def test_every_other_option():
    options = dict(window=(200, 0), query_offset=290, softcap=5.0, sinks=randn(4))
    query = randn(1, 4, 1, 24, dtype=torch.bfloat16)
    check(query, *cache(USUAL, 1, 1, 300), attn_mask=randn(300), **options)


@ROWS
@pytest.mark.triton
@pytest.mark.parametrize("size", [1e-3, 1e3])
def test_scales_past_the_range_of_float16(rows, size):
    stored = cache(FLOAT16, 1, 2, 150, size_of_values=size)
    check(randn(1, 2, rows, 24, dtype=torch.float16), *stored)


@ROWS
def test_strided_heads(rows):
    stored = [(x.mT.contiguous().mT, scale.bfloat16()) for x, scale in cache(USUAL, 2, 70)]
    check(randn(2, rows, 24, dtype=torch.bfloat16), *stored)


@pytest.mark.triton
@pytest.mark.parametrize("rows, size", [(1, 320), (70, 64)], ids=["sliced", "tma"])
def test_other_loads(rows, size, monkeypatch):
    from torch_tiles.triton_host import attention_tiles

    tma = attention_tiles.AttentionTiles(64, 64, 4, 2, tma=True)
    monkeypatch.setattr(attention_tiles, "_hopper", lambda *_: tma)
    stored = cache(FLOAT16, 1, 2, 150, sizes=(size, size))
    check(randn(1, 2, rows, size, dtype=torch.float16), *stored)


@ROWS
def test_every_stored_value_is_read(rows):
    value = arange(256).to(torch.uint8).view(E4M3).view(1, 256)
    query, key = randn(rows, 16, dtype=torch.bfloat16), arange(16).to(torch.int8)[None]
    out = tiles.attention(query, key, value, k_scale=torch.zeros((), device=DEVICE))[-1:].float()
    # Triton's interpreter reads the codes of NaN and infinity as numbers.
    checked = value.float().isfinite() | (not INTERPRETING)
    torch.testing.assert_close(out[checked], value.float()[checked], rtol=0, atol=0, equal_nan=True)


@ROWS
@pytest.mark.parametrize("page_size, shared", [(7, (3,)), (32, (3,)), (32, (0, 2, 3))])
def test_pages_and_scales_of_unused_slots(rows, page_size, shared):
    count, used = -(-100 // page_size), torch.tensor([90, 41], device=DEVICE)
    table = torch.randperm(2 * count, device=DEVICE).view(2, count)
    stored = cache(USUAL, 2 * count, 2, page_size, shared=shared)
    visible = arange(count * page_size) < used.view(2, 1, 1, 1)

    def plain(query):
        dense = (dequantize(*x, query.dtype)[table].transpose(1, 2).flatten(2, 3) for x in stored)
        return plain_attention(query, *dense, visible, enable_gqa=True)

    scales = [scale.clone() for _, scale in stored]
    for scale in scales if shared == (3,) else ():
        scale[table[1, 41 // page_size], :, 41 % page_size :] = math.nan

    def ours(query):
        return tiles.attention(
            query, stored[0][0], stored[1][0], enable_gqa=True, block_table=table, seqused_k=used,
            k_scale=scales[0], v_scale=scales[1],
        )  # fmt: skip

    assert_accurate(ours, plain, randn(2, 4, rows, 24, dtype=torch.bfloat16))


def test_packed_sequences():
    (key, k_scale), (value, v_scale) = stored = cache(USUAL, 90, 2)
    offsets = torch.tensor([0, 70, 90], device=DEVICE)

    def plain(query):
        dense = (x.transpose(0, 1) for x in (query, *(dequantize(*x, query.dtype) for x in stored)))
        second = arange(90) >= 70
        return plain_attention(*dense, second == second[:, None]).transpose(0, 1)

    def ours(query):
        return tiles.attention(
            query, key, value, cu_seq_q=offsets, k_scale=k_scale, v_scale=v_scale
        )

    assert_accurate(ours, plain, randn(90, 2, 24, dtype=torch.bfloat16))


@FORMATS
def test_the_gradient_of_the_query(dtypes):
    query = randn(1, 4, 20, 24, dtype=dtypes[0], grad=True)
    check(query, *cache(dtypes, 1, 2, 150, size_of_values=0.01), is_causal=True, query_offset=130)


def test_derivatives_by_the_scales():
    (key, k_scale), (value, v_scale) = cache((None, torch.int8, E4M3), 1, 2, 70)
    args = randn(1, 2, 20, 24), k_scale, v_scale

    def ours(query, k_scale, v_scale):
        return tiles.attention(query, key, value, k_scale=k_scale, v_scale=v_scale)

    def dequantized(query, k_scale, v_scale):
        return tiles.attention(query, key.to(query) * k_scale, value.to(query) * v_scale)

    torch.testing.assert_close(*(torch.func.jvp(f, args, args) for f in (ours, dequantized)))
    args = [x.requires_grad_() for x in args]
    torch.testing.assert_close(observe(ours, args), observe(dequantized, args))


@pytest.mark.reads_values
def test_dropout_drops_what_it_would_without_scales():
    (key, k_scale), (value, v_scale) = stored = cache(USUAL, 1, 2, 70)
    query = randn(1, 2, 2, 24, dtype=torch.bfloat16)
    torch.manual_seed(1)
    wanted = tiles.attention(query, *(dequantize(*x, query.dtype) for x in stored), dropout_p=0.5)
    torch.manual_seed(1)
    found = tiles.attention(query, key, value, dropout_p=0.5, k_scale=k_scale, v_scale=v_scale)
    assert_same(found, wanted)


def test_float64():
    stored = cache((None, E4M3, torch.int8), 1, 2, 70)
    (key, k_scale), (value, v_scale) = stored
    query = randn(1, 2, 2, 24, dtype=torch.float64)
    torch.testing.assert_close(
        tiles.attention(query, key, value, k_scale=k_scale, v_scale=v_scale),
        plain_attention(query, *(dequantize(*x, query.dtype) for x in stored)),
    )


@pytest.mark.once
@pytest.mark.parametrize(
    "changes, error, cause",
    [
        (dict(k_scale=None), TypeError, "key has dtype torch.int8, so it needs k_scale"),
        (dict(k_scale=0.5), TypeError, "k_scale must be a tensor"),
        (dict(v_scale=arange(1)), TypeError, "v_scale must have one of the dtypes"),
        (dict(v_scale=randn(8)), ValueError, r"v_scale of shape \[8\] .* \[2, 16, 1\]"),
        (dict(k_scale=randn(4, 1, 1)), ValueError, "k_scale of shape"),
        (dict(value=randn(2, 16, 8)), TypeError, "v_scale is for an int8 or float8 value"),
        (dict(key=randn(2, 16, 8).byte()), TypeError, "key must have one of the dtypes"),
        (dict(query=randn(4, 1, 8).to(E4M3)), TypeError, "query must have one of the dtypes"),
    ],
)
def test_bad_arguments(changes, error, cause):
    stored, scale = randn(2, 16, 8).to(torch.int8), randn(1)
    args = dict(query=randn(4, 1, 8), key=stored, value=stored, k_scale=scale, v_scale=scale)
    with pytest.raises(error, match=cause):
        tiles.attention(**args | changes, enable_gqa=True)


@pytest.mark.parametrize("lead, key_lead", [((), ()), ((2, 3, 2), (3, 1)), ((2, 0), (2, 0))])
def test_leading_axes(lead, key_lead):
    (key, k_scale), (value, v_scale) = stored = cache(USUAL, *key_lead, 40)
    assert_accurate(
        lambda query: tiles.attention(query, key, value, k_scale=k_scale, v_scale=v_scale),
        lambda query: plain_attention(query, *(dequantize(*x, query.dtype) for x in stored)),
        randn(*lead, 2, 24, dtype=torch.bfloat16),
    )


def test_opcheck():
    (key, k_scale), (value, v_scale) = cache(USUAL, 1, 2, 40)
    query = randn(1, 4, 2, 24, dtype=torch.bfloat16)
    options = None, 0.0, False, None, True, 0, None, [], None, None, False
    torch.library.opcheck(
        torch.ops.tiles.attention.default,
        (query, key, value, *options),
        dict(k_scale=k_scale, v_scale=v_scale),
        # PyTorch's check of the schema compares the inputs with an op that takes no float8.
        test_utils=("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"),
    )
