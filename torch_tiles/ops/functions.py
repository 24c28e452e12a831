"""A public function: checks, then views of its arguments, one op, and views of the results.

In eager that work would outlast a small kernel. It depends only on the arguments' layouts, so it is
planned once too, and a repeat goes straight to the op's launch.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tiles import compat, plans
from torch_tiles.compat import tf32_allowed
from torch_tiles.ops import checks
from torch_tiles.ops.library import define_composite, implementations
from torch_tiles.plans import OpPlan, layouts_of, tensors_in
from torch_tiles.routes import machine_of


class Preparation(NamedTuple):
    """A call that makes one of an op's tensors, which must be made anew each time."""

    result: Tensor
    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    # If `function` is an op of ours: where its tensors are among those of the op that it serves.
    reads: Sequence[int] = ()


class OpCall(NamedTuple):
    """Apart from the steps' results, the op's tensors stand for the function's, in their order."""

    op: Any
    args: tuple[Any, ...]
    present: Callable[[Any], Any]  # the op's outputs, reshaped for the caller
    steps: Sequence[Preparation] = ()

    def run(self) -> Any:
        return self.present(self.op(*self.args))


def define_function(
    schema: str,
    check: Callable[..., tuple[Any, ...]],
    arrange: Callable[..., OpCall],
    autocasts: int = 0,
) -> Callable[..., Any]:
    """`check` takes the caller's arguments and gives those of `schema`, which `arrange` takes.

    So many leading tensors of both follow autocast.
    """
    composite = define_composite(schema, lambda *args: arrange(*args).run())

    def function(*given: Any) -> Any:
        if torch.compiler.is_compiling():
            return composite(*check(*given))
        tensors: list[Tensor] = []
        key = _key(check, given, tensors)
        plan = key and plans.cache.get(key, False)
        if plan:
            return plan(tensors)
        args = check(*given)
        if plan is None:
            return composite(*args)
        cast = [checks.autocast(x) for x in args[:autocasts]]
        casts = [(i, x.dtype) for i, x in enumerate(cast) if x is not args[i]]
        call = arrange(*cast, *args[autocasts:])
        results = call.run()
        plans.remember(key, _plan(call, cast + tensors[autocasts:], casts, results))
        return results

    return function


def _key(name: Hashable, given: Sequence[Any], tensors: list[Tensor]) -> Hashable | None:
    """None if the call can't be planned, or if a mode or a transform expects to see its ops."""
    if compat.ops_are_observed():
        return None
    try:
        signature = plans.signature(given, tensors, only_plain=True)
    except (plans.UnusualArgument, RuntimeError):  # the latter for tensors without strides
        return None
    if not tensors or not (tensors[0].is_cuda or tensors[0].is_cpu):
        return None
    machine = machine_of(tensors[0].device)
    setting = tf32_allowed() if machine.gpu else torch.get_num_threads()
    learning = torch.is_grad_enabled() and tuple([x.requires_grad for x in tensors])
    device = machine.device
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    return name, signature, machine, setting, learning, autocast


def _plan(
    call: OpCall, given: list[Tensor], casts: list[tuple[int, torch.dtype]], results: Any
) -> _FunctionPlan | None:
    """None if an op has no plan, or if more than views lie between it and the caller's tensors."""
    tensors = tensors_in(call.args)
    places = [next(i for i, x in enumerate(tensors) if x is step.result) for step in call.steps]
    passed = [x for i, x in enumerate(tensors) if i not in places]
    if [(x.data_ptr(), x.dtype) for x in passed] != [(x.data_ptr(), x.dtype) for x in given]:
        return None
    op_plan = implementations[call.op].plan_of(*call.args)
    steps = [(place, _repeat(step)) for place, step in zip(places, call.steps)]
    if op_plan is None or not all(repeat for _, repeat in steps):
        return None
    if not torch.is_grad_enabled() or not any(x.requires_grad for x in given):
        return _FunctionPlan(op_plan, casts, steps, results)
    views = [
        (i, _view(x, seen))
        for i, (x, seen) in enumerate(zip(given, passed))
        if (x.shape, x.stride()) != (seen.shape, seen.stride())
    ]
    if not all(view for _, view in views):
        return None
    return _DifferentiablePlan(op_plan, casts, steps, views, call)


