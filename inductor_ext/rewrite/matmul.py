"""Offer our matmul for a model's own products: skinny ones on a GPU, and any on the CPU."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.fx import Node

from inductor_ext.match.products import Product
from inductor_ext.match.quantized import Quantized
from inductor_ext.match.reader import Declined
from inductor_ext.match.state import example
from inductor_ext.options import Options
from inductor_ext.report import Fusion
from inductor_ext.rewrite.emitter import Emitter
from inductor_ext.rewrite.layouts import rearrange
from inductor_ext.tuning import vendor
from torch_tiles.ops import quantized
from torch_tiles.routes import Route, Work, choose_route, machine_of
from torch_tiles.score.expr import FLOATS
from torch_tiles.sizes import hint, known

_FEW_ROWS, _SMALL_RESULT, _LONG = 16, 256, 8192
_FEWEST_WEIGHTS = 1 << 16  # with fewer, the call takes longer than a row's arithmetic


def suits_template(product: Product, options: Options) -> bool:
    x, w, out = map(example, (product.input, product.weight, product.node))
    if options.matmul == "keep" or out.dtype not in FLOATS:
        return False
    route = choose_route(Work(out.dtype), machine_of(out.device)).route
    if route is Route.CPU:
        return hint(w.numel()) >= _FEWEST_WEIGHTS
    if route is not Route.TRITON or (out.is_cpu and options.kernels == "auto"):
        return False
    rows = math.prod(x.shape[:-1])
    if product.quantized:  # reading fewer bytes pays at any batch size that decoding has
        return hint(rows) <= _FEW_ROWS
    small = known(rows <= _SMALL_RESULT) and known(out.shape[-1] <= _SMALL_RESULT)
    return known(rows <= _FEW_ROWS) or (small and known(x.shape[-1] >= _LONG))


def rewrite_product(product: Product, emitter: Emitter, options: Options) -> Fusion:
    eager = example(product.node)
    if product.quantized and eager.dtype != torch.float64:
        return _rewrite_quantized(product, product.quantized, emitter, options)
    with emitter.before(product.node, eager.requires_grad):
        x, w, bias = (
            emitter.tensor(emitter.replaced.get(n, n)).to(eager.dtype) if n else None
            for n in product[1:4]
        )
        assert x is not None and w is not None
        x, w = x.reshape(-1, x.shape[-1]), w.t() if product.transposes else w
        fusion = _decide(Work(eager.dtype), x, options, partial(vendor.blas_is_faster, x, w, bias))
        x = x.view(*eager.shape[:-1], -1) if eager.dim() > 2 else x
        out = torch.ops.tiles.matmul.default(x, w, bias, None, False, eager.dtype).view(eager.shape)
    emitter.replace(product.node, out)
    return fusion


def _rewrite_quantized(
    product: Product, found: Quantized, emitter: Emitter, options: Options
) -> Fusion:
    eager = example(product.node)

    def fetch(node: Node) -> Tensor:
        return emitter.tensor(emitter.replaced.get(node, node))

    with emitter.before(product.node, eager.requires_grad):
        stored, *captures = (
            rearrange(fetch(each.node), each.layout, each.dims).detach()
            for each in (found.stored, *found.captures)
        )
        x = fetch(product.input).to(eager.dtype)
        x, w = x.reshape(1, 1, -1, x.shape[-1]), stored.t()[None, None]
        bias = fetch(product.bias).to(eager.dtype) if product.bias else None
        bias = bias if bias is None else bias.expand(*x.shape[:3], w.shape[3])
        args = x, w, bias, None, False, eager.dtype, found.nibbles.value, found.program, captures
        fusion = _decide(
            quantized.work_of(*args),
            x,
            options,
            partial(vendor.dequantizing_first_is_faster, *args),
        )
        out = quantized.quantized_matmul(*args).view(eager.shape)
    emitter.replace(product.node, out)
    kind = "4-bit" if found.nibbles else str(w.dtype).removeprefix("torch.")
    return fusion._replace(why=f"it reads {kind} weights in place, and {fusion.why}")


def _decide(
    work: Work, x: Tensor, options: Options, vendor_is_faster: Callable[[], bool]
) -> Fusion:
    choice = choose_route(work, machine_of(x.device))
    if choice.route is Route.PORTABLE:
        raise Declined("our kernels can't read these weights on this device")
    if options.kernels != "auto":
        return Fusion(choice.route.value, why=choice.reason)
    if not vendor.may_time(x.device):
        raise Declined("nothing is timed under deterministic algorithms, so it stays with BLAS")
    if vendor_is_faster():
        raise Declined("the vendor's matmul was timed as fast or faster")
    return Fusion(choice.route.value, why="it was timed faster than BLAS")
