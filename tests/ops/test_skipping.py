"""Count the tiles that the real kernels load."""

import collections

import pytest
import torch

import torch_tiles
from tests.helpers import INTERPRETING, arange, observe, qkv
from torch_tiles import plans

pytestmark = pytest.mark.skipif(not INTERPRETING, reason="watches the interpreter")
LENGTH, TILE = 600, 64


def masks():
    q, k = arange(LENGTH)[:, None], arange(LENGTH)
    document = torch.bucketize(k, torch.tensor([130, 200, 470], device=k.device))
    packed, sinks = document[:, None] == document, (k <= q) & ((k < 4) | (q - k < 100))
    return {
        "causal": (dict(is_causal=True), k <= q),
        "window": (dict(window=(100, 30)), (k >= q - 100) & (k <= q + 30)),
        "padded": (dict(attn_mask=k < 300, is_causal=True), (k <= q) & (k < 300)),
        "packed": (dict(attn_mask=packed), packed),
        "window and first keys": (dict(attn_mask=sinks), sinks),
    }


@pytest.mark.parametrize("name", masks())
def test_only_tiles_with_a_visible_key_are_visited(name, monkeypatch):
    from torch_tiles.triton_device import attention, attention_backward
    from torch_tiles.triton_host import attention_tiles

    monkeypatch.setattr(
        attention_tiles, "candidates", lambda *_: [attention_tiles.AttentionTiles(TILE, TILE, 4, 1)]
    )
    monkeypatch.setattr(plans, "cache", {})
    visits = collections.Counter()
    for module in (attention, attention_backward):

        def counting(*args, module=module, read_pair=module.read_pair):
            visits[module] += 1
            return read_pair(*args)

        monkeypatch.setattr(module, "read_pair", counting)
    options, visible = masks()[name]
    observe(
        lambda *args: torch_tiles.attention(*args, **options),
        qkv(LENGTH, LENGTH, 16, (1, 1), grad=True),
    )
    wanted = int(torch.max_pool2d(visible[None].float(), TILE, ceil_mode=True).sum())
    assert (visits[attention], visits[attention_backward]) == (wanted, 2 * wanted)
