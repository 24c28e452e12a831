"""Masks and biases that read their tensors in every way, in the device's kernels and portably."""

import pytest
import torch

from tests.helpers import arange, coin, observe, qkv, randn, without_kernels
from tests.patterns.harness import assert_same
from torch_tiles.ops.scored_attention import attend
from torch_tiles.score import expr as E
from torch_tiles.score import variants
from torch_tiles.score.expr import B, H, K, Q
from torch_tiles.score.program import Program

pytestmark = pytest.mark.once
LENGTH = 300


def keep(*index):
    return E.load(0, index, torch.bool)


def number(*index):
    return E.load(1, index, torch.int64)


def bias(*index):
    return E.cast(E.load(2, index, torch.float16), torch.float32)


MASKS = {
    "a bound for each entry, and holes": (K < number(B) * 9 + 100) & keep(B, K),
    "a window for each head": (K - Q <= H * 70) & keep(H, K),
    "a whole head hidden": E.apply("ne", H, number(B) % 2) & keep(Q, K),
    "shifted": keep(Q + E.size(0), K + 3),
    "transposed": keep(K, Q),
    "blocks": keep(Q // 50, K // 50),
    "looked up": keep(number(Q), number(K)) | (K <= Q - 100),
    "diagonals": keep(B, (Q + K) % 11),
    "blocks for each query": keep(Q, K // 64) & keep(Q // 128, K // (E.size(0) * 9)),
    "documents": E.apply("eq", number(Q), number(K)),
}
BIASES = [bias(H, E.lag(E.const(LENGTH))), bias(K, Q), bias(number(K), Q * 2), bias(Q, Q)]


@pytest.mark.parametrize("rows", [3, 270])
@pytest.mark.parametrize("i, name", list(enumerate(MASKS)))
def test_against_the_portable_route(i, name, rows, monkeypatch):
    score = E.where(MASKS[name], E.score() * 0.2 + BIASES[i % len(BIASES)], -1e30)
    program = Program(score, variants.dropout(0.1, 3, torch.float32) if i % 2 else None)
    table = randn(2 * LENGTH, 2 * LENGTH, dtype=torch.float16)
    seed = variants.draw_seed(table.device)
    captures = [coin(LENGTH + 9, LENGTH + 9), arange(LENGTH) // 70, table, seed]

    def run(query, key, value):
        return attend(query, key, value, program, captures, [5], None, False)[0]

    args = [randn(2, 4, rows, 24, grad=rows > 3), *qkv(1, LENGTH, 24, grad=rows > 3)[1:]]
    found = observe(run, args)
    without_kernels(monkeypatch)
    assert_same(found, observe(run, args))
