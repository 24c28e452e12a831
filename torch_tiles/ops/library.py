"""How an op is declared: once, for every device and every transform."""

from __future__ import annotations

import dataclasses
import functools
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tiles import compat
from torch_tiles.compat import tf32_allowed
from torch_tiles.plans import OpPlan, PlannedOp, tensors_in
from torch_tiles.revision import REVISION
from torch_tiles.routes import Choice, Route, Work, choose_route, machine_of
from torch_tiles.triton_host.target import target_of

_library = torch.library.Library("tiles", "DEF")
_UNDER_TORCH_FUNC = "FuncTorchDynamicLayerFrontMode"


@dataclasses.dataclass
class Implementation:
    """An op on each route."""

    allocate: Callable[..., Any]  # the outputs, unfilled: the fake kernel too
    work: Callable[..., Work]
    portable: Callable[..., Any]  # returns values, to be copied into the outputs
    # The two planners go by name, since they need Triton and LLVM.
    planner_name: str
    cpu_name: str
    gradient: Gradient | None = None  # `define` sets it

    @property
    def planner(self) -> Callable[..., None]:
        return _resolve(f"torch_tiles.triton_host.{self.planner_name}")

    def choice(self, *args: Any) -> Choice:
        return choose_route(self.work(*args), machine_of(args[0].device))

    @functools.cached_property
    def on_cpu(self) -> PlannedOp:
        def first_run(outputs: Any, args: Sequence[Any]) -> Any:
            if self.work(*args).is_empty:  # compiled code can't know, if a size depends on data
                return self._fill_in_pytorch(outputs, args)
            planner = _resolve(f"torch_tiles.cpu.{self.cpu_name}")
            return _resolve("torch_tiles.cpu.plans:first_run")(planner, outputs, args)

        return PlannedOp(self.allocate, first_run, lambda _: torch.get_num_threads())

    @functools.cached_property
    def on_triton(self) -> PlannedOp:
        first_run = functools.partial(
            _resolve("torch_tiles.triton_host.eager:first_run"), self.planner
        )
        return PlannedOp(self.allocate, first_run, lambda x: (target_of(x.device), tf32_allowed()))

    def in_pytorch(self, *args: Any) -> Any:
        self._fill_in_pytorch(outputs := self.allocate(*args), args)
        return outputs

    def _fill_in_pytorch(self, outputs: Any, args: Sequence[Any]) -> None:
        with compat.autocast_disabled():
            for output, found in zip(tensors_in(outputs), tensors_in(self.portable(*args))):
                output.copy_(found)

    def _with_kernel(self, args: Sequence[Any]) -> PlannedOp | None:
        route = self.choice(*args).route
        if route is Route.TRITON:
            return self.on_triton
        return self.on_cpu if route is Route.CPU else None

    def plan_of(self, *args: Any) -> OpPlan | None:
        """What an earlier call with such arguments left, if it ran a kernel."""
        planned = self._with_kernel(args)
        return planned.plan_of(*args) if planned else None

    def __call__(self, *args: Any) -> Any:
        return (self._with_kernel(args) or self.in_pytorch)(*args)


_resolve = functools.cache(pkgutil.resolve_name)
implementations: dict[Any, Implementation] = {}


class Gradient(NamedTuple):
    # (ctx, args, outputs) -> the tensors to save
    save: Callable[..., Sequence[Tensor | None]]
    # (ctx, *output gradients) -> one gradient for each argument, a list for a list of tensors.
    # `ctx.needs` is laid out the same way.
    backward: Callable[..., Sequence[Any]]
    # Forward mode: (args, their tangents, laid out as `needs`) -> the outputs and their tangents
    tangent: Callable[..., tuple[Sequence[Tensor], Sequence[Tensor | None]]] | None = None


def define(
    schema: str,
    implementation: Implementation,
    gradient: Gradient | None,
    vmap: Callable[..., Any] | None = None,
) -> Any:
    """An op with a kernel. `vmap(op, size, dims, *args)` may return None to be looped."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    op = getattr(torch.ops.tiles, name).default
    implementations[op], implementation.gradient = implementation, gradient
    op.on_cpu = implementation.on_cpu  # for compiled code
    lists = [
        i
        for i, arg in enumerate(compat.schema_of(op).arguments)
        if isinstance(arg.type, torch.ListType)
    ]

    defaults = tuple(arg.default_value for arg in compat.schema_of(op).arguments)

    def mended(args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher drops trailing defaults, and AOTInductor passes None for an empty list."""
        args += defaults[len(args) :]
        for i in lists:
            if args[i] is None:
                args = (*args[:i], [], *args[i + 1 :])
        return args

    _library.impl(name, lambda *args: implementation(*mended(args)), "CompositeExplicitAutograd")
    torch.library.register_fake(op, implementation.allocate, lib=_library)
    recorded = _as_function(op, gradient, vmap)

    def with_autograd(*args: Any) -> Any:
        if compat.in_forward_mode() or _learns(args):
            return recorded(*mended(args))
        with compat.below_autograd():
            return op(*mended(args))

    _library.impl(name, with_autograd, "Autograd")
    _library.impl(name, lambda *args: recorded(*mended(args)), _UNDER_TORCH_FUNC)
    return op


