"""Attention beyond one softmax between two products, and programs that only look like it."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from tests.helpers import DEVICE, arange, coin, not_finite, qkv, randn
from tests.patterns.harness import assert_matches_eager, recognised, rewritten

ROWS, KEYS = 20, 48
STILL_BUILT = "still built"


def outcome(function, *args, dynamic=None):
    """One line for each site, after comparing results and gradients with eager's."""
    compiled, sites = rewritten(function, dynamic=dynamic)
    assert_matches_eager(compiled, function, args, unit=1.0)
    return "\n".join(
        f"{site.score}{f' where {site.mask}' * bool(site.mask)}"
        + f"; {STILL_BUILT}" * (STILL_BUILT in site.why)
        if site.fused
        else f"not fused: {site.reason}"
        for site in sites
    )


def inputs(lead=(2, 4), grad=True):
    return qkv(ROWS, KEYS, 8, lead, grad=grad)


def past():
    return arange(KEYS) <= arange(ROWS)[:, None]


def logits(q, k):
    return (q @ k.mT / 4).masked_fill(~past(), -math.inf)


def cases(table):
    return pytest.mark.parametrize("name", table)


SUMS = {
    "plain": lambda q, k, r, s: (q @ k.mT + r @ s.mT) / 4,
    "scaled apart": lambda q, k, r, s: q @ k.mT / 4 - (r * 0.5) @ s.mT * 0.3,
    "subtracted from": lambda q, k, r, s: (lambda x: r @ s.mT - x)(q @ k.mT / 4),
    "transposed": lambda q, k, r, s: q @ k.mT + (s @ r.mT).mT,
    "after a bias": lambda q, k, r, s: (q @ k.mT + arange(KEYS) / 9) + r @ s.mT,
    "in place": lambda q, k, r, s: (q @ k.mT).add_(r @ s.mT),
    "baddbmm": lambda q, k, r, s: torch.baddbmm(
        (r @ s.mT).flatten(0, 1), q.flatten(0, 1), k.flatten(0, 1).mT, beta=0.5, alpha=0.25
    ).view(2, 4, ROWS, KEYS),
    "three": lambda q, k, r, s: q @ k.mT + (r @ s.mT - q.sin() @ k.cos().mT) / 2,
}
NO_SUMS = {
    "capped first": lambda q, k, r, s: (q @ k.mT).tanh() + r @ s.mT,
    "capped second": lambda q, k, r, s: q @ k.mT + (r @ s.mT).tanh(),
    "read again": lambda q, k, r, s: (lambda x: (x + r @ s.mT) * x.sigmoid())(q @ k.mT),
    "multiplied": lambda q, k, r, s: (q @ k.mT) * (r @ s.mT) / 9,
    "detached": lambda q, k, r, s: q @ k.mT + (r @ s.mT).detach() + s.sum(-1)[:, :, None],
    "shifted": lambda q, k, r, s: q @ k.mT + (r @ s.mT).roll(1, -1),
    "keys for each query": lambda q, k, r, s: (
        q @ k.mT + torch.einsum("bhqd,qkd->bhqk", r, r[0, 0, :, None] * s[0, 0])
    ),
}


@cases(SUMS | NO_SUMS)
def test_sums_of_products(name):
    def f(q, k, v, r, s):
        return (SUMS | NO_SUMS)[name](q, k, r, s).softmax(-1) @ v

    found = outcome(f, *inputs(), randn(2, 4, ROWS, 4, grad=True), randn(2, 1, KEYS, 4, grad=True))
    assert ("products" in found) == (name in SUMS)
    assert "not fused" not in found and STILL_BUILT not in found


def test_a_product_as_the_bias_of_sdpa():
    def f(q, k, v, r, s):
        return F.scaled_dot_product_attention(q, k, v, r @ s.mT / 8, scale=0.5, enable_gqa=True)

    q, k, v = inputs()[0], *inputs((2, 2))[1:]
    found = outcome(f, q, k, v, randn(4, ROWS, 4, grad=True), randn(4, KEYS, 4, grad=True))
    assert found == "score * 0.5, 2 products"


