"""Gradients of learned biases, when a program takes several bands of queries."""

import math

import pytest
import torch

from tests.helpers import arange, qkv, randn
from tests.patterns.harness import recognised

pytestmark = pytest.mark.triton


def test_programs_that_take_several_bands(monkeypatch):
    def f(q, k, v, by_lag, by_key, by_query, by_head):
        lag = arange(k.size(2)) - arange(q.size(2))[:, None]
        scores = q @ k.mT * by_query * by_head + by_lag[lag.clamp(-9, 9)] + by_key
        return scores.masked_fill(lag > 0, -math.inf).softmax(-1) @ v

    monkeypatch.setattr("torch_tiles.triton_host.attention_backward._slots", lambda *_: 2)
    tables = [
        (randn(*shape) / 3).requires_grad_() for shape in ((19,), (300,), (300, 1), (2, 1, 1))
    ]
    assert "not fused" not in recognised(f, *qkv(300, 300, 16, (1, 2), grad=True), *tables)


def test_scratch_memory_is_linear_in_the_length():
    from inductor_ext.testing.targets import TARGETS
    from torch_tiles.triton_host.attention_backward import plan_attention_backward
    from torch_tiles.triton_host.plan import Operand, Plan

    def scratch(n):
        def operand(*sizes):
            return Operand(0, sizes, torch.empty(sizes, device="meta").stride(), torch.float16)

        program = (
            f"tiles-score 1; score f32; const i64 0; h i64; const i64 {n - 1}; lag i64 %3; "
            "table f32 0 %1 %2 %1 %4; add f32 %0 %5; return nan %6"
        )
        x, rows, table = operand(1, 2, n, 64), operand(1, 2, n), operand(1, 2, 1, 2 * n - 1)
        plan = Plan(TARGETS["sm90"], False, 1)
        plan_attention_backward(
            plan, (x, x, x, table, rows), x, None, x, rows, rows, x, x, x, program, (table,), (), None, (0,), True, True
        )  # fmt: skip
        return 4 * sum(math.prod(buffer.operand.sizes) for buffer in plan.buffers)

    assert scratch(1 << 15) < 250e6 and scratch(1 << 17) < 4.01 * scratch(1 << 15)
