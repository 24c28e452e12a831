"""Attention's forward mode, and its second derivatives."""

import functools

import pytest
import torch
from torch.autograd import forward_ad

import torch_tiles as tiles
from tests.helpers import DTYPES, arange, assert_accurate, coin, plain_attention, qkv, randn
from torch_tiles.ops.scored_attention import attend
from torch_tiles.portable import attention as portable
from torch_tiles.score import expr as E
from torch_tiles.score.program import Program

pytestmark = pytest.mark.usefixtures("route")


def with_tangents(function, **options):
    """Of the first half of its arguments, along the second half."""

    def run(*args):
        half = len(args) // 2
        return torch.func.jvp(functools.partial(function, **options), args[:half], args[half:])

    return run


def assert_tangents(shapes, dtype=torch.float32, **options):
    args = [randn(*shape, dtype=dtype) for shape in shapes * 2]
    assert_accurate(
        *(with_tangents(f, **options) for f in (tiles.attention, plain_attention)), *args
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [3, 70])
def test_tangents(dtype, rows):
    shapes = [(1, 4, rows, 23), (1, 2, 150, 23), (1, 2, 150, 40)]
    assert_tangents(shapes, dtype, is_causal=True, query_offset=75, softcap=5.0, enable_gqa=True)


def test_tangents_under_a_tile_map_and_a_finite_fill():
    hidden = ~coin(70, 300) | (arange(300) > 100) | (arange(70)[:, None] == 5)
    mask = hidden * torch.finfo(torch.float32).min
    shapes = [(1, 2, 70, 16), (1, 2, 300, 16), (1, 2, 300, 16)]
    args = [randn(*shape) for shape in shapes * 2]
    functions = (
        with_tangents(lambda *x, f=f: f(*x, mask.to(x[0])))
        for f in (tiles.attention, plain_attention)
    )
    assert_accurate(*functions, *args)


def test_tangents_of_a_bias_of_zeros_and_of_sinks():
    args = [*qkv(), torch.zeros_like(randn(70, 150)), randn(2)]
    functions = (
        with_tangents(lambda *x, f=f: f(*x[:4], sinks=x[4]))
        for f in (tiles.attention, plain_attention)
    )
    assert_accurate(*functions, *args, *map(torch.randn_like, args))


def test_tangents_of_a_large_head():
    assert_tangents([(1, 1, 40, 200), (1, 1, 70, 200), (1, 1, 70, 136)])


def test_a_detached_tangent_leaves_the_ordinary_backward():
    def loss(function, *args):
        out, tangent = with_tangents(function, is_causal=True)(*args)
        return out * tangent.detach()

    functions = (functools.partial(loss, f) for f in (tiles.attention, plain_attention))
    assert_accurate(*functions, *qkv(grad=True), *qkv())


@pytest.mark.parametrize("grad", [False, True])
def test_dual_tensors(grad):
    def along_keys(function, query, key, value, step):
        with forward_ad.dual_level():
            out = function(query, forward_ad.make_dual(key, step), value)
            return forward_ad.unpack_dual(out).tangent.detach()

    functions = (functools.partial(along_keys, f) for f in (tiles.attention, plain_attention))
    assert_accurate(*functions, *qkv(lead=(2,), grad=grad), randn(2, 150, 32))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_jvp_is_one_op(dynamic):
    def step(*args):
        out, tangent = with_tangents(tiles.attention, is_causal=True)(*args)
        return out * tangent.detach()

    args = [*qkv(grad=True), *qkv()]
    compiled = torch.compile(step, backend="tiles", fullgraph=True, dynamic=dynamic)
    found, wanted = compiled(*args), step(*args)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), args[:3]) for y in (found, wanted)))


def softmax_with_everything(query, key, value, bias, sinks):
    torch.manual_seed(0)
    out, state = tiles.attention(
        query, key, value, bias, 0.2, True, enable_gqa=True, softcap=3.0, sinks=sinks,
        return_state=True,
    )  # fmt: skip
    return out, state.lse


def sigmoid_over_pages(query, key, value, bias, _):
    score = E.score(torch.float64) + E.load(0, [E.ZERO, E.ZERO, E.Q, E.K], torch.float64, "table")
    program = Program(E.apply("sigmoid", E.where(E.K <= E.Q, score, -torch.inf)), normalises=False)
    key, value = (x[0].unflatten(1, (3, 2)).transpose(0, 1) for x in (key, value))
    pages = torch.tensor([[2, 0, 2]], device=query.device)
    return attend(query, key, value, program, [bias[None, None]], [], None, False, pages=pages)[0]


@pytest.mark.once
@pytest.mark.reads_values
@pytest.mark.parametrize("function", [softmax_with_everything, sigmoid_over_pages])
def test_float64_gradient_checks(function, monkeypatch):
    monkeypatch.setattr(portable, "_CHUNK_SCORES", 40)  # two chunks
    shapes = (1, 2, 5, 3), (1, 1, 6, 3), (1, 1, 6, 2), (5, 6), (2,)
    args = [randn(*shape, dtype=torch.float64, grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(function, args, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, args, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.once
@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.jacrev])
def test_hessians(outer, inner):
    def hessian(function):
        return outer(inner(lambda x: function(x, x, x, is_causal=True).sin().sum()))(x)

    x = randn(3, 2, dtype=torch.float64)
    torch.testing.assert_close(hessian(tiles.attention), hessian(plain_attention))


@pytest.mark.once
@pytest.mark.cpu
def test_a_second_derivative_needs_nothing_square(monkeypatch):
    monkeypatch.setattr(portable, "_CHUNK_SCORES", 1 << 16)
    x = randn(1, 1, 1024, 8, grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        (gradient,) = torch.autograd.grad(
            tiles.attention(x, x, x).sin().sum(), x, create_graph=True
        )
        gradient.square().sum().backward()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
    assert 0 < sizes.cumsum(0).max() < 4 * 1024 * 1024 * 2