def test_products_with_one_scale_that_varies():
    def f(q, k, v, scale):
        return (q @ k.mT * scale + q.sin() @ v.mT * scale).softmax(-1) @ v

    assert "2 products" in outcome(f, *inputs(), 0.3, dynamic=True)


def plus(s, sink, top, late=None):
    terms = (s - top).exp()
    total = terms.sum(-1, keepdim=True) + (sink - top).exp()
    return terms / total if late is None else terms @ late / total


def top_of(s):
    return s.amax(-1, keepdim=True)


SINKS = {
    "one": lambda s, v, sink: plus(s, 0, top_of(s)) @ v,
    "learned": lambda s, v, sink: plus(s, sink, top_of(s).detach()) @ v,
    "clamped": lambda s, v, sink: plus(s, 0, top_of(s).clamp(min=0)) @ v,
    "raised": lambda s, v, sink: plus(s, sink, torch.maximum(top_of(s), sink).detach()) @ v,
    "raised to a literal": lambda s, v, sink: (
        plus(s, 0, torch.maximum(top_of(s).detach(), torch.tensor(0.0))) @ v
    ),
    "divided last": lambda s, v, sink: plus(s, sink, top_of(s).detach(), v),
    "padded": lambda s, v, sink: F.pad(s, (0, 1)).softmax(-1)[..., :-1] @ v,
    "padded in front": lambda s, v, sink: F.pad(s, (1, 0), value=2.0).softmax(-1)[..., 1:] @ v,
}
NO_SINKS = {
    "one after the shift": lambda s, v, sink: (
        (lambda e: e / (e.sum(-1, keepdim=True) + 1))((s - top_of(s)).exp()) @ v
    ),
    "another shift": lambda s, v, sink: (
        (
            lambda top: (lambda e: e / (e.sum(-1, keepdim=True) + (-top.detach()).exp()))(
                (s - top).exp()
            )
        )(top_of(s))
        @ v
    ),
    "another floor": lambda s, v, sink: plus(s, 0, top_of(s).clamp(min=3)) @ v,
    "two columns": lambda s, v, sink: F.pad(s, (0, 2)).softmax(-1)[..., :-2] @ v,
    "the wrong column": lambda s, v, sink: F.pad(s, (0, 1)).softmax(-1)[..., 1:] @ v,
}


@cases(SINKS | NO_SINKS)
def test_softmax_plus_one(name):
    def f(q, k, v, sink):
        return (SINKS | NO_SINKS)[name](logits(q, k), v, sink)

    found = outcome(f, *inputs(), randn(4, 1, 1, grad=True))
    assert found == "score * 0.25, sinks where k <= q" if name in SINKS else "not fused" in found


@pytest.mark.parametrize("name", ["one", "clamped"])
def test_a_hidden_row_beside_a_sink_is_nan_only_where_eagers_is(name):
    def f(q, k, v):
        return SINKS[name](logits(q, k).masked_fill(arange(ROWS)[:, None] == 2, -math.inf), v, None)

    assert "sinks" in outcome(f, *inputs(grad=False))


# Each gives this many fused sites, and builds no scores.
USES = {
    "two values": (2, lambda p, v, gain: (p @ v, p @ v.cos()[..., :3])),
    "two hops": (2, lambda p, v, gain: p @ (v + (p @ v).mean(2, keepdim=True))),
    "two heads": (2, lambda p, v, gain: (p[:, 0] - 0.8 * p[:, -1]) @ v[:, 1]),
    "halves": (2, lambda p, v, gain: (lambda a, b: a - gain[:2] * b)(*p.chunk(2, 1)) @ v[:, :2]),
    "pairs": (2, lambda p, v, gain: (p[:, ::2] * gain[0] + p[:, 1::2]) @ v[:, 2:]),
    "unbound": (2, lambda p, v, gain: torch.sub(*p.view(2, 2, 2, ROWS, KEYS).unbind(2), alpha=2) @ v[:, :2]),
    "masked sum": (2, lambda p, v, gain: ((p[0] + p[1]) * (arange(KEYS) % 2)) @ v[0]),
    "renormalised": (2, lambda p, v, gain: (lambda x: x / x.sum(-1, keepdim=True))(p * (arange(KEYS) % 3 == 0)) @ v),
    "last row": (1, lambda p, v, gain: p[:, :, -1:] @ v),
    "learned gain": (1, lambda p, v, gain: (p / gain.exp()) @ v),
}  # fmt: skip


