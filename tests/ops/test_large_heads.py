"""Heads that Triton's programs take in slices."""

import pytest
import torch

import torch_tiles as tiles
from tests.helpers import assert_accurate, plain_attention, randn


@pytest.mark.parametrize(
    "key_size, value_size, dtype",
    [(576, 512, torch.bfloat16), (1024, 24, torch.float32), (40, 300, torch.float32)],
    ids=str,
)
def test_values_and_gradients(key_size, value_size, dtype):
    shapes = (1, 2, 20, key_size), (1, 1, 70, key_size), (1, 1, 70, value_size), (1, 2, 1, 70)
    options = dict(is_causal=True, query_offset=45, enable_gqa=True)
    assert_accurate(
        lambda *args: tiles.attention(*args, **options),
        lambda *args: plain_attention(*args, **options),
        *(randn(*shape, dtype=dtype, grad=True) for shape in shapes),
    )


def test_decoding_from_a_paged_latent_cache():
    latent = randn(20, 1, 16, 576, dtype=torch.float16)
    table = torch.randperm(20).to(latent.device)[None]

    def plain(query, latent):
        keys = latent[table[0]].view(1, 1, 320, 576)
        return plain_attention(query, keys, keys[..., :512])

    assert_accurate(
        lambda query, latent: tiles.attention(query, latent, latent[..., :512], block_table=table),
        plain, randn(1, 4, 1, 576, dtype=torch.float16), latent,
    )  # fmt: skip
