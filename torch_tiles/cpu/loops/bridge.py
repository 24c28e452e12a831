"""Numba types for vectors and pointers, and a way to call vector code from a Numba function."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_jitable, register_model

from torch_tiles.cpu import processor
from torch_tiles.cpu.vector.memory import POINTER, Pointer
from torch_tiles.cpu.vector.values import Vector, here, printing, type_of

_SCALARS = {
    getattr(types, name): getattr(torch, name)
    for name in ("bool", "int8", "int32", "int64", "float32", "float64")
}


class PointerType(types.Type):
    def __init__(self, dtype: torch.dtype) -> None:
        self.element = dtype
        super().__init__(f"pointer({dtype})")


class VectorType(types.Type):
    def __init__(self, dtype: torch.dtype, lanes: int) -> None:
        self.element, self.lanes = dtype, lanes
        super().__init__(f"vector({dtype}, {lanes})")


@register_model(PointerType)
@register_model(VectorType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _machine_type(kind))


def _machine_type(kind: Any) -> Any:
    if isinstance(kind, PointerType):
        return POINTER
    if isinstance(kind, types.BaseTuple):
        return ir.LiteralStructType([_machine_type(item) for item in kind])
    if isinstance(kind, VectorType):
        return type_of(kind.element, kind.lanes)
    return type_of(_SCALARS[kind])


def _wrapped(x: Any, kind: Any) -> Any:
    if isinstance(kind, types.BaseNamedTuple):
        items = cgutils.unpack_tuple(here.builder, x, len(kind))
        return kind.instance_class(*map(_wrapped, items, kind))
    if isinstance(kind, PointerType):
        return Pointer(x, kind.element)
    return Vector(x, kind.element if isinstance(kind, VectorType) else _SCALARS[kind])


@functools.cache
def _result_type(function: Callable[..., Any], kinds: tuple[Any, ...]) -> Any:
    """Found by printing the function once, into a module that is thrown away."""
    trial = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), map(_machine_type, kinds)), "f")
    with printing(ir.IRBuilder(trial.append_basic_block()), processor.host()):
        result = function(*map(_wrapped, trial.args, kinds))
    if result is None:
        return types.none
    if isinstance(result, Pointer):
        return PointerType(result.dtype)
    if result.lanes:
        return VectorType(result.dtype, result.lanes)
    return next(kind for kind, dtype in _SCALARS.items() if dtype == result.dtype)


def _define(
    name: Any, function: Callable[..., Any], owners: Sequence[tuple[Any, ...]], any_types: bool
) -> None:
    class Typing(AbstractTemplate):
        key = name

        def generic(self, args: Any, keywords: Any) -> Any:
            kinds = tuple(map(types.unliteral, args))
            ours = any_types or any(isinstance(kind, PointerType | VectorType) for kind in kinds)
            return _result_type(function, kinds)(*kinds) if ours else None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with printing(builder, processor.host()):
            result = function(*map(_wrapped, args, signature.args))
        return context.get_dummy_value() if result is None else result.ir

    infer_global(name, types.Function(Typing))
    for kinds in owners:
        lower_builtin(name, *kinds)(lower)


def vector_code(function: Callable[..., Any]) -> Any:
    """Numba functions may call `function`, whose instructions then take the call's place."""
    _define(function, function, [(types.VarArg(types.Any),)], any_types=True)
    return function


def loop(function: Callable[..., Any]) -> Any:
    """A Numba function for other such functions to call. It needs no runtime."""
    return register_jitable(_nrt=False, error_model="numpy", no_cfunc_wrapper=True)(function)


for _operator in (operator.sub, operator.mul, operator.truediv, operator.eq):
    _define(_operator, _operator, [(VectorType, types.Any), (types.Number, VectorType)], False)
for _operator in (operator.add, operator.iadd):
    _define(_operator, operator.add, [(VectorType, types.Any), (PointerType, types.Any)], False)
_define(operator.getitem, operator.getitem, [(PointerType, types.Integer)], False)
_define(operator.setitem, operator.setitem, [(PointerType, types.Integer, types.Any)], False)
