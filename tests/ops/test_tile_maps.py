"""Each route's tile map against the mask itself."""

import pytest
import torch

from tests.helpers import coin
from torch_tiles.ops.scored_attention import tile_states
from torch_tiles.score import expr as E
from torch_tiles.score.evaluate import Box, evaluate
from torch_tiles.score.program import Program
from torch_tiles.score.variants import hide

pytestmark = pytest.mark.usefixtures("route")


@pytest.mark.reads_values
@pytest.mark.parametrize(
    "row, column",
    [(E.Q // 64, E.K // 64), (E.Q, E.K // 32), (E.Q // 48, E.K // E.size(0))],
    ids=range(3),
)
def test_a_table_of_blocks_gives_the_tile_map(row, column):
    table = coin(2, 200, 10, heads=0.4)
    table[:, :, :2], table[:, :, 4:] = True, False
    score = hide(E.score(), E.load(0, [E.H, row, column], torch.bool))
    shape = [1, 2, 200, 300]
    visible = evaluate(score.args[0], Box.whole(shape, [table], [40], table.device))
    some, hidden = (torch.max_pool2d(x.float(), 64, ceil_mode=True) for x in (visible, ~visible))
    states = tile_states(table, Program(score).text, [table], [40], shape)
    assert torch.equal(states, (some * (2 - hidden)).to(torch.int8))
    larger = tile_states(table, Program(score).text, [table], [40], [*shape, 5, 6])
    assert torch.equal(larger, states[:, :, [0, 1, 2, 3, 3]][..., [0, 1, 2, 3, 4, 4]])