@cases(USES)
def test_probabilities_with_several_uses(name):
    def f(q, k, v, gain):
        scores = logits(q, k) + arange(8).view(2, 4, 1, 1) * arange(KEYS) / 99
        return USES[name][1](scores.softmax(-1), v, gain)

    found = outcome(f, *inputs(), randn(4, 1, 1, grad=True)).splitlines()
    assert len(found) == USES[name][0]
    assert not any("not fused" in line or STILL_BUILT in line for line in found)


def test_a_difference_of_two_softmaxes():
    def f(q, k, v, gain):
        return (logits(q, k).softmax(-1) - gain * (q.cos() @ k.mT).softmax(-1)) @ v

    assert_expected_inline(
        outcome(f, *inputs(), randn(grad=True)),
        """\
score * 0.25 where k <= q
score, weights * gain * -1""",
    )


def test_returned_probabilities_are_built_beside_the_fused_output():
    def f(q, k, v):
        weights = logits(q, k).softmax(-1)
        return weights @ v, weights.mean(1)

    assert outcome(f, *inputs()) == f"score * 0.25 where k <= q; {STILL_BUILT}"


LEFT_ALONE = {
    "a sum with a tensor": lambda p, v, w: (p + w) @ v,
    "a learned weight for each key": lambda p, v, w: (p * w) @ v,
    "a clamped difference": lambda p, v, w: (p[0] - p[1]).relu() @ v,
    "a product of two": lambda p, v, w: (p[0] * p[1]).square() @ v,
    "a wiped difference": lambda p, v, w: (p[0] - p[1]).nan_to_num() @ v,
    "a threshold": lambda p, v, w: (p * (p > 0.1)) @ v,
    "some keys": lambda p, v, w: p[..., :24] @ v[:, :, :24],
    "uneven parts": lambda p, v, w: p[:, 1:] @ v[:, 1:],
}


@cases(LEFT_ALONE)
def test_probabilities_that_are_left_alone(name):
    def f(q, k, v, w):
        return LEFT_ALONE[name](logits(q, k).softmax(-1), v, w)

    assert outcome(f, *inputs(), randn(KEYS, grad=True)).startswith("not fused")


@pytest.mark.parametrize(
    "tail",
    [
        lambda p, v: (lambda d: (d @ v, d))(F.dropout(p, 0.5)),
        lambda p, v: (lambda d: (d @ v, d @ v.cos()))(F.dropout(p, 0.5)),
        lambda p, v: (p[0], F.dropout(p, 0.5, inplace=True) @ v),
        lambda p, v: F.dropout(p[0] - p[1], 0.5) @ v,
    ],
)
def test_one_dropout_is_not_drawn_twice(tail):
    compiled, sites = rewritten(lambda q, k, v: tail(logits(q, k).softmax(-1), v))
    compiled(*inputs(grad=False))
    assert sites and not any(site.fused for site in sites)


MAXIMA = {
    "by head": lambda s: s.detach().amax((0, 2, 3)),
    "of all": lambda s: s.max().detach(),
    "by row": lambda s: s.detach().max(-1, keepdim=True).values * 2,
    "flattened": lambda s: s.detach().transpose(0, 1).flatten(1).amax(1),
}
BUILT_MAXIMA = {
    "with a gradient": lambda s: s.amax(-1),
    "over queries": lambda s: s.detach().amax(2),
    "its place": lambda s: s.max(-1).indices,
    "of magnitudes": lambda s: s.detach().abs().amax(-1),
}


