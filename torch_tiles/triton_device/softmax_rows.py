"""Softmax over stored scores, and one step of an online softmax. Long rows go in chunks."""

from dataclasses import dataclass

import triton
import triton.language as tl

from torch_tiles.triton_device import softmax, views
from torch_tiles.triton_device.views import At, Given, View


@dataclass(frozen=True)
class RowSettings:
    rows: int
    columns: int
    chunks: int = 1  # a power of two, at least the number of chunks in a row
    normalise: bool = True


@triton.jit
def _read_logits(scores: View, given: Given, program: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    chunks = (scores.sizes[3] + S.columns - 1) // S.columns
    bands = (scores.sizes[2] + S.rows - 1) // S.rows
    chunk, band = tl.program_id(0) % chunks, tl.program_id(0) // chunks
    matrix = band // bands
    b, h = matrix // scores.sizes[1], matrix % scores.sizes[1]
    q = band % bands * S.rows + tl.arange(0, S.rows)
    at = At(b, h, q[:, None], chunk * S.columns + tl.arange(0, S.columns)[None, :])
    # With whole-tile indices, a broadcast mask is loaded in the scores' layout, not in its own.
    q_tile, k_tile = tl.broadcast(at.q, at.k)
    logits = program(
        "masked", At(b, h, q_tile, k_tile), given, views.read(scores, at).to(tl.float32), None
    )[0]
    return tl.where(at.k < scores.sizes[3], logits, float("-inf")), at, q, chunk


@triton.jit
def chunk_states(
    scores: View, sums: View, given: Given, program: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """Each chunk's own state: returns the maxima and writes the sums."""
    logits, at, _, chunk = _read_logits(scores, given, program, S)
    m = tl.reduce(logits, 1, softmax.maximum, keep_dims=True)
    index = (at.b, at.h, at.q, chunk)
    views.write(sums, index, tl.sum(softmax.weigh(logits, m), 1, keep_dims=True), True)
    return m, index, at.q < scores.sizes[2]


@triton.jit
def softmax_rows(
    scores: View,
    chunked: tl.tuple,
    state: tl.tuple,
    new_state: tl.tuple,
    given: Given,
    program: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """`chunked` is from `chunk_states`, `state` is (m, l), `new_state` (m, l, alpha); or empty."""
    logits, at, q, chunk = _read_logits(scores, given, program, S)
    row = (at.b, at.h, q)
    m, l = tl.full([S.rows], float("-inf"), tl.float32), tl.zeros([S.rows], tl.float32)
    if len(state) > 0:
        m, l = views.read(state[0], row), views.read(state[1], row)
    if len(chunked) > 0:
        index = (at.b, at.h, at.q, tl.arange(0, S.chunks)[None, :])
        real = index[3] < chunked[0].sizes[3]
        maxima = tl.where(real, views.read(chunked[0], index), float("-inf"))
        shares, m, _, alpha = softmax.step(maxima, m, l)
        l = l * alpha + tl.sum(shares * views.read(chunked[1], index), 1)
        weights = softmax.weigh(logits, m[:, None])
    else:
        weights, m, l, alpha = softmax.step(logits, m, l)
    if S.normalise:
        weights = softmax.finish(weights, l, False)
    else:
        views.write(new_state[0], row, m, chunk == 0)
        views.write(new_state[1], row, l, chunk == 0)
        views.write(new_state[2], row, alpha, chunk == 0)
    return weights, at, (at.q < scores.sizes[2]) & (at.k < scores.sizes[3])


@triton.jit
def finish_rows(acc: View, l: View, S: tl.constexpr) -> tl.tuple:
    chunks = (acc.sizes[1] + S.columns - 1) // S.columns
    rows = tl.program_id(0) // chunks * S.rows + tl.arange(0, S.rows)
    columns = tl.program_id(0) % chunks * S.columns + tl.arange(0, S.columns)
    index = (rows[:, None], columns[None, :])
    result = softmax.finish(views.read(acc, index).to(tl.float32), views.read(l, (rows,)), False)
    return result, index, (index[0] < acc.sizes[0]) & (index[1] < acc.sizes[1])
