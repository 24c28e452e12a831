"""Launches for `compute-sanitizer --tool memcheck python -m benchmarks.sanitize`, and racecheck.

Covers both relay protocols, split-KV decoding, tile maps, the backward and templates with TMA, at
ragged sizes.
"""

from unittest import mock

import torch

import torch_tiles
from benchmarks import attention_cases
from benchmarks.case import randn
from torch_tiles import plans
from torch_tiles.triton_host import matmul

a, b = randn(70, 1100), randn(1100, 90)
folded = torch_tiles.split_k_relay(a, b, splits=12)
plans.cache.clear()
with mock.patch.object(matmul, "MOST_FOLDED", 0):
    in_turns = torch_tiles.split_k_relay(a, b, splits=12)
assert not (folded != in_turns).any()

key, keep = randn(1, 2, 1100, 64).requires_grad_(), torch.arange(1100, device="cuda") % 700 < 300
torch_tiles.attention(randn(1, 8, 3, 64), key, key, keep, enable_gqa=True).sum().backward()
torch.cuda.synchronize()
print("launched the ops' kernels", flush=True)

options = {"tiles.kernels": "triton", "triton.autotune_pointwise": False}
attend = torch.compile(attention_cases.by_hand("t5"), backend="tiles", options=options)
x, table = randn(1, 2, 200, 64), attention_cases.data_for("t5", 1, 2, 200)
attend(x.requires_grad_(), x, x, table.requires_grad_()).sum().backward()
torch.cuda.synchronize()
print("launched the templates")
