"""Launches for `compute-sanitizer --tool memcheck python -m benchmarks.sanitize`, and racecheck.

Covers both relay protocols, split-KV decoding, tile maps and the backward, at ragged sizes.
"""

from unittest import mock

import torch

import torch_tiles
from benchmarks.case import randn
from torch_tiles.kernels import matmul

a, b = randn(70, 1100), randn(1100, 90)
folded = torch_tiles.split_k_relay(a, b, splits=12)
with mock.patch.object(matmul, "MOST_FOLDED", 0):
    in_turns = torch_tiles.split_k_relay(a[:69], b, splits=12)
assert torch.equal(folded[:69], in_turns)

key, keep = randn(1, 2, 1100, 64).requires_grad_(), torch.arange(1100, device="cuda") % 700 < 300
torch_tiles.attention(randn(1, 8, 3, 64), key, key, keep, enable_gqa=True).sum().backward()
torch.cuda.synchronize()
print("launched")
