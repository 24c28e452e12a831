"""Find the products that we multiply faster, and replace them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from inductor_ext import vendor
from inductor_ext.match.find import takes_higher_derivatives
from inductor_ext.match.reader import Declined
from inductor_ext.match.state import example, is_builtin, is_plain, name_of
from inductor_ext.options import Options
from inductor_ext.report import Fusion
from inductor_ext.rewrite import cpu_matmul
from inductor_ext.rewrite.emitter import Emitter
from torch_tiles.kernels.plan import known
from torch_tiles.kernels.target import target_of
from torch_tiles.ops.library import KERNEL_DTYPES

_FEW_ROWS, _SMALL_RESULT, _LONG = 16, 256, 8192
_ARGUMENTS = {
    "linear": ("input", "weight", "bias"),
    "addmm": ("bias", "input", "weight"),
    "mm": ("input", "weight"),
    "matmul": ("input", "weight"),
}


class Product(NamedTuple):
    node: Node
    input: Node
    weight: Node
    bias: Node | None = None


def find_products(graph: Graph, options: Options) -> Iterator[Product]:
    for node in [] if takes_higher_derivatives(graph) else list(graph.nodes):
        names, out = _ARGUMENTS.get(name_of(node)), example(node)
        if (
            not names
            or not is_builtin(node)
            or not node.users
            or not is_plain(out)
            or out.dtype not in KERNEL_DTYPES
        ):
            continue
        by_template = _wants_template(out, options)
        if not by_template and not out.is_cpu:
            continue
        args = dict(zip(names, node.args)) | dict(node.kwargs)
        if not {"input", "weight"} <= set(args) <= set(names):  # no alpha, beta or out
            continue
        product = Product(node, **args)  # type: ignore[arg-type]
        tensors = [example(n) for n in product[1:] if n is not None]
        if not all(is_plain(t) and not has_free_unbacked_symbols(t) for t in tensors):
            continue
        x, w = tensors[:2]
        if w.dim() != 2 or x.dim() == 0 or not out.is_contiguous() or 0 in (x.numel(), w.numel()):
            continue
        stride = w.stride(1 if name_of(node) == "linear" else 0)
        if _is_skinny(x, out) if by_template else cpu_matmul.route(x, stride, out):
            yield product


def _wants_template(out: Tensor, options: Options) -> bool:
    return bool(target_of(out.device)) and not (out.is_cpu and options.kernels == "auto")


def _is_skinny(x: Tensor, out: Tensor) -> bool:
    rows = math.prod(x.shape[:-1])
    small = known(rows <= _SMALL_RESULT) and known(out.shape[-1] <= _SMALL_RESULT)
    return known(rows <= _FEW_ROWS) or (small and known(x.shape[-1] >= _LONG))


def open_cpu_products(graph: Graph, emitter: Emitter) -> None:
    """With no kernel and no given splits, our op would only add Python's time to BLAS's."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.tiles.matmul.default):
        tensors, out = [example(n) for n in node.all_input_nodes], example(node)
        is_usual = all(is_plain(t) and t.dtype == out.dtype == torch.float32 for t in tensors)
        if node.args[3] is None and is_usual and out.is_cpu and not target_of(out.device):
            with emitter.before(node, out.requires_grad):
                x, w, bias = torch.fx.map_arg(node.args[:3], emitter.tensor)
                result = cpu_matmul.emit(x, w, bias, out)[0]
            emitter.replace(node, result)
            graph.erase_node(node)


def rewrite_product(product: Product, emitter: Emitter, options: Options) -> Fusion:
    eager = example(product.node)
    with emitter.before(product.node, eager.requires_grad):
        x, w, bias = (
            emitter.tensor(emitter.replaced.get(n, n)).to(eager.dtype) if n else None
            for n in product[1:]
        )
        assert isinstance(x, Tensor) and isinstance(w, Tensor)
        x, w = x.reshape(-1, x.shape[-1]), w.t() if name_of(product.node) == "linear" else w
        by_template = _wants_template(eager, options)
        if by_template and options.kernels == "auto" and not vendor.beats_blas(x, w, bias):
            raise Declined("the vendor's matmul was faster")
        x = x.view(*eager.shape[:-1], -1) if eager.dim() > 2 else x
        if by_template:
            kernel = "Triton template"
            out = torch.ops.tiles.matmul.default(x, w, bias, None, False, eager.dtype)
        else:
            out, kernel = cpu_matmul.emit(x, w, bias, eager)
        out = out.view(eager.shape)
    emitter.replace(product.node, out)
    return Fusion(kernel)
