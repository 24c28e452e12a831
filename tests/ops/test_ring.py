"""The order of a ring's messages and its kernels. `tests/ecosystem` checks values on two ranks."""

import types

import pytest
import torch

from tests.helpers import qkv
from torch_tiles.distributed import context_parallel


@pytest.mark.once
def test_each_message_but_the_last_travels_while_a_block_is_computed(monkeypatch):
    blocks, overlapped, compute = [], [], context_parallel._blocks

    def pass_on(tensors, mesh):
        sent_after = len(blocks)
        return lambda: overlapped.append(len(blocks) > sent_after) or tensors

    monkeypatch.setattr(context_parallel, "_pass_on", pass_on)
    monkeypatch.setattr(context_parallel, "_blocks", lambda *xs: blocks.append(0) or compute(*xs))
    mesh = types.SimpleNamespace(size=lambda: 3, get_local_rank=lambda: 1)
    args = qkv(8, 8, 8, grad=True)
    torch.autograd.grad(context_parallel.context_parallel_attention(*args, mesh).sum(), args)
    # Keys twice in each direction, and gradients three times.
    assert overlapped == [True] * 6 + [False]