@cases(MAXIMA | BUILT_MAXIMA)
def test_a_logged_maximum(name):
    def f(q, k, v):
        scores = logits(q, k)
        top = (MAXIMA | BUILT_MAXIMA)[name](scores)
        return scores.softmax(-1) @ v, top

    found = outcome(f, *inputs())
    assert "not fused" not in found and (STILL_BUILT in found) == (name in BUILT_MAXIMA)


@pytest.mark.parametrize(
    "compare",
    [
        lambda s: s == top_of(s),
        lambda s: top_of(s) == s.amax(-2, keepdim=True),
        lambda s: (s, top_of(s)),
    ],
)
def test_a_maximum_of_scores_that_are_built_is_theirs_to_the_bit(compare):
    def f(q, k, v):
        scores = q @ k.mT / 3
        return scores.softmax(-1) @ v, compare(scores)

    args = qkv(ROWS, KEYS, 72)
    compiled, sites = rewritten(f)
    torch.testing.assert_close(compiled(*args)[1], f(*args)[1], rtol=0, atol=0)
    assert sites[0].fused


def test_a_maximum_that_is_stored_shows_a_nan():
    def f(q, k, v, log):
        scores = logits(q, k)
        with torch.no_grad():
            log.copy_(torch.maximum(log, scores.amax((0, 2, 3))))
        return scores.softmax(-1) @ v

    q, k, v = inputs(grad=False)
    k[0, 1, 3, 0] = math.nan
    assert outcome(f, q, k, v, randn(4)) == "score * 0.25 where k <= q"


@pytest.mark.parametrize("reduction", [torch.amax, torch.logsumexp])
def test_a_reduction_of_rows_that_are_not_finite(reduction):
    def f(q, k, v, bias):
        scores = q @ k.mT + bias[:, None]
        return reduction(scores, -1), scores.softmax(-1) @ v

    bias = not_finite(KEYS)
    assert outcome(f, *inputs((1, len(bias)), grad=False), bias).startswith("score + bias[h, k]")


def test_a_threshold_from_the_scores_themselves():
    """Our scores are rounded unlike those that gave the threshold."""

    def f(q, k, v):
        scores = q @ k.mT
        return scores.masked_fill(scores < top_of(scores), -math.inf).softmax(-1) @ v

    assert outcome(f, *inputs()) == "not fused: the scores are used by `amax` as well"


UNNORMALISED = {
    "sigmoid": lambda q, k, v: (logits(q, k) - 2).sigmoid() @ v,
    "relu": lambda q, k, v: (q @ k.mT).relu().square() / KEYS @ v,
    "masked relu": lambda q, k, v: logits(q, k).relu().square() @ v,
    "softplus": lambda q, k, v: F.softplus(logits(q, k)) @ v,
    "elu": lambda q, k, v: F.elu(logits(q, k)) @ v,
    "exp": lambda q, k, v: logits(q, k).exp() @ v,
    "silu": lambda q, k, v: torch.einsum("bhqk,bhkd->bqhd", F.silu(q @ k.mT) * past(), v),
    "linear": lambda q, k, v: (v.mT @ (q @ k.mT).tril().mT).mT,
    "retention": lambda q, k, v: (
        q @ k.mT * 0.9 ** (arange(ROWS)[:, None] - arange(KEYS)).clamp(min=0) * past() @ v
    ),
    "a fill that counts": lambda q, k, v: (q @ k.mT).masked_fill(~past(), -1e9) @ v / 1e9,
}


@cases(UNNORMALISED)
def test_no_softmax(name):
    found = outcome(UNNORMALISED[name], *inputs())
    is_masked = name not in ("relu", "elu", "a fill that counts")
    assert "no softmax" in found and (", no softmax where " in found) == is_masked


@pytest.mark.parametrize(
    "tail",
    [
        lambda s, v: s @ v / s.sum(-1, keepdim=True),
        lambda s, v: s / s.detach().abs().sum(-1)[..., None].clamp(min=1) @ v,
        lambda s, v: s / (s.sum(-1, keepdim=True) + 1) @ v,
        lambda s, v: (lambda e: e / (e.sum(-1, keepdim=True) + 1))(s.exp()) @ v,
    ],
)
def test_scores_that_are_divided_by_their_sums(tail):
    found = outcome(lambda q, k, v: tail((q.sigmoid() @ k.sigmoid().mT).tril(), v), *inputs())
    assert len(found.splitlines()) == 2 and "row sums" in found and STILL_BUILT not in found