def define_composite(schema: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """An op made of others. Dynamo sees one call, and everything after it sees the parts.

    The call carries our revision, because any backend may cache the parts by Dynamo's graph.
    """
    salted = schema.replace(") ->", ', *, str revision="") ->')
    name = _library.define(salted, tags=(torch.Tag.pt2_compliant_tag,))
    for key in ("CompositeImplicitAutograd", _UNDER_TORCH_FUNC):
        _library.impl(name, lambda *args, revision="": function(*args), key)
    op = getattr(torch.ops.tiles, name).default

    def call(*args: Any) -> Any:
        return op(*args, revision=REVISION) if torch.compiler.is_compiling() else function(*args)

    return call


def _as_function(
    op: Any, gradient: Gradient | None, vmap: Callable[..., Any] | None
) -> Callable[..., Any]:
    """The op as an `autograd.Function`, which unlike `register_autograd` works under `torch.func`.

    Functions don't look inside lists, so the op's one list of tensors goes last, unpacked.
    """
    types = [str(argument.type) for argument in compat.schema_of(op).arguments]
    count, rule = len(types), gradient and gradient.tangent
    at = types.index("List[Tensor]") if "List[Tensor]" in types else None

    def unpack(args: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(args) if at is None else (*args[:at], None, *args[at + 1 :], *args[at])

    def pack(flat: Sequence[Any]) -> tuple[Any, ...]:
        return (
            tuple(flat) if at is None else (*flat[:at], list(flat[count:]), *flat[at + 1 : count])
        )

    def forward(*flat: Any) -> Any:
        with compat.below_autograd():
            outputs = op(*pack(flat))
        return tuple(outputs) if isinstance(outputs, list) else outputs

    def setup_context(ctx: Any, flat: Sequence[Any], outputs: Any) -> None:
        if gradient:
            ctx.save_for_backward(*gradient.save(ctx, pack(flat), outputs))
        if rule:
            ctx.constants = [None if isinstance(x, Tensor) else x for x in flat]
            ctx.save_for_forward(*(x if isinstance(x, Tensor) else None for x in flat))

    def backward(ctx: Any, *upstream: Tensor) -> tuple[Any, ...]:
        if not gradient:
            raise NotImplementedError(f"{op.name()} has no derivative")
        ctx.needs = pack(ctx.needs_input_grad)
        return unpack(gradient.backward(ctx, *upstream))

    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor | None, ...]:
        if not rule:
            raise NotImplementedError(
                f"{op.name()} has no forward-mode derivative; use reverse mode"
            )
        flat = [c if x is None else x for x, c in zip(ctx.saved_tensors, ctx.constants)]
        return tuple(rule(pack(flat), pack(tangents))[1])

    def batched(info: Any, dims: Sequence[Any], *flat: Any) -> tuple[Any, int]:
        dims = [dim if isinstance(dim, int) else None for dim in dims]
        outputs = vmap and vmap(op, info.batch_size, pack(dims), *pack(flat))
        if outputs is None:
            each = [
                op(*pack([x if dim is None else x.select(dim, i) for x, dim in zip(flat, dims)]))
                for i in range(info.batch_size)
            ]
            single = isinstance(each[0], Tensor)
            outputs = torch.stack(each) if single else tuple(map(torch.stack, zip(*each)))
        return outputs, 0

    methods = dict(
        forward=forward, setup_context=setup_context, backward=backward, jvp=jvp, vmap=batched
    )
    function: Any = type(
        compat.short_name_of(op),
        (torch.autograd.Function,),
        {k: staticmethod(f) for k, f in methods.items()},
    )
    returns_list = str(compat.schema_of(op).returns[0].type) == "List[Tensor]"

    def recorded(*args: Any) -> Any:
        flat = unpack(args)
        duals = rule and _forward_mode_comes_first(flat) and [*map(_as_dual, flat)]
        if rule and duals and any(tangent is not None for _, tangent in duals):
            pairs = zip(*rule(*map(pack, zip(*duals))))
            outputs = tuple(y if d is None else compat.make_dual(y, d) for y, d in pairs)
        else:
            outputs = function.apply(*flat)
        return list(outputs) if returns_list else outputs

    return recorded


def _forward_mode_comes_first(args: Sequence[Any]) -> bool:
    """If so, one kernel gives the outputs and their tangents. A Function's `jvp` would run after
    its forward, which is needed only so that a backward finds tangents on what it saved."""
    if transform := compat.innermost_transform():
        return transform == "Jvp"
    return compat.in_forward_mode() and not _learns(args)


def _learns(args: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and compat.any_requires_grad(*args)


def _as_dual(x: Any) -> tuple[Any, Tensor | None]:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        return x, None
    primal, tangent = compat.unpack_dual(x)
    return (x, None) if tangent is None else (primal, tangent)


def fold_into_batch(op: Any, size: int, dims: Sequence[Any], *args: Any) -> Any:
    """A vmap rule for ops whose tensors all lead with the batch. Captures are left to the loop."""
    if any(isinstance(arg, list) and any(isinstance(x, Tensor) for x in arg) for arg in args):
        return None
    batch = args[0].shape[1 if dims[0] == 0 else 0]

    def fold(x: Any, dim: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        x = x[None] if dim is None else x.movedim(dim, 0)
        return x.expand(size, batch, *x.shape[2:]).flatten(0, 1)

    outputs = op(*map(fold, args, dims))
    if isinstance(outputs, Tensor):
        return outputs.unflatten(0, (size, batch))
    return tuple(x.unflatten(0, (size, batch)) for x in outputs)
