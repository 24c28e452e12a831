"""The relay: several runs sum into one box of the output, always in the order of the runs.

Either the runs take turns at one carry, or each leaves its part and the last to arrive folds
them. Both give the same bits, and both leave their counters at zero for the next launch.
"""

import triton
import triton.language as tl


@triton.jit
def draw_ticket(tickets: tl.tensor, runs: tl.tensor) -> tl.tensor:
    """How many of the box's programs came before this one.

    A program that takes its run from this waits only for programs that have started, which its
    place in the grid would not promise. Earlier holders' writes are visible afterwards.
    """
    tl.debug_barrier()  # one thread releases, so the others' writes must be in first
    ticket = tl.atomic_add(tickets, 1, sem="acq_rel", scope="gpu")
    if ticket == runs - 1:
        tl.atomic_xchg(tickets, 0, sem="relaxed", scope="gpu")
    return ticket


@triton.jit
def read_carry(pointers: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """L1 is not coherent between processors, so read past it."""
    return tl.load(pointers, wanted, 0.0, cache_modifier=".cg")


@triton.jit
def take_turn(
    part: tl.tensor,
    carry: tl.tensor,
    wanted: tl.tensor,
    turn: tl.tensor,
    run: tl.tensor,
    holders: tl.tensor,
) -> tl.tensor:
    """Add `part` to the runs before it. Only the first `holders` runs hold work and take part."""
    if run < holders:
        if run > 0:
            while tl.atomic_add(turn, 0, sem="acquire", scope="gpu") != run:
                pass
            part = read_carry(carry, wanted) + part
        if run < holders - 1:
            tl.store(carry, part, wanted)
        tl.debug_barrier()
        tl.atomic_xchg(turn, (run + 1) % holders, sem="release", scope="gpu")
    return part


@triton.jit
def fold(
    part: tl.tensor,
    parts: tl.tensor,
    spacing: tl.tensor,
    wanted: tl.tensor,
    tickets: tl.tensor,
    run: tl.tensor,
    RUNS: tl.constexpr,
) -> tl.tuple:
    """Leave `part`. Returns the sum of all parts if this run arrived last, and whether it did."""
    tl.store(parts + run * spacing, part, wanted)
    last = draw_ticket(tickets, RUNS) == RUNS - 1
    if last:
        part = read_carry(parts, wanted)
        # Unrolled, so that the loads are in flight together.
        for other in tl.range(1, RUNS, loop_unroll_factor=min(RUNS - 1, 8)):
            part += read_carry(parts + other * spacing, wanted)
    return part, last
