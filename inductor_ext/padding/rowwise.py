"""Along which dimensions an ATen op treats each index on its own. An op not listed mixes all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from inductor_ext.match import axes
from inductor_ext.match.reader import Step, Value

ATTENTION = "tiles::scored_attention"
# Each product's left and right operand.
PRODUCTS = {
    "mm": ("self", "mat2"),
    "matmul": ("self", "other"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
    "tiles::relayed_matmul": ("x", "w"),
    "tiles::quantized_matmul": ("x", "w"),
}
# Beside those that PyTorch tags as pointwise.
_POINTWISE = {
    *axes.COPIES, "_to_copy", "copy", "expand", "dropout", "native_dropout", "masked_fill",
    "where", "hardswish", "hardsigmoid", "hardtanh", "leaky_relu", "elu", "gelu", "mish",
    "softplus", "_prelu_kernel", "floor_divide", "tiles::snapshot",
}  # fmt: skip
_SLICES = {"slice", "split", "split_with_sizes", "unsafe_split"}
_ALONG_A_DIM = {
    *_SLICES, "_softmax", "_log_softmax", "_safe_softmax", "cumsum", "cumprod", "glu", "cat",
    "flip", "roll", "topk", "sort", "index_select", "gather",
}  # fmt: skip
_REDUCTIONS = {
    "sum", "mean", "prod", "amax", "amin", "max", "min", "argmax", "argmin", "any", "all", "var",
    "std", "var_mean", "std_mean", "logsumexp", "linalg_vector_norm", "select", "unbind",
}  # fmt: skip
_NORMS = {"native_layer_norm", "_fused_rms_norm"}
_PARTS = {*_SLICES, "select", "unbind"}

# For each dimension of the outputs, the operand's dimension that runs along with it, if any.
Carried = list[int | None]


def is_pointwise(step: Step) -> bool:
    tagged = step.op is not None and torch.Tag.pointwise in step.op.tags
    listed = step.name in _POINTWISE or axes.is_copy(step)
    stays = all(x.fake.device == step.output.fake.device or not x.shape for x in step.inputs)
    return (tagged or listed) and stays


def is_reshape(step: Step) -> bool:
    return step.name in axes.RESHAPES and axes.is_view(step)


def is_view(step: Step) -> bool:
    """It computes nothing, so it can be taken of a tensor in any form."""
    return step.name in _PARTS or (axes.is_view(step) and step.name != "clone")


def reads_only_shape(step: Step) -> bool:
    return step.name.startswith("new_") or step.name.endswith("_like")


def operands(step: Step) -> list[tuple[str, Value]]:
    """Its tensors, each with the name of the argument that holds it. Not an attention's tile map,
    which only repeats its mask."""
    listed = ((k, x) for k, arg in step.args.items() if k != "states" for x in _listed(arg))
    return [(name, x) for name, x in listed if isinstance(x, Value)]


def _listed(arg: Any) -> Sequence[Any]:
    return arg if isinstance(arg, list | tuple) else [arg]


def _named_dims(step: Step, rank: int) -> set[int]:
    """All of them, if it names none."""
    named = step.args.get("dim", step.args.get("dims"))
    dims = [] if named is None or not rank else _listed(named)
    return {d % rank for d in dims} or set(range(rank))


def mixed_dims(step: Step) -> set[int] | None:
    """The output dimensions that are not one index at a time; None for an unknown op."""
    rank = len(step.output.shape)
    if is_pointwise(step) or axes.permutation(step) is not None:
        return set()
    if step.name in _ALONG_A_DIM or step.name == "stack":
        return _named_dims(step, rank)
    if step.name in _REDUCTIONS:
        return _named_dims(step, rank) if rank == len(step.first.shape) else set()
    if step.name in _NORMS:
        return set(range(rank - len(step.args["normalized_shape"]), rank))
    if step.name == "constant_pad_nd":
        pads = enumerate(step.args["pad"])
        return {rank - 1 - i // 2 for i, n in pads if not axes.equal(n, 0)}
    if step.name in PRODUCTS:
        return {rank - 1}
    return {1, 3} if step.name == ATTENTION else None


def carried(step: Step, name: str, x: Value) -> Carried:
    """For an op that has `mixed_dims`."""
    shape, rank = step.output.shape, len(x.shape)
    dims: Sequence[int | None] = [d if d >= 0 else None for d in range(rank - len(shape), rank)]
    if (order := axes.permutation(step)) is not None:
        return list(order)
    if step.name in _REDUCTIONS and rank > len(shape):
        dims = sorted(set(range(rank)) - _named_dims(step, rank))
    elif step.name == "stack":
        (new,) = _named_dims(step, len(shape))
        dims = [*range(new), None, *range(new, rank)]
    elif step.name in PRODUCTS and name == PRODUCTS[step.name][1]:
        dims = [*dims[:-2], None, None]
    elif step.name == ATTENTION:
        dims = [0, None, 2, None] if name in ("query", "sinks") else [None] * 4
    elif (step.name, name) in (("index_select", "index"), ("tiles::quantized_matmul", "captures")):
        dims = [None] * len(shape)
    return [d if d is not None and axes.equal(x.shape[d], n) else None for d, n in zip(dims, shape)]
