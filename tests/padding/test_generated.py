"""Generated models, with ops that mix rows among those that don't.

TILES_EXAMPLES sets how many there are, and TILES_FIRST_SEED where they start.
"""

import os
import random

import pytest
import torch

from tests.helpers import TRITON
from tests.padding import pieces
from tests.padding.harness import assert_matches, rewritten

FIRST = int(os.environ.get("TILES_FIRST_SEED", 0))
COUNT = int(os.environ.get("TILES_EXAMPLES", 30))
# Equal sizes, so that an axis can't be told by its length.
SHAPES = [(3, 10, 16), (8, 8, 8), (2, 4, 4), (1, 12, 8), (2, 70, 8), (2, 270, 4)]


def generate(rng):
    def some(usual, near_misses):
        return rng.choice([*(near_misses if rng.random() < 0.15 else usual)])

    layers = []
    for _ in range(rng.randint(1, 2)):
        layers.append(some(pieces.ATTENTIONS, pieces.LEAKY_ATTENTIONS))
        layers += [some(pieces.ROWWISE, pieces.MIXING) for _ in range(rng.randint(1, 3))]
    rng.shuffle(layers)
    return pieces.Model(tuple(layers), some(pieces.HEADS_OF_SOME_ROWS, pieces.HEADS_OF_ALL_ROWS))


@pytest.mark.skipif(
    TRITON, reason="deep random models need float64, which only the CPU kernels have"
)
@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_a_generated_model_matches_eager(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model, shape = generate(rng), rng.choice(SHAPES)
    print(model, shape)
    dynamic = rng.random() < 0.2 and len(set(shape)) == 3  # equal sizes would share a symbol
    compiled, sites = rewritten(model.run, dynamic=dynamic)
    h, w = pieces.inputs(*shape, grad=rng.random() < 0.6, dtype=torch.float64)
    for keep in pieces.masks(*shape[:2]):
        assert_matches(compiled, model.run, (h, w, keep))
    plain = {*pieces.ATTENTIONS, *pieces.ROWWISE, *pieces.HEADS_OF_SOME_ROWS} - {"last two rows"}
    if plain >= {*model.layers, model.head}:
        assert [site.fused for site in sites] == [True], sites
