"""Two real processes on gloo."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

import torch_tiles
from torch_tiles.distributed import context_parallel_attention, gather_sequence, shard_sequence

pytestmark = pytest.mark.once
close = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-5)


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def context_parallel(mesh):
    gathered_gradients(mesh)
    for options in ({}, dict(is_causal=True), dict(is_causal=True, window=(30, 0), softcap=4.0)):
        whole, upstream = (
            leaves((2, 4, 200, 16), (2, 2, 200, 16), (2, 2, 200, 8)),
            torch.randn(2, 4, 200, 8),
        )
        wanted = torch_tiles.attention(*whole, enable_gqa=True, **options)
        parts = [shard_sequence(x, mesh) for x in whole]
        out = context_parallel_attention(*parts, mesh, enable_gqa=True, **options)
        found = [out, *torch.autograd.grad(out, parts, shard_sequence(upstream, mesh))]
        close(
            [gather_sequence(x, mesh) for x in found],
            [wanted, *torch.autograd.grad(wanted, whole, upstream)],
        )


def gathered_gradients(mesh):
    (whole,), weights = leaves((2, 8, 3)), torch.randn(2, 2, 8, 3)
    part = shard_sequence(whole, mesh)
    for ours, mean in ((weights[0], weights[0]), (weights[mesh.get_local_rank()], weights.mean(0))):
        (found,) = torch.autograd.grad((gather_sequence(part, mesh).sin() * ours).sum(), part)
        close(found, shard_sequence(whole.cos() * mean, mesh))


def sharded_ops(mesh):
    def check(function, args, placements, expected):
        sharded = [
            distribute_tensor(x.detach(), mesh, [p]).requires_grad_(x.requires_grad)
            for x, p in zip(args, placements)
        ]
        out, learned = function(*sharded), [x for x in sharded if x.requires_grad]
        assert out.placements == (expected,)
        found = [out, *torch.autograd.grad(out.full_tensor().sin().sum(), learned)]
        wanted = torch.autograd.grad(
            function(*args).sin().sum(), [x for x in args if x.requires_grad]
        )
        close([x.full_tensor() for x in found], [function(*args), *wanted])

    attend, whole = partial(torch_tiles.attention, is_causal=True, enable_gqa=True), Replicate()
    operands = leaves((2, 4, 70, 8), (2, 2, 70, 8), (2, 2, 70, 8))
    for axis in (Shard(0), Shard(1)):
        check(attend, operands, [axis] * 3, axis)
        check(attend, [*operands, torch.rand(2, 1, 1, 70) < 0.7], [axis] * 3 + [whole], axis)
        check(attend, [*operands, *leaves((4, 70, 70))], [axis] * 3 + [whole], axis)
        check(partial(torch_tiles.softmax, causal=True), operands[:1], [axis], axis)
        check(partial(attend, scale=torch.tensor(0.2)), operands, [axis] * 3, axis)
    operands = leaves((4, 60), (60, 10), (10,))
    check(torch_tiles.plane_vec_matmul, operands, [whole, Shard(1), Shard(0)], Shard(1))
    check(torch_tiles.split_k_relay, operands, [Shard(1), Shard(0), whole], Partial())


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(16, 48)

    def forward(self, x):
        q, k, v = self.project(x).chunk(3, -1)
        return (q @ k.mT / 4 + torch.full((300, 300), -torch.inf).triu(1)).softmax(-1) @ v


def data_parallel(mesh):
    model, x = Block(), torch.randn(4, 300, 16)
    copies = copy.deepcopy(model), copy.deepcopy(model)
    model(x).square().mean().backward()
    for wrapped in (
        torch.nn.parallel.DistributedDataParallel(copies[0]),
        fully_shard(copies[1], mesh=mesh),
    ):
        compiled = torch.compile(wrapped, backend="tiles", options={"tiles.kernels": "triton"})
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            compiled(x.chunk(2)[mesh.get_local_rank()]).square().mean().backward()
        assert "torch_tiles_attention_backward" in {event.name for event in profile.events()}
    close(copies[0].project.weight.grad, model.project.weight.grad)
    close(copies[1].project.weight.grad.full_tensor(), model.project.weight.grad)


def on_each_rank(rank, store, scenario):
    torch.manual_seed(0)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    scenario(init_device_mesh("cpu", (2,)))
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("scenario", [context_parallel, sharded_ops, data_parallel])
def test_two_ranks_match_one_process(scenario, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(on_each_rank, (tmp_path / "store", scenario), nprocs=2)
