"""What only several threads reach: runs of keys, shared sums, and copies of a learned table."""

from functools import partial

import pytest
import torch

from tests.helpers import TRITON, arange, assert_accurate, observe, plain_attention, qkv, randn
from torch_tiles import attention, plane_vec_matmul, split_k_relay

pytestmark = pytest.mark.skipif(TRITON, reason="the CPU route")


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def check(function, reference, *args):
    assert_accurate(function, reference, *args)
    assert all(map(torch.equal, observe(function, args), observe(function, args)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("visible", [0, 100, 4000])
def test_decoding_merges_runs_of_keys(visible, dtype):
    query, (_, key, value) = randn(1, 4, 2, 72, dtype=dtype), qkv(1, 4100, 72, (1, 1), dtype=dtype)
    mask = torch.where(arange(4100) < visible, 0.0, -1e30).to(dtype)
    check(
        *(partial(f, enable_gqa=True) for f in (attention, plain_attention)),
        query,
        key,
        value,
        mask,
    )


@pytest.mark.parametrize("lead", [(1, 1), (1, 2), (4, 3), (5, 2)], ids=str)
@pytest.mark.parametrize("bias", ["", "bhqk", "hqk", "qk", "bk", "k"])
def test_the_backward_shares_its_sums(lead, bias):
    args = qkv(200, 150, lead=lead, grad=True)
    shape = [n if axis in bias else 1 for axis, n in zip("bhqk", (*lead, 200, 150))]
    args += [randn(*shape, grad=True)] if bias else []
    check(*(partial(f, is_causal=True) for f in (attention, plain_attention)), *args)


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize(
    "m, k, n", [(1, 9000, 70), (5, 300, 3000), (33, 20000, 40), (500, 700, 450), (20, 333, 900)]
)
def test_products(m, k, n, linear):
    """Values of one sign show the error of a running sum most."""
    w = (randn(n, k) + 1).T if linear else randn(k, n) + 1
    args = [t.requires_grad_() for t in (randn(m, k) + 1, w, randn(n))]
    check(plane_vec_matmul, lambda x, w, bias: x @ w + bias, *args)


@pytest.mark.parametrize("spread", ["contiguous", "interleaved"])
def test_given_splits_give_the_same_bits_on_any_number_of_threads(spread):
    relay = partial(split_k_relay, randn(40, 5000), randn(5000, 70), splits=5, spread=spread)
    shared = relay()
    torch.set_num_threads(1)
    assert torch.equal(relay(), shared)