def _repeat(step: Preparation) -> Callable[[list[Tensor]], Tensor] | None:
    function, args, reads = step.function, step.args, step.reads
    if not reads:
        return lambda _: function(*args)
    plan = implementations[function].plan_of(*args) if function in implementations else None
    return plan and (lambda tensors: plan.launch([tensors[i] for i in reads], plan.outputs)[0])


def _view(source: Tensor, seen: Tensor) -> Callable[[Tensor], Tensor] | None:
    """What makes `seen` of `source`. `as_strided` could, but its backward is slow."""
    shape, strides = tuple(seen.shape), seen.stride()
    if not source.requires_grad:
        return lambda x: x.as_strided(shape, strides)
    unexpanded = [1 if step == 0 else n for n, step in zip(shape, strides)]
    views = (lambda x: x.view(shape), lambda x: x.view(unexpanded).expand(shape))
    for view in views:
        try:
            found = view(source).stride()
        except RuntimeError:
            continue
        if all(n == 1 or a == b for n, a, b in zip(shape, found, strides)):
            return view
    return None


class _FunctionPlan:
    """A kernel takes addresses, so no view is made, and the results are allocated as returned."""

    def __init__(self, op_plan: OpPlan, casts: Any, steps: Any, results: Any = None) -> None:
        self.op_plan, self._casts, self._steps = op_plan, casts, steps
        self._results, self._single = layouts_of(results), isinstance(results, Tensor)

    def __call__(self, tensors: list[Tensor]) -> Any:
        for i, dtype in self._casts:
            tensors[i] = tensors[i].to(dtype)
        return self._run(tensors)

    def _add_steps(self, tensors: list[Tensor]) -> None:
        for place, repeat in self._steps:
            tensors.insert(place, repeat(tensors))

    def _run(self, tensors: list[Tensor]) -> Any:
        self._add_steps(tensors)
        results = self.op_plan.launch(tensors, self._results)
        return results[0] if self._single else results


class _DifferentiablePlan(_FunctionPlan):
    def __init__(self, op_plan: OpPlan, casts: Any, steps: Any, views: Any, call: OpCall) -> None:
        super().__init__(op_plan, casts, steps)
        self._views, self._present = views, call.present
        self.gradient: Any = implementations[call.op].gradient
        # (index, and for a list of tensors its length)
        self._places = [
            (i, None if isinstance(x, Tensor) else len(x))
            for i, x in enumerate(call.args)
            if tensors_in(x)
        ]
        self._constants = [None if tensors_in(x) else x for x in call.args]
        self.no_needs: list[Any] = [[] if isinstance(x, list) else False for x in call.args]

    def _run(self, tensors: list[Tensor]) -> Any:
        for i, view in self._views:
            tensors[i] = view(tensors[i])
        self._add_steps(tensors)
        return self._present(_apply(*tensors, self))

    def as_args(self, values: Sequence[Any], others: list[Any] | None = None) -> list[Any]:
        """The op's arguments, with a value in place of each tensor."""
        args, start = list(others or self._constants), 0
        for i, length in self._places:
            args[i] = list(values[start : start + length]) if length else values[start]
            start += length or 1
        return args

    def of_tensors(self, args: Sequence[Any]) -> list[Any]:
        """The inverse of `as_args`."""
        return [x for i, length in self._places for x in (args[i] if length else [args[i]])]


class PlannedCall(torch.autograd.Function):
    """An op's launch and its `Gradient`. Takes the op's tensors, and then the plan."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        *tensors, plan = inputs
        launch, layouts, container = plan.op_plan
        found = launch(tensors, layouts)
        outputs = found[0] if container is Tensor else tuple(found)
        ctx.plan = plan
        ctx.save_for_backward(*plan.gradient.save(ctx, plan.as_args(tensors), outputs))
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Any, ...]:
        plan = ctx.plan
        ctx.needs = plan.as_args(ctx.needs_input_grad, plan.no_needs)
        return *plan.of_tensors(plan.gradient.backward(ctx, *upstream)), None


# Past `Function.apply`, which only prepares for transforms.
_apply: Any = super(torch.autograd.Function, PlannedCall).apply