def test_detached_scores_give_no_gradient():
    def f(q, k, v):
        return (q @ k.mT).detach().softmax(-1) @ v.detach() + q

    assert outcome(f, *inputs()) == "score"


def test_an_einsum_over_an_images_axes():
    def f(q, k, v):
        weights = torch.einsum("bchw,bcyx->bhwyx", q, k).flatten(3).softmax(-1)
        return torch.einsum("bhwyx,bcyx->bchw", weights.view(2, 3, 5, 3, 5), v)

    assert outcome(f, *randn(3, 2, 8, 3, 5)) == "score"


def test_scores_that_are_assigned_whole():
    def f(q, k, v, bias):
        scores = q @ k.mT
        scores[:, :, 0:] = (scores[:, :, 0:].view(2, 4, ROWS, 6, 8) + bias).flatten(3)
        return scores.softmax(-1) @ v

    assert outcome(f, *inputs(), randn(6, 1, grad=True)) == "score + bias[k // 8, 0]"


def written(index, value):
    def write(s, bias):
        s[index] = value(s[index], bias)

    return write


def added_in_place(s, bias):
    s[..., 8:, -6:] += bias[0]
    s[:, 1, :-4] -= bias[:, :1].sum()


def changed_meanwhile(s, bias):
    part = s[..., :6] + bias[0]
    s.mul_(2)
    s[..., :6] = part


def moved(s, bias):
    s[..., :6] = s[..., 6:12] + bias[0]


WRITES = {
    "a fill": written((..., slice(3, 9)), lambda part, bias: -math.inf),
    "one column": written((..., -1), lambda part, bias: 2),
    "a bias": written((..., slice(6)), lambda part, bias: bias[0] + part),
    "a grid": written(
        (slice(None), slice(None), slice(2, None), slice(12, None)),
        lambda part, bias: (part.view(2, 4, 3, 6, 6, 6) + bias[:, None] - bias).view(part.shape),
    ),
    "in place": added_in_place,
}
OTHER_WRITES = {
    "every other key": written((..., slice(0, 12, 2)), lambda part, bias: part + bias[0]),
    "subtracted from": written((..., slice(6)), lambda part, bias: bias[0] - part),
    "detached": written((..., slice(6)), lambda part, bias: part.detach() + bias[0]),
    "transposed": written((..., slice(6), slice(6)), lambda part, bias: part.mT + bias),
    "one row for all": written((..., slice(6)), lambda part, bias: part[:, :, :1] + bias[0]),
    "changed meanwhile": changed_meanwhile,
    "moved": moved,
}


@pytest.mark.parametrize(
    "name, dynamic", [*((name, None) for name in WRITES | OTHER_WRITES), ("in place", True)]
)
def test_scores_that_are_written_through_a_slice(name, dynamic):
    def f(q, k, v, bias):
        scores = q @ k.mT
        (WRITES | OTHER_WRITES)[name](scores, bias)
        return scores.softmax(-1) @ v

    found = outcome(f, *inputs(), randn(6, 6, grad=True), dynamic=dynamic)
    assert found.startswith("not fused") == (name in OTHER_WRITES) and STILL_BUILT not in found


def in_parts(q, *keys):
    return torch.cat([q @ k.mT / 4 for k in keys], -1).masked_fill(~past(), -1e9).softmax(-1)


def by_parts(p, *values):
    parts = p.split([v.size(-2) for v in values], -1)
    return functools.reduce(torch.add, map(torch.matmul, parts, values))


