"""Attention over a sequence that is sharded across a mesh, with keys passed around a ring.

Of 2n equal chunks, rank r holds chunks r and 2n - 1 - r. An early chunk is paired with a late one,
so every rank has the same causal work at every step.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.device_mesh import DeviceMesh

from torch_tiles.ops import checks
from torch_tiles.ops.attention import attention, merge_attention
from torch_tiles.score.expr import wide


def _chunks_of(rank: int, ranks: int) -> tuple[int, int]:
    return rank, 2 * ranks - 1 - rank


def shard_sequence(x: Tensor, mesh: DeviceMesh, dim: int = -2) -> Tensor:
    """This rank's part of a whole sequence."""
    if x.shape[dim] % (2 * mesh.size()):
        raise ValueError(
            f"a length of {x.shape[dim]} is no multiple of twice the {mesh.size()} ranks"
        )
    chunks = x.chunk(2 * mesh.size(), dim)
    return torch.cat([chunks[i] for i in _chunks_of(mesh.get_local_rank(), mesh.size())], dim)


def gather_sequence(x: Tensor, mesh: DeviceMesh, dim: int = -2) -> Tensor:
    """The whole sequence, on every rank, from each rank's part.

    Its gradient is that of the mean of the ranks' losses, so every rank must run the backward.
    """
    if x.shape[dim] % 2:
        raise ValueError(
            f"x must be a part from shard_sequence, of even length; got {x.shape[dim]}"
        )
    return _Gather.apply(x, mesh, dim)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mesh: DeviceMesh, dim: int) -> Tensor:
        ctx.mesh, ctx.dim = mesh, dim
        parts = [x.new_empty(x.shape) for _ in range(mesh.size())]
        dist.all_gather(parts, x.contiguous(), mesh.get_group())
        early, late = zip(*(part.chunk(2, dim) for part in parts))
        return torch.cat([*early, *reversed(late)], dim)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        share = (upstream / ctx.mesh.size()).contiguous()
        dist.all_reduce(share, group=ctx.mesh.get_group())
        return shard_sequence(share, ctx.mesh, ctx.dim), None, None


def context_parallel_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mesh: DeviceMesh,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Self-attention on parts from `shard_sequence`, over a 1-d mesh. Returns this rank's part.

    No rank ever holds more than two ranks' keys and values, in the backward either.
    """
    checks.tensors(2, query=query, key=key, value=value)
    if query.shape[-2] != key.shape[-2] or query.shape[-2] % 2:
        raise ValueError(
            "query and key must be parts from shard_sequence, of one even length; "
            f"got {query.shape[-2]} and {key.shape[-2]}"
        )
    options = dict(
        is_causal=is_causal, scale=scale, enable_gqa=enable_gqa, window=window, softcap=softcap
    )
    return _Ring.apply(*map(checks.autocast, (query, key, value)), mesh, options)


def _pass_on(tensors: list[Tensor], mesh: DeviceMesh) -> Callable[[], list[Tensor]]:
    """Start sending to the next rank. The result waits for what the previous rank sent."""
    if mesh.size() == 1:
        return lambda: tensors
    group, rank, ranks = mesh.get_group(), mesh.get_local_rank(), mesh.size()
    received = [x.new_empty(x.shape) for x in tensors]
    sends = [
        dist.P2POp(dist.isend, x.contiguous(), group=group, group_peer=(rank + 1) % ranks)
        for x in tensors
    ]
    receives = [
        dist.P2POp(dist.irecv, x, group=group, group_peer=(rank - 1) % ranks) for x in received
    ]
    requests = dist.batch_isend_irecv(sends + receives)

    def wait() -> list[Tensor]:
        for request in requests:
            request.wait()
        return received

    return wait


def _visits(key: Tensor, value: Tensor, mesh: DeviceMesh) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each rank's keys and values in turn, the next already on their way."""
    for step in range(mesh.size()):
        arriving = _pass_on([key, value], mesh) if step + 1 < mesh.size() else None
        yield (mesh.get_local_rank() - step) % mesh.size(), key, value
        if arriving:
            key, value = arriving()


def _blocks(
    operands: tuple[Tensor, ...], owner: int, mesh: DeviceMesh, options: dict[str, Any]
) -> Iterator[Any]:
    """Attend from each of our two chunks to each of the owner's: (our half, output, state)."""
    queries, keys, values = (x.chunk(2, -2) for x in operands)
    ours, theirs = (_chunks_of(rank, mesh.size()) for rank in (mesh.get_local_rank(), owner))
    for i, j in itertools.product(range(2), repeat=2):
        offset = (ours[i] - theirs[j]) * queries[i].shape[-2]
        if offset >= 0 or not options["is_causal"]:
            yield (
                i,
                *attention(
                    queries[i],
                    keys[j],
                    values[j],
                    query_offset=offset,
                    return_state=True,
                    **options,
                ),
            )


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mesh: DeviceMesh, options: Any
    ) -> Tensor:
        halves: dict[int, Any] = {}
        for owner, *visiting in _visits(key, value, mesh):
            for i, out, state in _blocks((query, *visiting), owner, mesh, options):
                found = out.to(wide(out.dtype)), state
                halves[i] = (
                    found
                    if i not in halves
                    else merge_attention([halves[i][0], found[0]], [halves[i][1], state])
                )
        out = torch.cat([halves[i][0] for i in range(2)], -2).to(query.dtype)
        ctx.save_for_backward(query, key, value, out, *(halves[i][1].lse for i in range(2)))
        ctx.mesh, ctx.options = mesh, options
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, out, *lse = ctx.saved_tensors
        upstream, outputs = (x.to(wide(x.dtype)).chunk(2, -2) for x in (d_out, out))
        d_query, *travelling = (
            torch.zeros_like(x, dtype=wide(x.dtype)) for x in (query, key, value)
        )
        arriving: Callable[[], list[Tensor]] = travelling.copy
        for owner, *visiting in _visits(key, value, ctx.mesh):
            with torch.enable_grad():
                leaves = tuple(x.detach().requires_grad_() for x in (query, *visiting))
                # A block with this share of a row's weight moves the row towards its own output.
                pulls = [
                    (
                        (state.lse - lse[i]).exp()[..., None] * (part - outputs[i]) * upstream[i]
                    ).sum()
                    for i, part, state in _blocks(leaves, owner, ctx.mesh, ctx.options)
                ]
                gradients = torch.autograd.grad(pulls, leaves)
            # The sums for these keys were on their way while our part of them was computed.
            travelling = arriving()
            for total, gradient in zip((d_query, *travelling), gradients):
                total += gradient
            arriving = _pass_on(travelling, ctx.mesh)
        # After a whole turn, they are home.
        return *(x.to(query.dtype) for x in (d_query, *arriving())), None, None
