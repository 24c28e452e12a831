"""The threads of one launch: each has a share of the jobs, and scratch memory of its own.

A launch's arguments are 64-bit words: where its counters are, a fault, the number of workers, the
kernel's own named tuple, any program, and then a cache line with a counter for each worker.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import cfunc, types
from numba.extending import intrinsic

from torch_tiles.cpu.loops.bridge import PointerType, loop, vector_code
from torch_tiles.cpu.loops.lanes import add_to, is_null
from torch_tiles.cpu.loops.matrices import TensorView
from torch_tiles.cpu.processor import LINE_BYTES
from torch_tiles.cpu.programs.layout import Fault
from torch_tiles.cpu.vector.control import either
from torch_tiles.cpu.vector.memory import POINTER, Pointer
from torch_tiles.cpu.vector.values import I64, Vector, call, constant, here

_COUNTERS, _FAULT, _WORKERS, _CALL = range(4)
WORDS = PointerType(torch.int64)
# Numba's own entry reports exceptions through its runtime, which cached code must not need.
# No loop raises one.
_ENTRY = """
define void @task(i64 %first, i64 %last, ptr %words) {{
  %result = alloca ptr
  %exception = alloca ptr
  call i32 @"{}"(ptr %result, ptr %exception, i64 %first, i64 %last, ptr %words)
  ret void
}}
"""


class Team(NamedTuple):
    shared: Pointer  # the launch's words
    allocated: Pointer  # where this thread's newest block is noted. Each notes the one before
    turn: Pointer  # how many workers' shares this thread has found used up
    first: int  # this thread is workers `first` to just before `last`
    last: int


@vector_code
def _draw(counter: Pointer) -> Vector:
    """It releases what this thread wrote before, and acquires what earlier drawers did."""
    word = here.builder.bitcast(counter.ir, I64.as_pointer())
    return Vector(here.builder.atomic_rmw("add", word, I64(1), "acq_rel"), torch.int64)


@loop
def next_job(team: Team, count: int) -> int:
    """One of `count`, or -1. A worker's own share is consecutive, which keeps neighbouring data
    in its cache. It then helps with the others'."""
    workers = workers_of(team)
    while team.turn[0] < workers:
        owner = (team.first + team.turn[0]) % workers
        counter = team.shared + (team.shared[_COUNTERS] + owner * (LINE_BYTES // 8))
        job = count * owner // workers + _draw(counter)
        if job < count * (owner + 1) // workers:
            return job
        team.turn[0] += 1
    return -1


@loop
def workers_of(team: Team) -> int:
    return team.shared[_WORKERS]


@loop
def fail(team: Team, fault: int) -> None:
    team.shared[_FAULT] = fault


@loop
def has_failed(team: Team) -> bool:
    return team.shared[_FAULT] != 0


@vector_code
def allocate(team: Team, like: Pointer, count: Vector) -> Pointer:
    """Aligned to a cache line, and freed when the thread is done. Check `has_failed` before use."""
    size = count * like.dtype.itemsize + 2 * LINE_BYTES
    block = Pointer(call("malloc", POINTER, size.ir), torch.int64)

    def note() -> None:
        block[0], team.allocated[0] = team.allocated[0], block.address

    either(block.address != 0, note, lambda: team.shared.__setitem__(_FAULT, Fault.MEMORY))
    return Pointer.at((block.address + (8 + LINE_BYTES)) & -LINE_BYTES, like.dtype)


@vector_code
def _new_word() -> Pointer:
    word = Pointer.on_stack(torch.int64, 1)
    word[0] = 0
    return word


@vector_code
def _free_newest(newest: Pointer) -> Vector:
    """Returns whether there was one."""
    block = Pointer.at(newest[0], torch.int64)

    def free() -> Vector:
        newest[0] = block[0]
        call("free", ir.VoidType(), block.ir)
        return constant(True, torch.bool)

    return either(block.address != 0, free, lambda: constant(False, torch.bool))


class Relay(NamedTuple):
    """Where the runs that share a sum leave their parts. `tickets` start at zero, or are null."""

    parts: Pointer
    tickets: Pointer
    runs: int


@loop
def part_of(relay: Relay, box: int, run: int, size: int) -> Pointer:
    return relay.parts + (box * relay.runs + run) * size


@loop
def arrives_last(relay: Relay, box: int) -> bool:
    """The last run to finish folds all the parts, in their order. No one waits."""
    return is_null(relay.tickets) or _draw(relay.tickets + box) == relay.runs - 1


@loop
def summed(relay: Relay, box: int, size: int) -> Pointer:
    total = part_of(relay, box, 0, size)
    for run in range(1, relay.runs):
        add_to(total, part_of(relay, box, run, size), size)
    return total


def view_of(dtype: torch.dtype) -> Any:
    return types.NamedTuple([PointerType(dtype), *[types.UniTuple(types.int64, 4)] * 2], TensorView)


def relay_of(dtype: torch.dtype) -> Any:
    return types.NamedTuple([PointerType(dtype), WORDS, types.int64], Relay)


def source_of(kernel: Callable[..., None], fields: Any, kinds: list[Any]) -> str:
    """Compile `kernel(call, program, team)` into LLVM source, whose `task` PyTorch's threads run.

    `call` is the named tuple `fields`. What `kinds` leaves out at its end are integers.
    """
    integers = [types.int64] * (len(fields._fields) - len(kinds))
    kind = types.NamedTuple([*kinds, *integers], fields)

    @intrinsic
    def read(_: Any, words: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            call = builder.bitcast(args[0], context.get_value_type(kind).as_pointer())
            found = [builder.load(call), builder.bitcast(builder.gep(call, [I64(1)]), POINTER)]
            return context.make_tuple(builder, signature.return_type, found)

        return types.Tuple([kind, WORDS])(words), lower

    @cfunc(types.void(types.int64, types.int64, WORDS), _nrt=False, error_model="numpy")
    def task(first: int, last: int, words: Pointer) -> None:
        call, program = read(words + _CALL)
        team = Team(words, _new_word(), _new_word(), first, last)
        kernel(call, program, team)
        while _free_newest(team.allocated):
            pass

    return task.inspect_llvm() + _ENTRY.format(task.native_name.removeprefix("cfunc."))