# Each takes 16 keys that the batch shares, and 32 others.
JOINS = {
    "both products": lambda q, a, k, b, v: (lambda p: p[..., -32:] @ v + p[..., :16] @ b)(in_parts(q, a, k)),
    "three parts": lambda q, a, k, b, v: by_parts(in_parts(q, a, *k.chunk(2, 2)), *v.chunk(2, 2), b),
    "the first product": lambda q, a, k, b, v: in_parts(q, a, k) @ torch.cat([b.expand(2, -1, -1, -1), v], 2),
}  # fmt: skip
NO_JOINS = {
    "two queries": lambda q, a, k, b, v: by_parts(torch.cat([q @ a.mT, q.sin() @ k.mT], -1).softmax(-1), b, v),
    "two scales": lambda q, a, k, b, v: by_parts(torch.cat([q @ a.mT, q @ k.mT / 2], -1).softmax(-1), b, v),
    "a detached part": lambda q, a, k, b, v: by_parts(torch.cat([q @ a.mT, (q @ k.mT).detach()], -1).softmax(-1), b, v + k),
    "an overlap": lambda q, a, k, b, v: (lambda p: p[..., :32] @ v + p[..., :16] @ b)(in_parts(q, a, k)),
    "a difference": lambda q, a, k, b, v: (lambda p: p[..., :16] @ b - p[..., 16:] @ v)(in_parts(q, a, k)),
    "a detached share": lambda q, a, k, b, v: (lambda p: p[..., :16].detach() @ b + p[..., 16:] @ v)(in_parts(q, a, k)),
}  # fmt: skip


@pytest.mark.parametrize(
    "name, dynamic", [*((name, None) for name in JOINS | NO_JOINS), ("three parts", True)]
)
def test_keys_in_parts(name, dynamic):
    q, k, v = qkv(ROWS, 32, 8, (2, 4), grad=True)
    a, b = (randn(4, 16, 8, grad=True) for _ in "kv")
    found = outcome((JOINS | NO_JOINS)[name], q, a, k, b, v, dynamic=dynamic)
    assert found.startswith("score * 0.25" if name in JOINS else "not fused")
    assert STILL_BUILT not in found


def test_dropout_without_a_softmax():
    compiled, sites = rewritten(lambda q, k, v: F.dropout((q @ k.mT).sigmoid(), 0.5) @ v)
    q, k, v = inputs(grad=False)
    weights = compiled(q, k, torch.eye(KEYS, device=DEVICE)[:, :8].expand_as(v))
    kept = weights != 0
    torch.testing.assert_close(weights, 2 * (q @ k.mT).sigmoid()[..., :8] * kept)
    assert 0.4 < kept.float().mean() < 0.6 and sites[0].fused


def parameters(*shapes):
    return [torch.nn.Parameter(randn(*shape)) for shape in shapes]


@pytest.mark.parametrize(
    "function, make",
    [
        (lambda x, a, b: F.gelu(x @ a) @ b, lambda: (randn(2, 40, 8), randn(8, 32), randn(32, 8))),
        (lambda x, a, b: x @ a @ b, lambda: (randn(2, 40, 32), randn(2, 32, 4), randn(2, 4, 32))),
        (
            lambda x, a, b: torch.bmm(torch.bmm(x, a).relu(), b.mT),
            lambda: (randn(3, 40, 8), *parameters((3, 8, 32), (3, 8, 32))),
        ),
        (
            lambda x, a, g, b: (F.silu(x @ a) * (x @ g)) @ b,
            lambda: (randn(3, 40, 8), randn(3, 8, 32), randn(3, 8, 32), randn(3, 32, 8)),
        ),
        (lambda q, k, v: q @ (k.mT @ v), inputs),
        (lambda q, k, v: (lambda s: s / s.cumsum(-1))((q @ k.mT).sigmoid()) @ v, inputs),
    ],
)
def test_other_chains_of_products_are_no_sites(function, make):
    assert outcome(function, *make()) == ""


def by_token(x):
    return x.flatten(1, 2).transpose(1, 2)


