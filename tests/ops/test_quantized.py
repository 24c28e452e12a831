"""Quantised weights, against float64 on the dequantised ones."""

from functools import partial

import pytest
import torch

import torch_tiles as tiles
from tests.helpers import DEVICE, INTERPRETING, assert_accurate, randn
from torch_tiles.ops.quantized import quantized_matmul

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def stored(dtype, *shape):
    if dtype.is_floating_point:
        return (randn(*shape) * 8).to(dtype)
    return torch.randint(256, shape, device=DEVICE).to(dtype)


def dequantized(w, dtype, scales=None, zero_points=None, bits=None):
    if bits == 4:
        halves = torch.stack([w.int() & 15, w.int() >> 4 & 15], -2).flatten(-3, -2)
        w = torch.where((halves > 7) & w.dtype.is_signed, halves - 16, halves)

    def spread(table):
        table = table.double().reshape(table.shape if table.dim() > 1 else (1, -1))
        return table.repeat_interleave(w.size(-2) // table.size(-2), -2)

    w = w.double() - (0 if zero_points is None else spread(zero_points))
    return (w * (1 if scales is None else spread(scales))).to(dtype)


def check(function, x, w, *bias, **quantization):
    def reference(x, *bias):
        return x @ dequantized(w, x.dtype, **quantization) + sum(bias)

    assert_accurate(lambda x, *bias: function(x, w, *bias, **quantization), reference, x, *bias)


# (stored dtype, bits, K, groups of scales, of zero points, x's dtype); None for a single number
FORMATS = [
    (torch.int8, None, 203, 1, 0, torch.float32),
    (torch.int8, None, 384, 3, 3, torch.bfloat16),
    (torch.uint8, None, 200, 10, 1, torch.float32),
    (torch.int8, None, 70, 0, 0, torch.float16),
    (E4M3, None, 203, None, 0, torch.bfloat16),
    (E5M2, None, 192, 2, 0, torch.float32),
    (torch.uint8, 4, 320, 10, 10, torch.bfloat16),
    (torch.int8, 4, 206, 1, None, torch.float32),
    (torch.uint8, 4, 90, 18, 90, torch.float32),
    (torch.float16, None, 203, 0, 0, torch.float32),
    (torch.float32, None, 100, 0, 0, torch.bfloat16),
]


@pytest.mark.parametrize("along_k", [True, False])
@pytest.mark.parametrize("case", FORMATS, ids=str)
def test_formats(case, along_k):
    dtype, bits, length, scale_groups, zero_groups, x_dtype = case
    width, quantization = 70, dict(bits=bits)
    w = stored(dtype, length // (2 if bits else 1), width)
    if scale_groups != 0:
        shape = (scale_groups, width) if scale_groups else ()
        quantization["scales"] = randn(*shape, dtype=x_dtype) / 50
    if zero_groups != 0:
        shape = (width, zero_groups) if zero_groups else ()
        quantization["zero_points"] = (stored(torch.int8, *shape) // 16).t()
    w = w.T.contiguous().T if along_k else w
    for rows in (1, 7):
        x, bias = (
            randn(rows, length, dtype=x_dtype, grad=True),
            randn(width, dtype=x_dtype, grad=True),
        )
        check(tiles.plane_vec_matmul, x, w, bias, **quantization)


@pytest.mark.parametrize("spread", ["contiguous", "interleaved"])
@pytest.mark.parametrize("along_k", [True, False])
def test_the_relay_sums_a_row_alike_at_any_height(along_k, spread):
    x, w = randn(40, 960), stored(torch.uint8, 480, 20)
    w = w.T.contiguous().T if along_k else w
    quantization = dict(scales=randn(10, 20), bits=4)
    relay = partial(tiles.split_k_relay, splits=3, spread=spread)
    check(relay, x, w, **quantization)
    assert torch.equal(relay(x, w, **quantization)[5:6], relay(x[5:6], w, **quantization))


def test_long_batched_strided_and_empty_inputs():
    scales = randn(2, 1, 1, 6)[..., ::2]
    check(
        tiles.plane_vec_matmul,
        randn(3, 2, 50),
        stored(torch.int8, 2, 1, 100, 6)[..., ::2, ::2],
        scales=scales,
    )
    check(
        tiles.plane_vec_matmul, randn(2, 9600), stored(torch.int8, 5, 9600).T, scales=randn(100, 5)
    )
    check(tiles.plane_vec_matmul, randn(0, 8), stored(torch.int8, 8, 3), scales=randn(3))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_float8_value_is_read(dtype):
    w = torch.arange(256, device=DEVICE).to(torch.uint8).view(dtype)[None]
    found = tiles.plane_vec_matmul(torch.ones(1, 1, device=DEVICE), w)
    # Triton's interpreter reads the codes of NaN and infinity as numbers.
    checked = w.float().isfinite() | (not INTERPRETING)
    torch.testing.assert_close(found[checked], w.float()[checked], rtol=0, atol=0, equal_nan=True)


def test_learned_scales_and_float64_get_their_gradients():
    w = stored(torch.uint8, 8, 3)
    args = [randn(*shape, dtype=torch.float64, grad=True) for shape in ((2, 16), (4, 3), (3,))]

    def product(x, scales, zero_points):
        return tiles.plane_vec_matmul(x, w, scales=scales, zero_points=zero_points, bits=4)

    torch.testing.assert_close(
        product(*args), args[0] @ dequantized(w, torch.float64, *args[1:], 4)
    )
    assert torch.autograd.gradcheck(product, args)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(scales=(5,)), r"scales of shape \[5\]"),
        (dict(scales=(5, 4)), r"scales \[5, 4\] has 5 groups, which must divide K = 12"),
        (dict(scales=(3, 4), group_size=6), "scales .* must be K / group_size = 2"),
        (dict(scales=(3, 4), group_size=5), "group_size 5 must divide K = 12"),
        (dict(scales=(4,), zero_points=(7, 4)), "zero_points .* must divide K"),
        (dict(zero_points=(4,)), "need scales"),
        (dict(bits=4), "two to a byte"),
        (dict(bits=3), "bits is 3"),
    ],
)
def test_a_bad_format_is_named(options, message):
    options = {name: randn(*x) if isinstance(x, tuple) else x for name, x in options.items()}
    with pytest.raises(ValueError, match=message):
        tiles.plane_vec_matmul(randn(2, 12), stored(torch.int8, 12, 4), **options)


@pytest.mark.parametrize(
    ("index", "message"), [("k i64", "does not cover"), ("const i64 3", "must be an axis")]
)
def test_a_stored_call_cannot_read_past_its_scales(index, message):
    program = f"tiles-score 1; {index}; load f32 0 %0; score f32; mul f32 %2 %1; return zero %3"
    x, w = randn(1, 1, 2, 8), stored(torch.int8, 1, 1, 8, 4)
    with pytest.raises(ValueError, match=message):
        quantized_matmul(x, w, None, None, False, x.dtype, 0, program, [randn(2)])
