"""Score programs with no softmax, against the same formulas in PyTorch."""

import math

import pytest
import torch

from tests.helpers import arange, assert_accurate, coin, qkv, randn
from torch_tiles.ops.scored_attention import attend
from torch_tiles.score import expr as E
from torch_tiles.score.expr import K, Q
from torch_tiles.score.masking import masking_of
from torch_tiles.score.program import Program, parse

pytestmark = pytest.mark.usefixtures("route")
S, CAUSAL = E.score() * 0.25, K <= Q + 60
LAG = E.cast(E.apply("maximum", Q + 60 - K, 0), torch.float32)
BIAS = E.cast(E.load(1, [E.ZERO, E.H, E.ZERO, K], torch.float32, "table"), torch.float32)
KEPT = E.load(0, [K], torch.bool)
FORMS = {
    "sigmoid": (
        E.apply("sigmoid", E.where(CAUSAL, S, -math.inf) - 2),
        lambda s, lag, keep, bias: (s.masked_fill(lag < 0, -math.inf) - 2).sigmoid(),
    ),
    "decay": (
        S * E.apply("pow", 0.96875, LAG) * E.cast(CAUSAL, torch.float32),
        lambda s, lag, keep, bias: s * (0.96875 ** lag.clamp(min=0).double()).to(s) * (lag >= 0),
    ),
    "squared relu": (
        E.apply("pow", E.apply("maximum", E.where(KEPT, S + BIAS, -1e9), 0.0), 2.0),
        lambda s, lag, keep, bias: (s + bias.to(s)).masked_fill(~keep, -1e9).relu() ** 2,
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [3, 70])
@pytest.mark.parametrize("name", FORMS)
def test_values_and_gradients(name, rows, dtype):
    score, formula = FORMS[name]
    keep, lag = coin(280) & (arange(280) < 100), arange(rows)[:, None] + 60 - arange(280)

    def ours(q, k, v, bias):
        return attend(q, k, v, Program(score, normalises=False), [keep, bias], [], None, False)[0]

    def plain(q, k, v, bias):
        return formula(q @ k.mT * 0.25, lag, keep, bias) @ v

    bias = randn(1, 2, 1, 280, grad=rows > 3 and "table" in score.reads)
    assert_accurate(ours, plain, *qkv(rows, 280, 24, (1, 2), dtype=dtype, grad=rows > 3), bias)


@pytest.mark.reads_values
@pytest.mark.parametrize("rows", [2, 64])
def test_tiles_of_zeros_are_not_read(rows, route):
    query, key, value = qkv(rows, 512, 16, (1, 1))
    value[:, :, 256:] = math.nan
    program = Program(FORMS["sigmoid"][0], normalises=False)
    out, m, l = attend(query, key, value, program, [], [], None, False)
    assert out.isfinite().all() == (route == "kernels")
    assert (m == 0).all() and (l == 1).all()


@pytest.mark.once
@pytest.mark.parametrize(
    "score, visible",
    [
        (FORMS["sigmoid"][0], CAUSAL),
        (FORMS["decay"][0], CAUSAL),
        (FORMS["squared relu"][0], KEPT),
        (E.where(CAUSAL, E.apply("tanh", S), 0.0) / 7, CAUSAL),
        (E.apply("sigmoid", E.where(CAUSAL, S, 0.0)), E.TRUE),
        (E.apply("sigmoid", -E.where(CAUSAL, S, -math.inf)), E.TRUE),
        (E.where(CAUSAL, S, -math.inf), E.TRUE),
        (E.where(CAUSAL, S, 0.0) + 1, E.TRUE),
        (E.where(CAUSAL, S, -math.inf) * E.cast(CAUSAL, torch.float32), E.TRUE),
    ],
    ids=range(9),
)
def test_only_an_exact_zero_hides(score, visible):
    program = Program(score, normalises=False)
    assert parse(program.text) == program and masking_of(program.analysed).visible is visible


def test_sinks_are_refused():
    with pytest.raises(ValueError, match="sinks need a softmax"):
        attend(*qkv(), Program(S, normalises=False), [], [], randn(2, 2, 70), False)
