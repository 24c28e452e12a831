from functools import partial

import pytest
import torch

from tests.helpers import DTYPES, TRITON, assert_accurate, randn
from torch_tiles import plane_vec_matmul, plans, split_k_relay

pytestmark = pytest.mark.usefixtures("route")


def plain(x, w, bias=None):
    return x @ w if bias is None else x @ w + bias


@pytest.mark.smoke
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [1, 3, 70])
@pytest.mark.parametrize("linear", [False, True])
def test_plane_vec(dtype, rows, linear):
    w = randn(45, 2053, dtype=dtype).T if linear else randn(2053, 45, dtype=dtype)
    x, bias = randn(rows, 2053, dtype=dtype, grad=True), randn(45, dtype=dtype, grad=True)
    assert_accurate(plane_vec_matmul, plain, x, w.requires_grad_(), bias)


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 3, 1, 40), (40, 9), (9,)],
        [(2, 1, 2, 40), (3, 40, 9), (3, 1, 9)],
        [(2, 40), (2, 3, 2, 40, 9), ()],
        [(0, 4), (4, 3), (3,)],
        [(2, 0), (0, 3), (3,)],
        [(2, 4), (4, 0), (0,)],
    ],
    ids=str,
)
def test_batches_and_empties(shapes):
    assert_accurate(plane_vec_matmul, plain, *(randn(*shape, grad=True) for shape in shapes))


def test_strided_operands_are_not_read_past():
    x, w = randn(1, 210).fill_(torch.nan), randn(19, 128).fill_(torch.nan)
    assert_accurate(plane_vec_matmul, plain, x[:, 3:205:2].normal_(), w[:, 1:102].normal_().T)


@pytest.mark.parametrize("columns", [16, 70, 300])
def test_rows_that_lie_whole_pages_apart(columns):
    x, w = randn(70, 1024)[:, :200], randn(200, columns)
    assert_accurate(plane_vec_matmul, plain, x, w)
    assert torch.equal(split_k_relay(x, w, splits=2), split_k_relay(x.contiguous(), w, splits=2))


def test_what_the_backward_does_not_need_may_be_written():
    x, w, bias = randn(3, 40, grad=True), randn(40, 9), randn(9)
    hidden = x * 2
    out = plane_vec_matmul(hidden, w, bias)
    hidden += 1
    bias += 1
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0], 2 * w.sum(1).expand(3, -1))


def test_float32_out_of_half_inputs():
    x, w = randn(2, 300, dtype=torch.float16), randn(300, 20, dtype=torch.float16)
    found = plane_vec_matmul(x, w, out_dtype=torch.float32)
    torch.testing.assert_close(found, x.float() @ w.float(), rtol=1e-4, atol=1e-4)


@pytest.fixture(params=["fold", "turns"] if TRITON else ["fold"])
def protocol(request, monkeypatch):
    """Only Triton's kernels take turns, and only for outputs too large to interpret."""
    from torch_tiles.triton_host import matmul

    if request.param == "turns":
        monkeypatch.setattr(matmul, "MOST_FOLDED", 0)
    plans.cache.clear()
    yield
    plans.cache.clear()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("spread", ["contiguous", "interleaved"])
@pytest.mark.parametrize("splits", [None, 1, 4, 50])
def test_relay(dtype, spread, splits, protocol):
    args = randn(20, 1100, dtype=dtype), randn(1100, 70, dtype=dtype), randn(70, dtype=dtype)
    relay = partial(split_k_relay, splits=splits, spread=spread)
    assert_accurate(relay, plain, *args)
    assert torch.equal(relay(*args), relay(*args))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_row_does_not_depend_on_the_batch(dtype):
    a, b = randn(130, 700, dtype=dtype), randn(700, 33, dtype=dtype)
    whole = split_k_relay(a, b, splits=3)
    for rows in (slice(0, 1), slice(77, 78), slice(5, 24)):
        assert torch.equal(split_k_relay(a[rows], b, splits=3), whole[rows])


@pytest.mark.gpu
@pytest.mark.reads_values
def test_relay_on_two_streams_and_in_a_graph(protocol):
    a, b = randn(256, 16384, dtype=torch.bfloat16), randn(16384, 512, dtype=torch.bfloat16)
    relay = partial(split_k_relay, a, b, splits=100)  # more programs than fit on the GPU at once
    wanted, found = relay(), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 50:
        with torch.cuda.stream(stream):
            found.append(relay())
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = relay()
    for _ in range(50):
        graph.replay()
        found += [captured.clone(), relay()]
    assert all(torch.equal(x, wanted) for x in found)
