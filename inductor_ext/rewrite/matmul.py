"""Offer our matmul for a model's own products: skinny ones on a GPU, and any on the CPU."""

from __future__ import annotations

import math

import torch

from inductor_ext import vendor
from inductor_ext.match.products import Product
from inductor_ext.match.reader import Declined
from inductor_ext.match.state import example
from inductor_ext.options import Options
from inductor_ext.report import Fusion
from inductor_ext.rewrite.emitter import Emitter
from torch_tiles.kernels.plan import hint, known
from torch_tiles.ops.checks import FLOATS
from torch_tiles.routes import Route, Work, choose_route, machine_of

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
    small = known(rows <= _SMALL_RESULT) and known(out.shape[-1] <= _SMALL_RESULT)
    return known(rows <= _FEW_ROWS) or (small and known(x.shape[-1] >= _LONG))


def rewrite_product(product: Product, emitter: Emitter, options: Options) -> Fusion:
    eager = example(product.node)
    with emitter.before(product.node, eager.requires_grad):
        x, w, bias = (
            emitter.tensor(emitter.replaced.get(n, n)).to(eager.dtype) if n else None
            for n in product[1:]
        )
        assert x is not None and w is not None
        x, w = x.reshape(-1, x.shape[-1]), w.t() if product.transposes else w
        timed = options.kernels == "auto"
        if timed and not vendor.may_time(x.device):
            raise Declined("nothing is timed under deterministic algorithms, so it stays with BLAS")
        work = Work(eager.dtype, vendor_is_faster=timed and vendor.blas_is_faster(x, w, bias))
        choice = choose_route(work, machine_of(eager.device))
        if choice.route is Route.VENDOR:
            raise Declined("the vendor's matmul was timed as fast or faster")
        x = x.view(*eager.shape[:-1], -1) if eager.dim() > 2 else x
        out = torch.ops.tiles.matmul.default(x, w, bias, None, False, eager.dtype).view(eager.shape)
    emitter.replace(product.node, out)
    return Fusion(
        choice.route.value, why="it was timed faster than BLAS" if timed else choice.reason
    )
