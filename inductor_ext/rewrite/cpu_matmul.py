"""A graph's products on the CPU, by the ways of `torch_tiles.cpu.products`."""

from __future__ import annotations

import logging
import math

import torch
from torch import Tensor
from torch.fx import Graph

from inductor_ext.match.find import reason_for
from inductor_ext.match.products import Product
from inductor_ext.match.state import example, is_plain
from inductor_ext.report import source_of
from inductor_ext.rewrite.emitter import Emitter
from inductor_ext.rewrite.matmul import operands
from torch_tiles.cpu import products
from torch_tiles.kernels.plan import hint, known
from torch_tiles.kernels.target import target_of
from torch_tiles.ops.matmul import relayed_matmul

log = logging.getLogger(__name__)

_ONEDNN, _SHARED = "oneDNN", "columns shared"


def respell(product: Product, emitter: Emitter) -> None:
    """This is still PyTorch's product, and depends on the processor, so it is no site."""
    eager, weight = example(product.node), example(product.weight)
    weight = weight.T if product.transposes else weight
    if not (way := _route(example(product.input), weight, eager)):
        return
    try:
        with emitter.before(product.node, training=False):
            out = _emit(way, *operands(product, emitter), eager)
        emitter.replace(product.node, out)
    except Exception as error:  # a product that is left alone is still right
        way = reason_for(error)
    log.debug("product at %s: %s", source_of(product.node), way)


def open_ops(graph: Graph, emitter: Emitter) -> None:
    """With no kernel and no given splits, our op would only add Python's time to BLAS's."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.tiles.matmul.default):
        tensors, out = [example(n) for n in node.all_input_nodes], example(node)
        is_usual = all(is_plain(t) and t.dtype == out.dtype == torch.float32 for t in tensors)
        if node.args[3] is None and is_usual and out.is_cpu and not target_of(out.device):
            with emitter.before(node, out.requires_grad):
                x, w, bias = torch.fx.map_arg(node.args[:3], emitter.tensor)
                way = _route(x, example(node.args[1]), out) if w.dim() == 2 else ""
                result = _emit(way, x, w, bias, out)
            emitter.replace(node, result)
            graph.erase_node(node)


def _sizes(x: Tensor, eager: Tensor) -> tuple[int, int, int]:
    return math.prod(x.shape[:-1]), x.shape[-1], eager.shape[-1]


def _route(x: Tensor, w: Tensor, eager: Tensor) -> str:
    """The way that beats `x @ w`, if any. `w` is a matrix."""
    sizes = _sizes(x, eager)
    if eager.requires_grad or not eager.is_cpu or target_of(eager.device):
        return ""
    if products.go_alone(eager.dtype, *map(hint, sizes)):
        return _ONEDNN
    if not all(isinstance(n, int) for n in (*sizes, *w.shape)):
        return ""
    if x.dim() == 2 and products.go_deep(x, w):
        return _ONEDNN
    # Inductor sums a single row itself: quickly and accurately only along the weights' memory.
    suits = sizes[0] > 1 or known(w.stride(0) == 1)
    return _SHARED if suits and products.column_shares(eager.dtype, *sizes) > 1 else ""


def _emit(way: str, x: Tensor, w: Tensor, bias: Tensor | None, eager: Tensor) -> Tensor:
    if way == _ONEDNN:  # with the bias, which would be one more kernel to compile
        rows = x.reshape(1, 1, -1, x.shape[-1])
        if bias is not None:
            bias = bias.expand(eager.shape).reshape(*rows.shape[:3], -1)
        out = relayed_matmul(rows, w[None, None], bias, None, False, x.dtype)
        return out.view(eager.shape)
    if way == _SHARED:
        shares = products.column_shares(x.dtype, *_sizes(x, eager))
        out = products.in_column_shares(x.reshape(-1, x.shape[-1]), w, shares).view(eager.shape)
    else:
        out = x @ w
    return (out if bias is None else out + bias).contiguous()
