"""A model of `tile/relay.py` on one box, run under every order of scheduling.

The interpreter runs programs one after another, so only this can show a hang or a race.
A step here is one atomic operation or one access to the carry.
"""

import itertools
from typing import NamedTuple

import pytest

pytestmark = pytest.mark.once


class Memory(NamedTuple):
    tickets: int = 0
    turn: int = 0
    carry: tuple = ("stale",)
    parts: frozenset = frozenset()
    stored: tuple = ()


def draw(memory, runs):
    """`draw_ticket`, as two steps."""
    ticket = memory.tickets
    memory = yield memory._replace(tickets=ticket + 1)
    if ticket == runs - 1:
        memory = yield memory._replace(tickets=0)
    return ticket, memory


def in_turns(memory, place, runs, holders, ticketed=True):
    run, memory = (yield from draw(memory, runs)) if ticketed else (place, memory)
    if run < holders:
        while run > 0 and memory.turn != run:
            memory = yield None  # spins
        total = (*(memory.carry if run else ()), run)
        memory = yield memory
        if run < holders - 1:
            memory = yield memory._replace(carry=total)
        memory = yield memory._replace(turn=(run + 1) % holders)
        if run == holders - 1:
            yield memory._replace(stored=(*memory.stored, total))


def by_folding(memory, place, runs, holders):
    memory = yield memory._replace(parts=memory.parts | {place})
    ticket, memory = yield from draw(memory, runs)
    if ticket == runs - 1:
        total = tuple(run if run in memory.parts else "stale" for run in range(holders))
        yield memory._replace(stored=(*memory.stored, total))


def outcomes(protocol, runs, holders, resident):
    """Every final memory, with "hang" if some schedule gets stuck."""

    def advance(place, seen):
        """A program is the memories that it has seen; returns its next write, or "done"."""
        program = protocol(seen[0], place, runs, holders)
        try:
            written = next(program)
            for memory in seen[1:]:
                written = program.send(memory)
        except StopIteration:
            return "done"
        return written

    found, visited, pending = set(), set(), [(Memory(), ((),) * runs)]
    while pending:
        memory, programs = state = pending.pop()
        if state in visited:
            continue
        visited.add(state)
        running = sum(seen not in ((), "done") for seen in programs)
        moves = []
        for place, seen in enumerate(programs):
            if seen == "done" or (seen == () and running == resident):
                continue
            written = advance(place, (*seen, memory))
            if written is not None or seen == ():
                now = "done" if written == "done" else (*seen, memory)
                after = written if isinstance(written, Memory) else memory
                moves.append((after, (*programs[:place], now, *programs[place + 1 :])))
        pending += moves
        if not moves:
            found.add(memory if set(programs) == {"done"} else "hang")
    return found


@pytest.mark.parametrize("protocol", [in_turns, by_folding])
@pytest.mark.parametrize("holders, resident", list(itertools.product((1, 2, 3), (1, 2, 3))))
def test_every_schedule_sums_in_order_once_and_leaves_zeros(protocol, holders, resident):
    found = outcomes(protocol, 3, holders, resident)
    assert "hang" not in found
    assert {(m.tickets, m.turn, m.stored) for m in found} == {(0, 0, (tuple(range(holders)),))}


def test_taking_runs_from_the_launch_order_hangs():
    def by_place(*args):
        return in_turns(*args, ticketed=False)

    assert "hang" in outcomes(by_place, 3, 3, resident=2)
    assert "hang" not in outcomes(by_place, 3, 3, resident=3)
