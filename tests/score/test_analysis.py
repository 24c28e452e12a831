"""Spans, tile states and derivatives against brute force."""

import functools

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_tiles.portable.attention import tile_states
from torch_tiles.score import expr as E
from torch_tiles.score.derivative import gradients
from torch_tiles.score.describe import describe
from torch_tiles.score.evaluate import Box, evaluate
from torch_tiles.score.expr import K, Q
from torch_tiles.score.masking import as_scale_and_bias
from torch_tiles.score.operations import OPERATIONS
from torch_tiles.score.program import Program, parse
from torch_tiles.score.spans import key_span, query_span, solve
from torch_tiles.score.tile_states import FULL, SKIPPED, TILE, state_of
from torch_tiles.score.variants import hide

pytestmark = pytest.mark.once
ROWS, KEYS = 200, 270
DATA = torch.randint(0, 2, (KEYS,), generator=torch.Generator().manual_seed(0)).cumsum(0) // 20
BOX = Box.whole((1, 1, ROWS, KEYS), [DATA], [37], torch.device("cpu"))


def data(axis):
    return E.load(0, [axis], torch.int64)


terms = st.recursive(
    st.sampled_from([Q, K, K - Q, data(Q), data(K), E.size(0)])
    | st.integers(-300, 300).map(E.const),
    lambda inner: (
        st.builds(E.apply, st.sampled_from(["add", "sub", "minimum", "maximum"]), inner, inner)
        | st.builds(
            E.apply,
            st.sampled_from(["mul", "floordiv", "mod"]),
            inner,
            st.sampled_from([-3, 2, 50]),
        )
        | st.builds(E.apply, st.just("abs"), inner)
    ),
    max_leaves=3,
)
predicates = st.recursive(
    st.builds(E.apply, st.sampled_from(["lt", "le", "eq", "ne"]), terms, terms),
    lambda inner: (
        st.builds(E.apply, st.sampled_from(["and", "or"]), inner, inner) | inner.map(lambda p: ~p)
    ),
    max_leaves=3,
)


def grid(e):
    return evaluate(e, BOX).expand(1, 1, ROWS, KEYS)[0]


@settings(max_examples=600, derandomize=True, deadline=None)
@given(predicates, st.sampled_from([Q, K]))
def test_spans_are_exact(predicate, axis):
    if span := solve(predicate, axis):
        start, stop = map(grid, span.limits())
        assert torch.equal((start <= grid(axis)) & (grid(axis) < stop), grid(predicate))


@settings(max_examples=600, derandomize=True, deadline=None)
@given(predicates.filter(lambda p: not p.is_const))
def test_tile_states_are_safe(predicate):
    states, visible = tile_states(hide(E.score(), predicate), BOX)[0], grid(predicate).float()
    assert not torch.max_pool2d(visible, TILE, ceil_mode=True)[states == SKIPPED].any()
    assert not torch.max_pool2d(1 - visible, TILE, ceil_mode=True)[states == FULL].any()


