"""Numbers of rows that only the data decides, so that no guard can be made on them."""

import pytest
import torch

from tests.helpers import arange, observe, qkv, randn
from tests.patterns.harness import assert_same
from torch_tiles.ops.scored_attention import scored_attention
from torch_tiles.score import expr as E
from torch_tiles.score import variants
from torch_tiles.score.program import Program

CAUSAL = Program(variants.hide(E.score() * 0.25, E.K <= E.Q)).text


def product(keep, x, weight):
    rows = x[keep.nonzero()[:, 0]]
    return torch.ops.tiles.matmul.default(rows, weight, None, None, False, x.dtype).sin().sum(0)


def attention(keep, *operands):
    live = keep.nonzero()[:, 0]
    operands = (x[:, :, live] for x in operands)
    return scored_attention(*operands, CAUSAL, [], [], None, None, False, True)[0].sin().sum(2)


@pytest.mark.parametrize("function", [product, attention])
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, error_on_recompile=True)
def test_one_graph_serves_every_count(function):
    compiled = torch.compile(function, backend="tiles", fullgraph=True)
    args = qkv(80, 80, 16, (1, 2), grad=True)
    args = args if function is attention else [randn(80, 40, grad=True), randn(40, 9, grad=True)]
    for count in (70, 1, 0):
        keep = arange(80) < count
        assert_same(observe(compiled, [keep, *args]), observe(function, [keep, *args]), unit=1)