# Each takes [pages, page size, heads, size] and a table, and gives [batch, heads, keys, size].
GATHERS = {
    "index": lambda x, table: by_token(x[table]),
    "negative": lambda x, table: by_token(x[table - len(x)]),
    "tokens": lambda x, table: (
        x.flatten(0, 1).index_select(0, (table[..., None] * 8 + arange(8)).flatten())
        .view(2, KEYS, 4, 8).transpose(1, 2)
    ),
    "page and slot": lambda x, table: x[table[:, arange(KEYS) // 8], arange(KEYS) % 8].transpose(1, 2),
    "heads first": lambda x, table: x.permute(2, 0, 1, 3)[:, table].flatten(2, 3).transpose(0, 1),
    "grouped": lambda x, table: by_token(x[:, :, :2][table.int()]).repeat_interleave(2, 1),
    "embedding": lambda x, table: by_token(F.embedding(table, x.flatten(1)).view(2, 6, 8, 4, 8)),
    "blocks for each head": lambda x, table: (
        x.view(2, 4, 6, 8, 8).gather(2, ((table[:, None] + arange(4)[:, None]) % 6)[..., None, None].expand(-1, -1, -1, 8, 8))
        .flatten(2, 3)
    ),
    "taken along": lambda x, table: (
        torch.take_along_dim(x.view(2, 4, 6, 8, 8), (table % 6)[:, None, :, None, None], 2).flatten(2, 3)
    ),
    "cut to length": lambda x, table: by_token(x[table.repeat(1, 2)])[:, :, 3 : 3 + KEYS],
    "part of each page": lambda x, table: by_token(x[table.repeat(1, 2)][:, :, 4:]),
    "indexed blocks": lambda x, table: (
        x.view(2, 4, 6, 8, 8)[arange(2)[:, None, None], arange(4)[:, None], table[:, None] % 6].flatten(2, 3)
    ),
}  # fmt: skip


def paged_inputs(grad=True):
    table = torch.randint(12, (2, 6), device=DEVICE)
    return randn(2, 4, ROWS, 8, grad=grad), *(randn(12, 8, 4, 8, grad=grad) for _ in "kv"), table


@cases(GATHERS)
def test_gathered_keys_are_read_in_place(name):
    def f(q, keys, values, table):
        k, v = (GATHERS[name](x, table) for x in (keys, values))
        return logits(q, k).softmax(-1) @ v

    assert outcome(f, *paged_inputs()) == "score * 0.25, paged where k <= q"


@pytest.mark.parametrize(
    "split",
    [
        lambda x: x.unbind(3),
        lambda x: x[:, :, :, 1].chunk(2, 3),
        lambda x: (x[:, :, :, 0], x[:, :, :, 0, :, 2:7]),
    ],
)
def test_one_cache_for_keys_and_values(split):
    def f(q, cache, table):
        k, v = map(by_token, split(cache[table]))
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    q, _, _, table = paged_inputs(grad=False)
    assert "paged" in outcome(f, q, randn(12, 8, 2, 2, 8), table)


def test_each_block_of_queries_gathers_its_own_blocks_of_keys():
    def f(q, k, v, chosen):
        index = chosen[..., None, None].expand(-1, -1, -1, -1, 16, 8)
        blocks = (x.view(2, 4, 1, 3, 16, 8).expand(-1, -1, 2, -1, -1, -1) for x in (k, v))
        k, v = (x.gather(3, index).flatten(3, 4) for x in blocks)
        return (q.view(2, 4, 2, 10, 8) @ k.mT).softmax(-1) @ v

    assert outcome(f, *inputs(), torch.randint(3, (2, 4, 2, 2), device=DEVICE)) == "score, paged"


@pytest.mark.parametrize(
    "gather",
    [
        lambda k, v, table: (k[table], v[table.flip(1)]),
        lambda k, v, table: (k[table].sin(), v[table]),
        lambda k, v, table: (k[table], (table.add_(1).remainder_(12), v[table])[1]),
        lambda k, v, table: (k.half()[table].float(), v[table]),
        lambda k, v, table: (x[:1].expand_as(x).half().float()[table] for x in (k, v)),
        lambda k, v, table: (
            x.view(2, 6, 8, 4, 8)[..., table[0, :1].expand(8) % 8] for x in (k, v)
        ),
    ],
)
def test_gathers_that_are_no_pages(gather):
    def f(q, keys, values, table):
        return F.scaled_dot_product_attention(q, *map(by_token, gather(keys, values, table)))

    found = outcome(f, *paged_inputs(grad=False))
    assert found.startswith("score") and "paged" not in found


def test_pages_and_table_are_read_as_they_were_at_the_gather():
    def f(q, keys, values, table):
        keys[table[0, 0]] = 0.5
        k, v = by_token(keys[table]), by_token(values[table])
        values.mul_(2), table.zero_()
        return F.scaled_dot_product_attention(q, k, v)

    assert "paged" in outcome(f, *paged_inputs(grad=False))


@pytest.mark.parametrize("name, wrong", [("index", 12), ("index", -13), ("embedding", -1)])
@pytest.mark.cpu
def test_a_page_out_of_range_is_an_error(name, wrong):
    def f(q, keys, values, table):
        return logits(q, GATHERS[name](keys, table)).softmax(-1) @ GATHERS[name](values, table)

    args = paged_inputs(grad=False)
    args[-1][1, -1] = wrong  # where the mask hides it
    with pytest.raises((IndexError, RuntimeError), match="out of range"):
        rewritten(f)[0](*args)


BLOCKS = {
    "repeated": lambda x, n: x.repeat_interleave(16, -1).repeat_interleave(16, -2),
    "expanded": lambda x, n: x[..., None, :, None].expand(-1, -1, -1, 16, -1, 16).reshape(2, 2, n, n),
    "indexed": lambda x, n: x[:, :, arange(n)[:, None] // 16, arange(n) // 16],
    "indexed twice": lambda x, n: x[:, :, arange(n) // 16][..., arange(n) // 16],
    "cut": lambda x, n: torch.repeat_interleave(x.repeat_interleave(17, 2), 17, dim=3)[..., :n, :n],
    "listed": lambda x, n: (
        x.float().topk(2).indices.repeat_interleave(16, 2)[..., None] == arange(n) // 16
    ).any(-2),
    "kron": lambda x, n: torch.kron(x.float(), torch.ones(16, 16, device=DEVICE)) > 0,
}  # fmt: skip


@pytest.mark.parametrize(
    "name, dynamic", [*((name, None) for name in BLOCKS), ("repeated", True), ("cut", True)]
)
def test_block_tables_are_not_spread_out(name, dynamic):
    def f(q, k, v, chosen):
        return F.scaled_dot_product_attention(q, k, v, BLOCKS[name](chosen, q.size(2)))

    found = outcome(f, *qkv(48, 48, 8), coin(2, 2, 3, 3), dynamic=dynamic)
    assert "[b, h, q // 1" in found and "k // 1" in found


def test_blocks_of_a_dynamic_length():
    def f(q, k, v):
        gate = q.unflatten(2, (-1, 16)).mean(3) @ k.unflatten(2, (-1, 16)).mean(3).mT
        visible = BLOCKS["repeated"](gate >= gate.mean(-1, keepdim=True), None)
        return (q @ k.mT).masked_fill(~visible, -math.inf).softmax(-1) @ v

    assert "q // 16, k // 16]" in outcome(f, *qkv(48, 48, 8), dynamic=True)


def test_all_kinds_through_inductor():
    def f(q, keys, values, table):
        k, v = by_token(keys[table]), by_token(values[table])
        scores = logits(q, k)
        weights = ((q @ k.mT + q.sin() @ v.mT) / 4).softmax(-1)
        return (
            plus(scores, 0, top_of(scores)) @ v,
            scores.detach().amax((2, 3)),
            (weights[:, 0] - weights[:, 1] / 2) @ v[:, 0],
            logits(q, v).sigmoid() @ k,
        )

    assert_expected_inline(
        recognised(f, *paged_inputs()),
        """\
score * 0.25, 2 products
score * 0.25, weights * -0.5, 2 products
score * 0.25, paged, sinks where k <= q
sigmoid(score * 0.25), no softmax, paged where k <= q""",
    )