def test_spans_of_common_masks():
    masks = [
        K <= Q,
        K - Q <= E.size(0),
        E.apply("abs", Q - K) < 8,
        E.apply("eq", Q // 32, K // 32),
        (K <= Q) | (K < 10),
    ]
    lines = [
        f"{describe(mask)}:  " + " .. ".join(describe(end) if end else "" for end in solve(mask, K))
        for mask in masks
    ]
    assert_expected_inline(
        "\n".join(lines),
        """\
k <= q:   .. q + 1
k - q <= n0:   .. q + n0 + 1
abs(q - k) < 8:  q - 7 .. q + 8
q // 32 == k // 32:  (q // 32) * 32 .. (q // 32) * 32 + 32
(k <= q) | (k < 10):   .. maximum(q + 1, 10)""",
    )
    assert solve((K < 4) | (Q - K < 8), K) is None


@pytest.mark.parametrize(
    "name", [name for name, op in OPERATIONS.items() if op.derivative and name != "where"]
)
def test_derivatives(name):
    x, table = (
        torch.rand(1, 1, 4, 5, dtype=torch.float64).add(0.1).requires_grad_() for _ in range(2)
    )
    leaves = E.score(torch.float64), E.load(0, E.AXES, torch.float64)
    root = E.apply(name, *leaves[: OPERATIONS[name].arity]) * leaves[1]
    box, upstream = Box.whole(x.shape, [table], [], x.device), torch.rand_like(x)
    wanted = torch.autograd.grad(evaluate(root, box, score=x), (x, table), upstream)
    torch.testing.assert_close(
        [evaluate(g, box, score=x, upstream=upstream) for g in gradients(root, leaves)],
        list(wanted),
    )


EXTREMES = [-(2**63), 3 - 2**63, 130 - 2**63, -(2**62), -5, 90, 2**62, 2**63 - 131, 2**63 - 1]
WILD = torch.tensor(EXTREMES).repeat_interleave(KEYS // len(EXTREMES))
wild_terms = st.recursive(
    st.sampled_from([Q, K, K - Q, data(Q), data(K)]) | st.sampled_from(EXTREMES).map(E.const),
    lambda inner: (
        st.builds(E.apply, st.sampled_from(["add", "sub", "sub", "maximum"]), inner, inner)
        | st.builds(E.apply, st.sampled_from(["mul", "floordiv"]), inner, st.sampled_from([-3, 2]))
        | st.builds(E.apply, st.just("abs"), inner)
    ),
    max_leaves=3,
)


@settings(max_examples=1000, derandomize=True, deadline=None)
@given(st.builds(E.apply, st.sampled_from(["lt", "le", "eq"]), wild_terms, wild_terms | terms))
def test_integers_wrap_in_spans_and_tile_states(predicate):
    box = BOX._replace(captures=[WILD])

    def grid(e):
        return evaluate(e, box).expand(1, 1, ROWS, KEYS)[0]

    visible = grid(predicate)
    for axis in (Q, K):
        if span := solve(predicate, axis):
            start, stop = map(grid, span.limits())
            assert torch.equal((start <= grid(axis)) & (grid(axis) < stop), visible)
    if not predicate.is_const:
        states = tile_states(hide(E.score(), predicate), box)[0]
        for state, absent in ((SKIPPED, visible), (FULL, ~visible)):
            assert not torch.max_pool2d(absent.float(), TILE, ceil_mode=True)[states == state].any()


@pytest.mark.parametrize(
    "row, column, exact",
    [
        (Q // 64, K // 64, True),
        (Q // 8 // 16, K // 16, True),
        ((Q + E.size(0)) // 32, K // 50, True),
        (Q, K // 64, True),
        (Q // E.size(0), K // E.size(0), True),
        (Q // (E.size(0) - 30), K // 64, False),
    ],
    ids=range(6),
)
def test_a_table_of_blocks_is_not_read_for_each_pair(row, column, exact):
    table = torch.zeros(ROWS, KEYS, dtype=torch.bool)
    table[:, 2:], table[1:3, 3] = True, False
    chosen, box = E.load(0, [row, column], torch.bool), BOX._replace(captures=[table])
    score = hide(E.score(), chosen)
    assert not any(e.is_square for e in E.walk(state_of(score)))
    states, visible = tile_states(score, box)[0], evaluate(chosen, box)[0]
    for state, absent in ((SKIPPED, visible), (FULL, ~visible)):
        wanted = torch.max_pool2d(absent.float(), TILE, ceil_mode=True) == 0
        assert torch.equal(states == state, wanted) if exact else wanted[states == state].all()


def _choices(pair, i):
    a, b = pair
    return E.where(K < Q + i, a, b), E.where(K < Q - i, b, a)


ONE, LOAD = E.const(1.0, torch.float32), E.load(0, E.AXES, torch.float32)
# A start, a step that uses its operand twice, and what makes a score of the result.
SHARING = {
    "choices": ((ONE, ONE * -1e9), _choices, lambda x: E.score() + x[0] * 2.0),
    "scales": (
        hide(E.score(), K <= Q),
        lambda x, i: x * (1 + i / 64) + x * (2 + i / 61),
        lambda x: x,
    ),
    "sums": (E.score(), lambda x, i: x + x, lambda x: x + E.where(K <= Q, ONE, -1e9)),
    "predicates": (
        K <= Q,
        lambda x, i: (x & (K > i)) | (x & (Q > i)),
        lambda x: hide(E.score(), x),
    ),
    "squares": (K - Q, lambda x, i: x * x + i, lambda x: hide(E.score(), x > 0)),
    "loads": (
        LOAD,
        lambda x, i: E.where(K < i, x, E.where(Q < i, x, 0.0)),
        lambda x: E.score() + x,
    ),
}


@pytest.mark.timeout(60)
@pytest.mark.parametrize("start, step, finish", SHARING.values(), ids=SHARING)
def test_shared_operands_are_visited_once(start, step, finish):
    score = parse(Program(finish(functools.reduce(step, range(40), start))).text).score
    for analysis in (repr, describe, key_span, query_span, state_of, as_scale_and_bias):
        analysis(score)
    gradients(score, (E.score(),))
