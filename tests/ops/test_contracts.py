"""Each op as a PyTorch op: opcheck, transforms, compilers, FLOP counts and bad input."""

from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import torch_tiles as tiles
from tests.helpers import DEVICE, coin, observe, qkv, randn


def tile_and_finish(scores, m, l):
    probs, state, alpha = tiles.softmax_tile(scores, (m, l.abs()), causal=True, origin=(3, 0))
    return tiles.softmax_finish(probs, state) * alpha[..., None]


CALLS = {
    "attention": lambda: (
        partial(tiles.attention, is_causal=True, softcap=5.0),
        qkv(5, 9, 8, grad=True),
    ),
    "masked attention": lambda: (tiles.attention, [*qkv(5, 300, 8, grad=True), coin(2, 1, 5, 300)]),
    "softmax": lambda: (
        lambda x, bias: tiles.softmax(x, mask=bias, scale=0.5),
        [randn(2, 5, 9, grad=True), randn(2, 1, 9, grad=True)],
    ),
    "softmax_tile": lambda: (
        tile_and_finish,
        [randn(*shape, grad=True) for shape in ((2, 5, 9), (2, 5), (2, 5))],
    ),
    "plane_vec_matmul": lambda: (
        tiles.plane_vec_matmul,
        [randn(*shape, grad=True) for shape in ((2, 3, 9), (2, 9, 5), (2, 1, 5))],
    ),
    "quantised matmul": lambda: (
        lambda x, w, scales: tiles.plane_vec_matmul(x, w, scales=scales, bits=4),
        [randn(2, 3, 32, grad=True), (randn(2, 16, 5) * 30).to(torch.int8), randn(2, 2, 5)],
    ),
    "split_k_relay": lambda: (
        partial(tiles.split_k_relay, splits=2),
        [randn(2, 3, 200, grad=True), randn(2, 200, 5, grad=True)],
    ),
}


@pytest.fixture(params=CALLS)
def call(request):
    return CALLS[request.param]()


def test_opcheck(call):
    seen = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "tiles":
                seen.append((op, args))
            return op(*args, **(kwargs or {}))

    with Watcher():
        observe(*call)
    assert seen
    for op, args in seen:
        learns = "backward" not in op.name()
        torch.library.opcheck(
            op,
            tree_map_only(
                torch.Tensor,
                lambda x, learns=learns: x.detach().requires_grad_(x.requires_grad and learns),
                args,
            ),
        )


@pytest.mark.parametrize(
    "backend, dynamic", [("inductor", False), ("tiles", False), ("tiles", True)]
)
def test_compiles_whole(call, backend, dynamic):
    function, args = call
    compiled = torch.compile(
        lambda *xs: function(*xs), backend=backend, fullgraph=True, dynamic=dynamic
    )
    torch.testing.assert_close(observe(compiled, args), observe(function, args))


def test_repeated_calls_see_new_data(call):
    function, args = call
    for _ in range(3):
        args = [x.detach().flip(0) for x in args]
        wanted = function(*(x.clone().requires_grad_(x.is_floating_point()) for x in args))
        torch.testing.assert_close(function(*args), wanted.detach(), check_stride=True)


def test_gradients_of_each_sample(call):
    function, args = call

    def loss(*xs):
        return function(*xs).sin().sum()

    (wanted,) = torch.autograd.grad(loss(*args), args[0])
    torch.testing.assert_close(torch.func.grad(loss)(*args), wanted)
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(loss))(*args), wanted)


def test_vmap_over_one_argument(call):
    function, (first, *rest) = call
    stacked = torch.stack([first, -first, first * 2], 1)
    wanted = torch.stack([function(x, *rest) for x in stacked.unbind(1)])
    torch.testing.assert_close(torch.func.vmap(lambda x: function(x, *rest), 1)(stacked), wanted)


@pytest.mark.parametrize("name", [name for name in CALLS if "attention" not in name])
def test_forward_mode_is_refused(name):
    function, (first, *rest) = CALLS[name]()
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: function(x, *rest), (first.detach(),), (first.detach(),))


def test_matmuls_follow_autocast():
    x, w = randn(2, 8), randn(8, 4)
    with torch.autocast(DEVICE, torch.bfloat16):
        torch.testing.assert_close(tiles.plane_vec_matmul(x, w), x @ w)


