"""Tile-based attention, softmax and matmul ops, on Triton or on PyTorch's CPU kernels."""

from torch_tiles.ops import flops, tabulate  # noqa: F401
from torch_tiles.ops.attention import attention, merge_attention
from torch_tiles.ops.matmul import plane_vec_matmul, split_k_relay
from torch_tiles.ops.softmax import SoftmaxState, softmax, softmax_finish, softmax_tile
from torch_tiles.transformers import register_with_transformers

__all__ = [
    "SoftmaxState",
    "attention",
    "merge_attention",
    "plane_vec_matmul",
    "register_with_transformers",
    "softmax",
    "softmax_finish",
    "softmax_tile",
    "split_k_relay",
]
