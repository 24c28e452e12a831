"""The ops take what SDPA and `matmul` take, refuse the rest by name, and return no views."""

import io
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import torch_tiles as tiles
from tests.helpers import DEVICE, coin, observe, plain_attention, qkv, randn

sdpa = F.scaled_dot_product_attention
MATMULS = [tiles.plane_vec_matmul, tiles.split_k_relay]


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("make", [causal_lower_right, causal_upper_left])
@pytest.mark.parametrize("rows, keys", [(6, 70), (1, 70), (9, 9), (9, 5)])
def test_causal_bias(make, rows, keys):
    args, bias = qkv(rows, keys, 16, grad=True), make(rows, keys)
    dense = bias._materialize(DEVICE)
    for options in ({}, dict(is_causal=True), dict(window=(3, 99)), dict(query_offset=2)):
        found = observe(partial(tiles.attention, attn_mask=bias, **options), args)
        assert type(found[0]) is torch.Tensor
        assert_close(found, observe(partial(plain_attention, attn_mask=dense, **options), args))


def test_causal_bias_compiles_whole():
    args = *qkv(6, 70, 16), causal_lower_right(6, 70)
    compiled = torch.compile(lambda *a: tiles.attention(*a), backend="aot_eager", fullgraph=True)
    assert_close(compiled(*args), sdpa(*args))


def test_causal_bias_of_other_lengths_is_refused():
    with pytest.raises(ValueError, match="causal bias for 5 queries and 70 keys"):
        tiles.attention(*qkv(6, 70), causal_lower_right(5, 70))


@pytest.mark.parametrize(
    "kind", [np.float64, np.float32, np.array, torch.tensor, partial(torch.tensor, device=DEVICE)]
)
def test_scalars(kind):
    args, mask = qkv(5, 70, 16), coin(5, 70)
    for value in (0.25, 0.5, 0.5, -2.0):  # a repeated call must not keep the first value
        found = tiles.attention(*args, mask, kind(0.0), scale=kind(value), softcap=kind(3.0))
        assert_close(found, plain_attention(*args, mask, scale=value, softcap=3.0))
        assert_close(tiles.attention(*args, scale=kind(value)), sdpa(*args, scale=value))
        assert_close(tiles.softmax(args[0], scale=kind(value)), (args[0] * value).softmax(-1))


@pytest.mark.parametrize("kind", [np.float32, torch.tensor])
def test_scalars_out_of_range(kind):
    with pytest.raises(ValueError, match="dropout_p must be between"):
        tiles.attention(*qkv(), dropout_p=kind(1.5))


def test_numpy_integers_and_a_dropout_of_false():
    args, (one, three) = qkv(5, 9, 8), np.array([1, 3])
    found = tiles.attention(*args, None, False, np.True_, query_offset=one, window=(three, one))
    assert_close(found, plain_attention(*args, is_causal=True, query_offset=1, window=(3, 1)))
    assert_close(tiles.split_k_relay(args[0], args[1].mT, splits=three), args[0] @ args[1].mT)
    assert_close(
        tiles.softmax_tile(args[0], causal=True, origin=(three, one)),
        tiles.softmax_tile(args[0], causal=True, origin=(3, 1)),
    )


def test_numpy_scale_compiles_whole():
    args = qkv(5, 9, 8)
    compiled = torch.compile(
        lambda s: tiles.attention(*args, scale=s), backend="aot_eager", fullgraph=True
    )
    for value in (4.0, 9.0):
        assert_close(compiled(1 / np.sqrt(value)), sdpa(*args, scale=value**-0.5))


def test_a_learned_scale_is_refused():
    with pytest.raises(ValueError, match="scale gets no gradient"):
        tiles.attention(*qkv(), scale=torch.ones((), requires_grad=True))


@pytest.mark.parametrize("probability", [0.0, 0.3, 1.0])
def test_dropout_from_a_tensor(probability):
    query, value = randn(1, 2, 64, 64) * 0, torch.eye(64, device=DEVICE).requires_grad_()
    out = tiles.attention(query, query, value, dropout_p=torch.tensor(probability))
    assert abs((out == 0).float().mean() - probability) <= (0.02 if 0 < probability < 1 else 0)
    kept = out[out != 0]
    assert_close(kept * (1 - probability), torch.full_like(kept, 1 / 64))
    upstream = randn(*out.shape)
    assert_close(torch.autograd.grad(out, value, upstream)[0], (out.mT @ upstream).sum((0, 1)))


def dropped(q, k, v, p):
    """Each weight is 1 / keys, so what is kept shows the probability."""
    out = tiles.attention(q * 0, k, torch.eye(k.shape[2], device=DEVICE), dropout_p=p)
    return out.amax() * k.shape[2]


CHANGING = {
    "scale": (lambda *a: tiles.attention(*a[:3], scale=a[3]), None),
    "softcap": (lambda *a: tiles.attention(*a[:3], is_causal=True, softcap=a[3]), None),
    "softmax": (lambda q, k, v, s: tiles.softmax(q, scale=s), None),
    "softmax_tile": (lambda q, k, v, s: tiles.softmax_tile(q, scale=s)[0], None),
    "dropout_p": (dropped, lambda q, k, v, p: q.new_tensor(1 / (1 - p))),
}