def test_flop_counts():
    def flops(function, *args):
        with FlopCounterMode(display=False) as counter:
            function(*args)
        return counter.get_total_flops()

    assert flops(tiles.split_k_relay, randn(2, 3, 8), randn(8, 4)) == 2 * 6 * 8 * 4
    assert flops(tiles.attention, *qkv(5, 9, 8)) == 4 * 4 * 5 * 9 * 8


def ones(*shape, **options):
    return torch.ones(shape, **options)


def attend(**options):
    return tiles.attention(ones(2, 4, 5, 8), ones(2, 4, 6, 8), ones(2, 4, 6, 8), **options)


@pytest.mark.once
@pytest.mark.parametrize(
    "bad, error, message",
    [
        (
            lambda: tiles.attention(ones(8), ones(6, 8), ones(6, 8)),
            ValueError,
            r"query needs at least 2 .*\[8\]",
        ),
        (lambda: tiles.attention(ones(5, 8), ones(6, 7), ones(6, 8)), ValueError, r"key \[6, 7\]"),
        (
            lambda: tiles.attention(ones(5, 8), ones(6, 8).half(), ones(6, 8)),
            TypeError,
            "key torch.float16",
        ),
        (
            lambda: tiles.attention(ones(5, 8), ones(6, 8, device="meta"), ones(6, 8)),
            ValueError,
            "key is on meta",
        ),
        (
            lambda: tiles.attention(ones(4, 5, 8), ones(2, 6, 8), ones(2, 6, 8)),
            ValueError,
            "enable_gqa is off",
        ),
        (
            lambda: tiles.attention(ones(4, 5, 8), ones(3, 6, 8), ones(3, 6, 8), enable_gqa=True),
            ValueError,
            "3 heads must divide",
        ),
        (lambda: attend(attn_mask=ones(5, 7)), ValueError, r"attn_mask of shape \[5, 7\]"),
        (lambda: attend(attn_mask=ones(5, 6).long()), TypeError, "attn_mask .* torch.int64"),
        (lambda: attend(dropout_p=1.5), ValueError, "dropout_p .* 1.5"),
        (lambda: attend(window=(-1, 0)), ValueError, "window"),
        (lambda: attend(softcap=0.0), ValueError, "softcap"),
        (lambda: attend(sinks=ones(3)), ValueError, r"sinks .*\[3\]"),
        (lambda: attend(query_offset=ones(3).long()), ValueError, "query_offset"),
        (lambda: attend(query_offset=2**40), ValueError, "query_offset is limited"),
        (lambda: tiles.merge_attention([ones(5, 8)], []), ValueError, "1 and 0"),
        (lambda: tiles.softmax(ones(2, 3).long()), TypeError, "scores .* torch.int64"),
        (lambda: tiles.softmax(ones(2, 3), mask=ones(4, 2, 3)), ValueError, "mask of shape"),
        (lambda: tiles.softmax(ones(2, 3), out_dtype=torch.int8), TypeError, "out_dtype"),
        (
            lambda: tiles.softmax_tile(ones(2, 3), (ones(3), ones(2))),
            ValueError,
            r"state.m .*\[3\]",
        ),
        (lambda: tiles.softmax_tile(ones(2, 3), origin=(0, -1)), ValueError, "origin"),
        (
            lambda: tiles.plane_vec_matmul(ones(2, 3), ones(4, 5)),
            ValueError,
            r"x \[2, 3\] and w \[4, 5\]",
        ),
        (
            lambda: tiles.plane_vec_matmul(ones(2, 3), ones(3, 5), ones(4)),
            ValueError,
            "bias of shape",
        ),
        (lambda: tiles.split_k_relay(ones(2, 3), ones(3, 5), splits=0), ValueError, "splits .* 0"),
        (
            lambda: tiles.split_k_relay(ones(2, 3), ones(3, 5), spread="wide"),
            ValueError,
            "spread .* 'wide'",
        ),
    ],
)
def test_bad_input_is_named(bad, error, message):
    with pytest.raises(error, match=message):
        bad()
    with FakeTensorMode(), pytest.raises(error, match=message):
        bad()
