"""The online softmax: a row's state is its maximum `m` and its sum `l` of exp(score - m)."""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """NaN if either is, as in PyTorch. `tl.max` would pass over it."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def weigh(x: tl.tensor, m: tl.tensor) -> tl.tensor:
    """exp(x - m), and 0 when both are -inf.

    Subtract first: contracted to an FMA, x * log2(e) - m * log2(e) does not cancel at a fill.
    """
    return tl.exp2((x - tl.where(m == float("-inf"), 0.0, m)) * LOG2E)


@triton.jit
def step(scores: tl.tensor, m: tl.tensor, l: tl.tensor) -> tl.tuple:
    """Take in a tile. Returns its weights, the new state, and what rescales earlier tiles."""
    m_new = maximum(m, tl.reduce(scores, 1, maximum))
    weights = weigh(scores, m_new[:, None])
    alpha = weigh(m, m_new)
    return weights, m_new, l * alpha + tl.sum(weights, 1), alpha


@triton.jit
def step_scaled(scores: tl.tensor, factor: tl.tensor, m: tl.tensor, l: tl.tensor) -> tl.tuple:
    """`step(scores * factor)` at one FMA an element, for scores that no fill or bias reaches."""
    m_new = maximum(m, tl.reduce(scores, 1, maximum) * factor)
    weights = tl.exp2(scores * (factor * LOG2E) - (m_new * LOG2E)[:, None])
    alpha = tl.exp2((m - m_new) * LOG2E)
    return weights, m_new, l * alpha + tl.sum(weights, 1), alpha


@triton.jit
def is_vast(m: tl.tensor) -> tl.tensor:
    """Rows that `step_scaled` can't serve: the rounding of their maximum would overflow `exp2`."""
    return (tl.abs(m) > 2**20) & (m != float("-inf"))


@triton.jit
def merge(
    acc: tl.tensor,
    m: tl.tensor,
    l: tl.tensor,
    other_acc: tl.tensor,
    other_m: tl.tensor,
    other_l: tl.tensor,
) -> tl.tuple:
    """The accumulator and state over two sets of keys together."""
    m_new = maximum(m, other_m)
    alpha, beta = weigh(m, m_new), weigh(other_m, m_new)
    return acc * alpha[:, None] + other_acc * beta[:, None], m_new, l * alpha + other_l * beta


@triton.jit
def finish(acc: tl.tensor, l: tl.tensor, NAN_ROWS: tl.constexpr) -> tl.tensor:
    """acc / l. A row that saw nothing is zero, or NaN as in `torch.softmax`."""
    if not NAN_ROWS:
        l = tl.where(l == 0, 1.0, l)
    return acc * (1.0 / l)[:, None]
