"""The ops on generated shapes and strides, against plain PyTorch in float64.

Inputs are views into NaN, so a read past one shows. TILES_EXAMPLES sets how many run.
"""

import math
import os
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import torch_tiles
from tests.helpers import (
    DEVICE,
    DTYPES,
    TRITON,
    observe,
    plain_attention,
    plain_softmax,
)
from tests.patterns.harness import assert_same

pytestmark = pytest.mark.timeout(0)
pick = st.sampled_from
generated = settings(
    max_examples=int(os.environ.get("TILES_EXAMPLES", 30 if TRITON else 200)),
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
lengths = pick([3, 1, 17, 64, 0, 70, 270])
leads = st.lists(pick([2, 1, 3]), max_size=3).filter(lambda lead: math.prod(lead) <= 6)


@st.composite
def views(draw, shape, dtype, grad=False):
    """Dense, or permuted, stepped, offset and expanded."""
    if dtype == torch.bool:
        return draw(views(shape, torch.float32)) > -0.5
    if draw(st.booleans()):
        return torch.randn(shape).to(DEVICE, dtype).requires_grad_(grad)
    order = draw(st.permutations(range(len(shape))))
    own = [min(shape[d], 1) if draw(st.integers(0, 7)) == 7 else shape[d] for d in order]
    parts = [
        slice(start, start + n * step, step)
        for n in own
        for start, step in [draw(pick([(0, 1), (1, 1), (1, 2)]))]
    ]
    around = torch.full([part.stop for part in parts], math.nan, dtype=dtype, device=DEVICE)
    inside = around[tuple(parts)].normal_().permute([order.index(d) for d in range(len(shape))])
    return inside.expand(shape).requires_grad_(grad)


def broadcasting(data, shape):
    return [data.draw(pick([n, 1])) for n in shape]


def check(function, reference, args):
    torch.manual_seed(0)
    exact = [
        x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
        for x in args
    ]
    found = observe(function, args)
    wanted = [want.to(args[0].dtype) for want in observe(reference, exact)]
    assert_same(found, wanted, unit=4.0)


@generated
@given(st.data(), leads, lengths, lengths, pick([8, 1, 24]), pick(DTYPES), st.booleans())
def test_attention(data, lead, rows, keys, size, dtype, grad):
    options = dict(
        is_causal=data.draw(st.booleans()),
        query_offset=data.draw(pick([0, keys - rows, -2])),
        window=data.draw(pick([None, None, (0, 0), (70, 3)])),
        softcap=data.draw(pick([None, None, 3.0])),
    )
    shared = broadcasting(data, lead)
    shapes = (*lead, rows, size), (*shared, keys, size), (*shared, keys, data.draw(pick([size, 5])))
    args = [data.draw(views(shape, dtype, grad)) for shape in shapes]
    if kind := data.draw(pick([None, torch.bool, dtype])):
        args.append(data.draw(views(broadcasting(data, (*lead, rows, keys)), kind)))
    check(partial(torch_tiles.attention, **options), partial(plain_attention, **options), args)


@generated
@given(st.data(), leads, lengths, lengths | st.just(5000), pick(DTYPES), st.booleans())
def test_softmax(data, lead, rows, columns, dtype, causal):
    shape = (*lead, min(rows, 17), columns)

    def plain(scores, mask):
        visible = mask.expand(shape).tril() if causal else mask
        return plain_softmax((scores * 0.7).masked_fill(~visible, -math.inf))

    check(
        lambda scores, mask: torch_tiles.softmax(scores, scale=0.7, mask=mask, causal=causal),
        plain,
        [
            data.draw(views(shape, dtype, True)),
            data.draw(views(broadcasting(data, shape), torch.bool)),
        ],
    )


@generated
@given(st.data(), leads, lengths, lengths | st.just(1031), lengths, pick(DTYPES))
def test_matmuls(data, lead, m, k, n, dtype):
    m, n = min(m, 70), min(n, 70)
    shapes = (*lead, m, k), (*broadcasting(data, lead), k, n), broadcasting(data, (m, n))
    relay = partial(
        torch_tiles.split_k_relay,
        splits=data.draw(pick([None, 1, 3, 9])),
        spread=data.draw(pick(["contiguous", "interleaved"])),
    )
    check(
        data.draw(pick([torch_tiles.plane_vec_matmul, relay])),
        lambda x, w, bias: x @ w + bias,
        [data.draw(views(shape, dtype)) for shape in shapes],
    )
