"""Each private name of torch that we rely on does what its public counterpart does."""

import contextvars

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from torch_tiles import compat
from torch_tiles.arguments import BackwardArguments, ForwardArguments, JvpArguments

pytestmark = [pytest.mark.once, pytest.mark.smoke]
X = torch.ones(2, 2)


def test_autocast():
    assert not compat.any_autocast_enabled()
    with torch.autocast("cpu"):
        assert compat.any_autocast_enabled() and (X @ X).dtype == torch.bfloat16
        with compat.autocast_disabled():
            assert (X @ X).dtype == torch.float32


def test_autograd():
    learned = X.clone().requires_grad_()
    assert compat.any_requires_grad(1, [X, learned]) and not compat.any_requires_grad(1, [X])
    with compat.below_autograd():
        assert not (learned * 2).requires_grad


def test_profiling():
    on_cpu = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=on_cpu) as profile, compat.profiled_as("a region"):
        X.sin()
    assert [x.name for x in profile.events()[0].cpu_children] == ["aten::sin"]
    assert profile.events()[0].name == "a region"


def test_forward_mode():
    assert not compat.in_forward_mode()
    with forward_ad.dual_level():
        assert compat.in_forward_mode() and compat.ops_are_observed()
        assert torch.equal(compat.unpack_dual(compat.make_dual(X, X * 2) * 3)[1], X * 6)
        assert compat.unpack_dual(X)[1] is None


def test_transforms():
    seen = []

    def look(x):
        seen.append((compat.innermost_transform(), compat.under_torch_func()))
        return x.sum()

    look(X), torch.vmap(look)(X), torch.func.grad(look)(X), torch.func.jvp(look, (X,), (X,))
    assert seen == [(None, False), ("Vmap", True), ("Grad", True), ("Jvp", True)]


def test_modes():
    assert not compat.ops_are_observed()
    for mode in (FlopCounterMode(display=False), torch.device("meta")):
        with mode:
            assert compat.ops_are_observed()


def test_only_compiling_checks_guards():
    seen = [compat.guards_are_checked()]

    def backend(graph, _):
        seen.append(compat.guards_are_checked())
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(X)
    assert seen == [False, True]


def test_assertions():
    compat.assert_on_device(torch.tensor(True), "a rule")
    with pytest.raises(RuntimeError, match="a rule"):
        compat.assert_on_device(torch.tensor(False), "a rule")


def test_tf32(request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    assert not compat.tf32_allowed()
    torch.set_float32_matmul_precision("high")
    assert compat.tf32_allowed()


def test_allocating():
    x = compat.allocator_for("cpu")((2, 3), (1, 2), torch.half)
    assert (x.shape, x.stride(), x.dtype) == ((2, 3), (1, 2), torch.half)


def test_naming_an_op():
    op = torch.ops.aten.add_.Tensor
    assert compat.short_name_of(op) == "add_" and compat.schema_of(op).is_mutable


def test_a_new_context_starts_without_tritons_allocator():
    scratch = pytest.importorskip("torch_tiles.triton_host.scratch")
    context = contextvars.Context()
    assert not context.run(compat.triton_has_allocator)
    context.run(scratch.provide_allocator)
    assert context.run(compat.triton_has_allocator)


@pytest.mark.gpu
def test_streams():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert compat.stream_if_current(stream.device.index) == stream.cuda_stream
        assert compat.stream_if_current(stream.device.index + 1) is None


@pytest.mark.parametrize(
    "op, names",
    [
        ("scored_attention", ForwardArguments),
        ("scored_attention_backward", BackwardArguments),
        ("scored_attention_jvp", JvpArguments),
    ],
)
def test_named_arguments_follow_their_schema(op, names):
    schema = compat.schema_of(getattr(torch.ops.tiles, op).default)
    assert names._fields == tuple(argument.name for argument in schema.arguments)
