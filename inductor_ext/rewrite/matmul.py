"""Offer our matmul template for products with few rows or a long K."""

from __future__ import annotations

import math
from typing import Any

import torch

from inductor_ext import vendor
from inductor_ext.match.products import Product
from inductor_ext.match.reader import Declined
from inductor_ext.match.state import example
from inductor_ext.options import Options
from inductor_ext.report import Fusion
from inductor_ext.rewrite.emitter import Emitter
from torch_tiles.kernels.plan import known
from torch_tiles.kernels.target import target_of
from torch_tiles.ops.library import KERNEL_DTYPES

_FEW_ROWS, _SMALL_RESULT, _LONG = 16, 256, 8192


def suits_template(product: Product, options: Options) -> bool:
    x, out = example(product.input), example(product.node)
    has_kernel = target_of(out.device) and out.dtype in KERNEL_DTYPES
    if not has_kernel or (out.is_cpu and options.kernels == "auto"):
        return False
    rows = math.prod(x.shape[:-1])
    small = known(rows <= _SMALL_RESULT) and known(out.shape[-1] <= _SMALL_RESULT)
    return known(rows <= _FEW_ROWS) or (small and known(x.shape[-1] >= _LONG))


def operands(product: Product, emitter: Emitter) -> tuple[Any, Any, Any]:
    """x, w and any bias of `x @ w + bias`, while emitting."""
    x, w, bias = (
        emitter.tensor(emitter.replaced.get(n, n)).to(example(product.node).dtype) if n else None
        for n in product[1:]
    )
    assert w is not None
    return x, w.t() if product.transposes else w, bias


def rewrite_product(product: Product, emitter: Emitter, options: Options) -> Fusion:
    eager = example(product.node)
    with emitter.before(product.node, eager.requires_grad):
        x, w, bias = operands(product, emitter)
        x = x.reshape(-1, x.shape[-1])
        if options.kernels == "auto" and not vendor.beats_blas(x, w, bias):
            raise Declined("the vendor's matmul was faster")
        x = x.view(*eager.shape[:-1], -1) if eager.dim() > 2 else x
        out = torch.ops.tiles.matmul.default(x, w, bias, None, False, eager.dtype).view(eager.shape)
    emitter.replace(product.node, out)
    return Fusion("Triton template")
