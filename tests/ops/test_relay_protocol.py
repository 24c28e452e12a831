"""The source of `triton_device/relay.py` on one box, run under every order of scheduling.

The interpreter runs programs one after another, so only this can show a hang or a race.
A step is one access to memory. A part is a tuple, so that a sum shows the order of its terms.
"""

import itertools
import types

import pytest

from torch_tiles.triton_device import relay

pytestmark = pytest.mark.once
RUNS = 3
TICKETS, TURN, OUTPUT, CARRY = range(4)  # addresses; the parts of a fold start at CARRY
AT_FIRST = (0, 0, (), *[("stale",)] * RUNS)


class Waiting(Exception):
    """Holds the access that a program makes next."""


def next_access(protocol, place, holders, answers):
    """A program's state is what its accesses have returned. None if it has then finished."""
    answers = list(answers)

    def access(*request):
        if not answers:
            raise Waiting(*request)
        return answers.pop(0)

    tl = types.SimpleNamespace(
        atomic_add=lambda address, n, **_: access("add", address, n),
        atomic_xchg=lambda address, n, **_: access("write", address, n),
        load=lambda address, *_, **__: access("read", address, None),
        store=lambda address, x, _: access("write", address, x),
        debug_barrier=lambda: None,
        range=lambda *limits, **_: range(*limits),
    )
    names = {"tl": tl}
    for name in ("draw_ticket", "read_carry", "take_turn", "fold"):
        names[name] = types.FunctionType(getattr(relay, name).fn.__code__, names)
    try:
        total, is_last = protocol(types.SimpleNamespace(**names), place, holders)
        if is_last:
            access("add", OUTPUT, (total,))
    except Waiting as waiting:
        return waiting.args
    return None


def in_turns(relay, place, holders):
    return in_turns_by_place(relay, relay.draw_ticket(TICKETS, RUNS), holders)


def in_turns_by_place(relay, run, holders):
    return relay.take_turn((run,), CARRY, True, TURN, run, holders), run == holders - 1


def by_folding(relay, run, holders):
    return relay.fold((run,) * (run < holders), CARRY, 1, True, TICKETS, run, RUNS)


def outcomes(protocol, holders, resident):
    """Every final (tickets, turn, output), with "hang" if some schedule gets stuck."""

    def moves(memory, programs):
        accesses = {
            place: next_access(protocol, place, holders, answers)
            for place, answers in enumerate(programs)
            if answers is not None
        }
        running = {place: request for place, request in accesses.items() if request}

        def with_program(place, answers):
            return *programs[:place], answers, *programs[place + 1 :]

        if len(running) < resident:
            yield from ((memory, with_program(i, ())) for i in range(RUNS) if i not in accesses)
        for place, (kind, address, operand) in running.items():
            old, after = memory[address], list(memory)
            if kind != "read":
                after[address] = old + operand if kind == "add" else operand
            answers = (*programs[place], old)
            repeats = next_access(protocol, place, holders, answers) == running[place]
            if not repeats or tuple(after) != memory:  # else it spins
                yield tuple(after), with_program(place, answers)

    found, visited, pending = set(), set(), [(AT_FIRST, (None,) * RUNS)]
    while pending:
        memory, programs = state = pending.pop()
        if state not in visited:
            visited.add(state)
            pending += (following := list(moves(memory, programs)))
            if not following:
                stuck = any(
                    answers is None or next_access(protocol, place, holders, answers)
                    for place, answers in enumerate(programs)
                )
                found.add("hang" if stuck else memory[:CARRY])
    return found


@pytest.mark.parametrize("protocol", [in_turns, by_folding])
@pytest.mark.parametrize("holders, resident", list(itertools.product((1, 2, 3), (1, 2, 3))))
def test_every_schedule_sums_in_order_once_and_leaves_zeros(protocol, holders, resident):
    assert outcomes(protocol, holders, resident) == {(0, 0, (tuple(range(holders)),))}


def test_taking_runs_from_the_launch_order_hangs():
    assert "hang" in outcomes(in_turns_by_place, 3, resident=2)
    assert "hang" not in outcomes(in_turns_by_place, 3, resident=3)
