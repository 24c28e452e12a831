"""Every operation of the score programs, in each route's kernel, against PyTorch's."""

import math

import pytest
import torch

from tests.helpers import DEVICE
from torch_tiles.score import expr as E
from torch_tiles.score.operations import OPERATIONS
from torch_tiles.score.program import Program

FLOATS = [
    0.0,
    -0.0,
    1e-6,
    0.3,
    -0.5,
    1.0,
    2.5,
    -3.5,
    9.0,
    80.0,
    -1e30,
    math.inf,
    -math.inf,
    math.nan,
]


def operands(dtype):
    if dtype.is_floating_point:
        return torch.tensor(FLOATS, dtype=dtype, device=DEVICE)
    info = torch.iinfo(dtype)
    return torch.tensor([1, -1, 2, 7, -7, 70, info.max, info.min + 1], device=DEVICE).to(dtype)


def cases():
    for name, operation in OPERATIONS.items():
        floats = [torch.float32, torch.float64] * (operation.operands in ("float", "number", "any"))
        integers = [torch.int64, torch.uint8] * (operation.operands != "float")
        yield from ((name, dtype) for dtype in floats + integers if name != "where")


@pytest.mark.parametrize("name, dtype", list(cases()), ids=str)
def test_values(name, dtype):
    """A row of one score has that score for its maximum."""
    operation, values = OPERATIONS[name], operands(dtype)
    args = [x.flatten() for x in torch.meshgrid(*[values] * operation.arity, indexing="ij")]
    wanted = operation.torch(*args)
    found = E.apply(name, *(E.load(i, [E.Q], dtype) for i in range(operation.arity)))
    if not wanted.is_floating_point():  # compared exactly, inside the program
        found = E.apply("eq", found, E.load(operation.arity, [E.Q], wanted.dtype))
        args, wanted = [*args, wanted], torch.ones(len(wanted), device=DEVICE)
    text = Program(E.cast(found, wanted.dtype)).text
    scores = wanted.new_zeros(1, 1, len(wanted), 1)
    m = torch.ops.tiles.scored_softmax_step(scores, text, args, [], None, None, wanted.dtype)[1]
    tolerance = 4 * torch.finfo(wanted.dtype).eps
    torch.testing.assert_close(m.flatten(), wanted, rtol=tolerance, atol=1e-37, equal_nan=True)
