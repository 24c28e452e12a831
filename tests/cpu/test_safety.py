"""The CPU kernels read raw memory: a call from a saved file must not lead them outside a tensor."""

import ctypes
import math
import mmap

import pytest
import torch

import torch_tiles
from tests.helpers import TRITON, plain_attention, qkv
from torch_tiles.score import expr as E
from torch_tiles.score import variants
from torch_tiles.score.program import Program

pytestmark = pytest.mark.skipif(TRITON, reason="the CPU route")
scored_attention = torch.ops.tiles.scored_attention


def attend(score, captures, args, sizes=(), states=None, sinks=None):
    text = Program(score).text
    return scored_attention(*args, text, captures, list(sizes), states, sinks, False, False)[0]


def table(*index):
    return E.load(0, index, torch.float32)


@pytest.mark.parametrize("rows", [2, 70])
@pytest.mark.parametrize(
    "index",
    [E.K, E.H + 99, E.const(100), E.const(-1), E.K - 1, E.Q * 100, E.lag(E.ZERO), E.K * 2**40],
    ids=str,
)
def test_an_index_out_of_range_is_refused(index, rows):
    with pytest.raises(IndexError, match="out of range"):
        attend(E.score() + table(index), [torch.zeros(100)], qkv(rows, 150))


def test_a_bad_index_is_refused_in_a_tile_that_is_skipped():
    chosen = E.load(1, [E.K], torch.int64)
    score = variants.hide(E.score() + table(chosen), E.K <= E.Q)
    indices = torch.zeros(300, dtype=torch.int64)
    attend(score, [torch.zeros(5), indices], qkv(70, 300))
    indices[299] = 5
    with pytest.raises(IndexError):
        attend(score, [torch.zeros(5), indices], qkv(70, 300))


def test_several_computed_indices_are_all_checked():
    score = E.score() + table((E.Q + E.K) % 7) + table(E.B * 3 + E.H) + table(E.lag(E.size(0)))
    args, values = qkv(), torch.zeros(219)
    wanted = plain_attention(*args, scale=1.0)
    torch.testing.assert_close(attend(score, [values], args, [69]), wanted, atol=1e-4, rtol=0)
    with pytest.raises(IndexError):
        attend(score, [values], args, [70])


def test_an_empty_table_is_refused():
    with pytest.raises(IndexError):
        attend(E.score() + table(E.K % 3), [torch.zeros(0)], qkv())


def test_integer_division_by_zero_is_an_error_and_no_crash():
    score = variants.hide(E.score(), E.K // E.size(0) <= E.Q)
    with pytest.raises(RuntimeError, match="division by zero"):
        attend(score, [], qkv(), [0])


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda q, k, v: dict(args=(q, k[:1], v)), "key must be"),
        (lambda q, k, v: dict(args=(q, k[..., :5], v)), "key must be"),
        (lambda q, k, v: dict(args=(q, k, v[:, :, :9])), "value must be"),
        (lambda q, k, v: dict(args=(q, k.half(), v)), "key must be"),
        (lambda q, k, v: dict(args=(q[:, :1], k, v)), "heads must divide"),
        (lambda *_: dict(sizes=[2**40]), "limited to"),
        (lambda *_: dict(states=torch.ones(1, 1, 2, 3)), "states must be"),
        (lambda *_: dict(states=torch.ones(1, 1, 2, 2, dtype=torch.int8)), "expanded size"),
        (lambda *_: dict(sinks=torch.ones(2, 2, 5)), "expanded size"),
    ],
)
def test_operands_that_do_not_fit_together_are_refused(change, message):
    args = qkv()
    with pytest.raises((ValueError, RuntimeError), match=message):
        attend(E.score(), [], **dict(args=args) | change(*args))


def test_a_tile_map_of_a_negative_length_is_refused():
    keep = torch.ones(9, dtype=torch.bool)
    text = Program(variants.hide(E.score(), E.load(0, [E.K], torch.bool))).text
    with pytest.raises(ValueError, match="limited to"):
        torch.ops.tiles.tile_states(keep, text, [keep], [], [1, 1, 5, -9, 2, 2])


def before_a_guard_page(x):
    """A copy that ends where readable memory does."""
    pages = -(-x.nbytes // mmap.PAGESIZE)
    memory = mmap.mmap(-1, (pages + 1) * mmap.PAGESIZE)
    start = pages * mmap.PAGESIZE - x.nbytes
    copy = torch.frombuffer(memory, dtype=x.dtype, count=x.numel(), offset=start)
    guard = ctypes.c_void_p(copy.data_ptr() + x.nbytes)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    return copy.view(x.shape).copy_(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [1, 37])
def test_nothing_is_read_past_the_end_of_a_tensor(rows, dtype):
    def everything(q, k, v, keep, bias):
        out = torch_tiles.attention(q, k, v, keep), torch_tiles.attention(q, k, v, bias)
        products = (torch_tiles.plane_vec_matmul(q, w) for w in (k.mT, v[:, :, :21]))
        learned = q.detach().requires_grad_()
        gradient = torch.autograd.grad(torch_tiles.attention(learned, k, v, keep), learned, q)
        return *out, *products, *gradient, torch_tiles.softmax(bias, mask=keep)

    bias = torch.randn(rows, 75, dtype=dtype)
    args = [*qkv(rows, 75, 21, dtype=dtype), bias > -1, bias]
    found = everything(*map(before_a_guard_page, args))
    torch.testing.assert_close(found, everything(*args), rtol=0, atol=0)


def test_a_repeated_call_tells_operands_apart_that_were_once_the_same():
    query, key, value = qkv(70, 70)
    attend(E.score(), [], (query, query, query))
    wanted = plain_attention(query, key, value, scale=1.0)
    torch.testing.assert_close(
        attend(E.score(), [], (query, key, value)), wanted, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("rows, keys", [(1, 3), (8, 8), (70, 150)])
def test_a_nan_query_gives_a_nan_row_and_no_other(rows, keys):
    query, key, value = qkv(rows, keys)
    query[0, 1, 0, 3] = math.nan
    found = torch_tiles.attention(query, key, value)
    assert torch.equal(found.isnan(), plain_attention(query, key, value).isnan())
