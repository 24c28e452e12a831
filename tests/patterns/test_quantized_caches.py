"""Attention over a cache that the model dequantises, as people write it."""

import math

import pytest
import torch
import torch.nn.functional as F

from inductor_ext.options import Options
from inductor_ext.rewrite.graph import rewrite_graph
from tests.helpers import DEVICE, arange, assert_accurate, randn
from tests.patterns.harness import assert_matches_eager, recognised

HALF, E4M3 = torch.bfloat16, torch.float8_e4m3fn
STORED = [torch.int8, E4M3]  # as in tests/ops, whose compiled CPU loops then serve


def inputs(rows=1, keys=80, dtype=HALF, grad=False):
    """Queries of 4 heads, then keys and values of 2, and a scale for each token of each."""
    stored = [(randn(2, 2, keys, 32) * 40).clamp(-127, 127).to(kind) for kind in STORED]
    scales = [(randn(2, 2, keys, 1).div(4).exp() / 40).to(dtype) for _ in stored]
    return randn(2, 4, rows, 32, dtype=dtype, grad=grad), *stored, *scales


def operands(function, *args, dynamic=None):
    """The key and the value that our op is given, after checking the results."""
    found = []

    def backend(graph, _):
        rewrite_graph(graph, Options("triton"))
        op = torch.ops.tiles.scored_attention.default
        for node in graph.graph.find_nodes(op="call_function", target=op):
            found.extend(x.meta["example_value"] for x in node.args[1:3])
        return torch.fx.Interpreter(graph).run

    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
    assert_matches_eager(compiled, function, args)
    return found


def repeat_kv(x):
    return x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)


def sdpa(q, k, v, **options):
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)


def by_hand(q, k, v):
    k, v = (x if x.size(1) == 4 else repeat_kv(x) for x in (k, v))
    scores = (q @ k.mT / math.sqrt(32)).masked_fill(arange(k.size(2)) > 50, torch.finfo(HALF).min)
    return scores.float().softmax(-1).to(q.dtype) @ v


def attending(dequantize, attend=sdpa):
    return lambda q, k, v, ks, vs: attend(q, dequantize(k, ks), dequantize(v, vs))


def cast_and_scale(x, s):
    return x.to(s.dtype) * s


def token_major(x, s):
    flat = (x.transpose(1, 2).to(HALF) * s.transpose(1, 2)).flatten(2)
    return flat.unflatten(2, (2, 32)).transpose(1, 2)


FOLDED = {
    "cast and scaled": cast_and_scale,
    "scale first, in float32": lambda x, s: (s.float() * x.float()).to(HALF),
    "divided": lambda x, s: x.to(HALF) / s.reciprocal(),
    "in place": lambda x, s: x.to(HALF).mul_(s),
    "for each head, twice": lambda x, s: x.to(HALF) * s[:1, :, :1] * s[0, 0, 0, 0].sqrt(),
    "by a number": lambda x, s: x.to(HALF) * 0.02,
    "expanded scale": lambda x, s: x.to(HALF) * s.expand_as(x),
    "repeated first": lambda x, s: repeat_kv(x).to(HALF) * repeat_kv(s),
    "scaled after a repeat": lambda x, s: repeat_kv(x.to(HALF)) * s.repeat_interleave(2, 1),
    "token-major": token_major,
    "sliced first": lambda x, s: x[:, :, :60].to(HALF) * s[:, :, :60],
    "sliced after": lambda x, s: cast_and_scale(x, s)[:, :, 3:70][:, :, ::2],
    "one of a stack": lambda x, s: cast_and_scale(x[:, None], s[:, None]).unbind(0)[1].expand(2, -1, -1, -1),
}  # fmt: skip


@pytest.mark.parametrize("name", FOLDED)
def test_spellings(name):
    attend = (sdpa, by_hand)[list(FOLDED).index(name) % 2]
    found = operands(attending(FOLDED[name], attend), *inputs())
    assert [x.dtype for x in found] == STORED
    assert all(x.shape[0] * x.shape[1] <= 4 for x in found), "shared heads were repeated"