@pytest.mark.parametrize(
    "name, backend",
    [*((name, "aot_eager") for name in CHANGING), ("softcap", "tiles"), ("dropout_p", "inductor")],
)
def test_a_changing_float_takes_two_graphs(name, backend):
    (function, reference), args = CHANGING[name], qkv(9, 9, 8, grad=name != "dropout_p")
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    for step, value in enumerate((0.1, 0.2, 0.3, 0.45, 0.7)):
        with torch._dynamo.config.patch(error_on_recompile=step > 1):
            found = observe(compiled, [*args, value])
        assert_close(found, observe(reference or function, [*args, value]))


@pytest.mark.parametrize("matmul", MATMULS)
@pytest.mark.parametrize(
    "left, right",
    [((7,), (7,)), ((7,), (7, 5)), ((3, 7), (7,)), ((7,), (2, 7, 5)), ((2, 3, 7), (7,))],
)
def test_vectors(matmul, left, right):
    x, w = randn(*left, grad=True), randn(*right, grad=True)
    assert_close(observe(matmul, [x, w]), observe(torch.matmul, [x, w]))
    shape = (x @ w).shape
    for start in range(len(shape) + 1):
        args = [x, w, randn(*shape[start:], grad=True)]
        assert_close(observe(matmul, args), observe(lambda x, w, bias: x @ w + bias, args))


class Everything(torch.nn.Module):
    def forward(self, x):
        out = tiles.attention(x, x, x, is_causal=True, query_offset=x.shape[1] // 2)
        return tiles.plane_vec_matmul(tiles.softmax(out @ x.mT), x)


@pytest.mark.once
@pytest.mark.parametrize("strict", [False, True])
def test_export_with_an_unbounded_length(strict):
    shapes, file = dict(x={1: torch.export.Dim("length")}), io.BytesIO()
    program = torch.export.export(
        Everything(), (randn(2, 9, 8),), dynamic_shapes=shapes, strict=strict
    )
    torch.export.save(program, file)
    for loaded in (torch.export.load(file), program.run_decompositions()):
        for x in (randn(2, 3, 8), randn(2, 300, 8)):
            assert_close(loaded.module()(x), Everything()(x))
    with pytest.raises(RuntimeError, match="limited to 2"):
        program.module()(randn(2, 1, 8).expand(2, 2**28, 8))


def test_calls_stored_without_the_number_tensors_still_run():
    args = qkv(5, 9, 8)
    stored = None, 0.0, False, 0.5, False, 0, None, [], None, None, False
    assert_close(torch.ops.tiles.attention(*args, *stored)[0], sdpa(*args, scale=0.5))
    assert_close(torch.ops.tiles.softmax(args[0], 1.0, None, False, None), args[0].softmax(-1))


class Unknown(torch.Tensor):
    pass


class Tagged(torch.nn.Parameter):
    pass


@pytest.mark.once
@pytest.mark.parametrize(
    "name, call",
    [
        ("query", lambda odd, x: tiles.attention(odd, x, x)),
        ("attn_mask", lambda odd, x: tiles.attention(x, x, x, odd)),
        ("scale", lambda odd, x: tiles.attention(x, x, x, scale=odd[0, 0])),
        ("mask", lambda odd, x: tiles.softmax(x, mask=odd)),
        ("w", lambda odd, x: tiles.plane_vec_matmul(x, odd)),
        ("bias", lambda odd, x: tiles.split_k_relay(x, x, odd)),
    ],
)
@torch.no_grad()
def test_subclasses(name, call):
    x = randn(4, 4)
    with pytest.raises(TypeError, match=f"{name} is a .*Unknown"):
        call(x.as_subclass(Unknown), x)
    assert_close(call(Tagged(x), x), call(x, x))


def attention_with_state(x):
    return tiles.attention(x, x, x, return_state=True)


RESULTS = {
    "attention": attention_with_state,
    "merge": lambda x: tiles.merge_attention(*zip(attention_with_state(x))),
    "softmax": tiles.softmax,
    "softmax_tile": tiles.softmax_tile,
    "softmax_finish": lambda x: tiles.softmax_finish(x, (x[..., 0], x[..., 1])),
    "plane_vec_matmul": lambda x: tiles.plane_vec_matmul(x, x),
    "split_k_relay": lambda x: tiles.split_k_relay(x, x, splits=2),
}


@pytest.mark.parametrize("name", RESULTS)
@pytest.mark.parametrize("lead", [(), (2,), (2, 3), (2, 1, 3)])
def test_results_are_no_views(name, lead):
    x = randn(*lead, 8, 8, grad=True)
    assert not any(result._is_view() for result in tree_leaves(RESULTS[name](x)))
    with torch.no_grad():
        results = tree_leaves([RESULTS[name](x) for _ in range(2)])  # the second is planned
    for result in results:
        result += randn(1, grad=True)


def test_a_write_to_a_saved_result_is_noticed():
    out = tiles.softmax(randn(3, 8, grad=True)).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_merging_stacked_shards():
    query, key, value = qkv(5, 12, 8)
    shards = zip(key.chunk(3, 2), value.chunk(3, 2))
    outputs, states = zip(*(tiles.attention(query, *kv, return_state=True) for kv in shards))
    for given in (states, tiles.SoftmaxState(*map(torch.stack, zip(*states)))):
        assert_close(tiles.merge_attention(torch.stack(outputs), given)[0], sdpa(query, key, value))
