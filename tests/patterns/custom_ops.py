"""A user's ops and functions, named like PyTorch's but doing something else."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor


@torch.library.custom_op("lookalike::linear", mutates_args=())
def linear(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight.tanh())


@torch.library.custom_op("lookalike::softmax", mutates_args=())
def softmax(x: Tensor, dim: int) -> Tensor:
    return x.sigmoid().contiguous()


@torch.library.custom_op("lookalike::halve_", mutates_args=("x",))
def halve_(x: Tensor) -> Tensor:
    """Returns the old values."""
    old = x.clone()
    x.mul_(0.5)
    return old


@torch.library.custom_op("lookalike::store", mutates_args=("target",))
def store(value: float, target: Tensor) -> None:
    target.fill_(value)


@torch.library.custom_op("lookalike::add_", mutates_args=())
def add_(x: Tensor, amount: float) -> Tensor:
    """Writes nothing."""
    return x + amount


linear.register_fake(lambda x, weight: x.new_empty(*x.shape[:-1], len(weight)))
softmax.register_fake(lambda x, _: x.new_empty(x.shape))
halve_.register_fake(torch.empty_like)
store.register_fake(lambda *_: None)
add_.register_fake(lambda x, _: torch.empty_like(x))
add_.register_autograd(lambda _, gradient: (gradient, None))


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@torch.compiler.allow_in_graph
def reversing_gradient(x):
    return _Reversed.apply(x)


@torch.compiler.allow_in_graph
def zero_first_column(x):
    x[..., 0] = 0
    return x


@torch.compiler.allow_in_graph
@functools.wraps(F.dropout)
def dropout(x, p, training):
    return x.square()


@torch.compiler.allow_in_graph
def scaled_dot_product_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v) + 1