LEFT = {
    "zero points": lambda x, s: (x.to(HALF) - s * 100) * s,
    "scales along the head": lambda x, s: x.to(HALF) * s[:, :, :32].mT,
    "groups": lambda x, s: (x.to(HALF).view(2, 2, 80, 2, 16) * s[0, :, 0]).flatten(3),
    "a reciprocal": lambda x, s: s / (x.to(HALF).abs() + 1),
    "floor division": lambda x, s: torch.div(x.to(HALF), s + 30, rounding_mode="floor"),
    "squared": lambda x, s: (y := x.to(HALF) / 40) * y,
}


@pytest.mark.parametrize("name", LEFT)
def test_near_misses(name):
    assert [x.dtype for x in operands(attending(LEFT[name]), *inputs())] == [HALF] * 2


def test_scales_that_the_model_puts_on_scores_and_probabilities():
    def step(q, k, v, ks, vs):
        scores = q[:, :2] @ k.to(HALF).mT * ks.mT / 6
        return (scores.softmax(-1) * vs.mT) @ v.to(HALF)

    assert [x.dtype for x in operands(step, *inputs())] == STORED


def test_a_rounding_that_would_show_is_kept():
    function = attending(lambda x, s: (x.to(HALF) * s.to(HALF)).float())
    assert [x.dtype for x in operands(function, *inputs(dtype=torch.float32))] == [
        torch.float32
    ] * 2


@pytest.mark.parametrize("learned", [0, 4], ids=["query", "scale"])
def test_training_keeps_the_dequantised_cache(learned):
    args = inputs(rows=20)
    args[learned].requires_grad_()
    assert [x.dtype for x in operands(attending(cast_and_scale), *args)] == [HALF] * 2


def test_a_cache_that_is_cleared_before_the_product():
    def step(q, k, v, ks, vs):
        keys, values = cast_and_scale(k, ks), cast_and_scale(v, vs)
        k.zero_(), vs.zero_()
        return sdpa(q, keys, values)

    q, k, v, *scales = inputs()
    assert [x.dtype for x in operands(step, q, k, v, *scales)] == STORED


@pytest.mark.parametrize("used", [60, 50])
def test_pages(used):
    def step(q, k, v, ks, vs, table):
        def gathered(x):
            return x.view(8, 2, 20, -1)[table].transpose(1, 2).flatten(2, 3)

        caches = (cast_and_scale(*map(gathered, x)) for x in ((k, ks), (v, vs)))
        return sdpa(q, *(x[:, :, :used] for x in caches))

    table = torch.tensor([[5, 0, 2], [7, 5, 1]], device=DEVICE)
    found = operands(step, *inputs(), table)
    assert [x.dtype for x in found] == STORED
    assert all(x.numel() == 8 * 2 * 20 * 32 for x in found), "pages were gathered"


def test_keys_and_values_that_share_their_pages():
    def step(q, k, v, ks, vs, table):
        both = k.view(4, 2, 2, 20, 32)[table].to(HALF) * 0.02
        keys, values = (x.transpose(1, 2).flatten(2, 3) for x in both.unbind(2))
        return sdpa(q, keys, values.to(E4M3).to(HALF))

    table = torch.tensor([[3, 0], [1, 3]], device=DEVICE)
    assert [x.dtype for x in operands(step, *inputs(), table)] == STORED


def test_a_dynamic_length():
    def step(q, k, v, ks, vs, used):
        return sdpa(q[:, :2], *(cast_and_scale(*x)[:, :, :used] for x in ((k, ks), (v, vs))))

    assert [x.dtype for x in operands(step, *inputs(), 37, dynamic=True)] == STORED


def test_a_prefill_is_accurate():
    _, k, v, *scales = args = inputs(rows=70)

    def step(q, ks, vs):
        return sdpa(q, cast_and_scale(k, ks), cast_and_scale(v, vs), is_causal=True)

    assert_accurate(torch.compile(step, backend="tiles"), step, args[0], *scales)


def test_a_step_that_writes_its_cache():
    def step(q, k, v, ks, vs, position):
        for cache, scales in ((k, ks), (v, vs)):
            # Small integers, since Triton's interpreter misrounds others to float8.
            cache[:, :, position] = (q[:, :2] * 4).round().clamp(-16, 16).to(cache.dtype)
            scales[:, :, position] = 1 / 4
        visible = (arange(80) <= position)[None]
        return sdpa(q, cast_and_scale(k, ks), cast_and_scale(v, vs), attn_mask=visible)

    args = *inputs(), torch.tensor([40], device=DEVICE)
    assert [x.dtype for x in operands(step, *args)] == STORED
    assert " where " in recognised(step, *args)
