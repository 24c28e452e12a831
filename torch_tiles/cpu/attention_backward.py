"""Launch attention's backward, and sum the learned tables' gradients over its jobs."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_tiles.cpu import checks, processor
from torch_tiles.cpu.attention import shape_of_scores, view_of_states
from torch_tiles.cpu.launch import NO_RELAY, CpuLaunch, load, relay, view, workers_for
from torch_tiles.score import expr as E
from torch_tiles.score.derivative import learned_table, varies_along
from torch_tiles.score.evaluate import Box, lag_window
from torch_tiles.score.expr import Expr
from torch_tiles.score.program import parse
from torch_tiles.score.tile_states import TILE


class _TableSums:
    """Jobs that would add to the same element get a copy each. Queries are the dense axis."""

    def __init__(
        self, table: Expr, shape: Sequence[int], shares: Sequence[int], dtype: torch.dtype
    ) -> None:
        (batch, heads, height, length), along = shape, varies_along(table)
        own = [index is not E.ZERO for index in table.args[:2]] + ["q" in along]
        lead = [n if varies else 1 for n, varies in zip((batch, heads), own)]
        copies = [1 if varies else n for n, varies in zip(shares, own)]
        # Even a scalar is summed key by key first, which keeps each running sum short.
        matrix = {"lag": (1, height + length - 1), "q": (1, height), "qk": (length, height)}
        size = [*lead, *copies, *matrix.get(along, (length, 1))]
        self.table, self.sums = table, torch.zeros(size, dtype=dtype, device="cpu")
        strides = [step if n > 1 else 0 for n, step in zip(size, self.sums.stride())]
        start = self.sums.data_ptr()
        if along == "lag":  # stored backwards, so that the queries' order is kept
            start, strides[-2:] = start + (length - 1) * self.sums.element_size(), (-1, 1)
        self.words = (start, *strides)

    def write(self, total: Tensor, box: Box) -> None:
        found, index = self.sums.sum((2, 3, 4)), self.table.args
        parts = [slice(0, 1) if i is E.ZERO else part for i, part in zip(index, box.slices)]
        if varies_along(self.table) == "lag":
            parts[3] = lag_window(index[3], box)
        target = total.zero_()[tuple(parts)]
        found = found.flip(3) if varies_along(self.table) == "lag" else found.mT
        target.copy_(found.sum_to_size(target.shape))


def attention_backward(
    results: list[Tensor],
    d_out: Tensor,
    d_l: Tensor | None,
    out: Tensor,
    m: Tensor,
    l: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    program: str,
    captures: Sequence[Tensor],
    sizes: Sequence[int],
    states: Tensor | None,
    learned: Sequence[int],
    want_query: bool,
    want_keys: bool,
) -> CpuLaunch | None:
    d_query, d_key, d_value, *totals, delta = results
    batch, heads, height, length = shape = shape_of_scores(query, key, value)
    key_heads, dtype = key.shape[1], delta.dtype
    checks.expect("d_out", d_out, (*shape[:3], value.shape[3]), query.dtype)
    rows = [checks.dense(name, t, shape[:3], dtype) for name, t in dict(m=m, l=l, d_l=d_l).items()]
    compiled, words = checks.program_for(
        "attention_backward", program, query.dtype, shape, captures, sizes, tuple(learned)
    )
    widths = [processor.host().padded(x.shape[3], dtype) for x in (key, value)]
    workers = workers_for(math.prod(shape) * sum(widths) * 2)
    matrices, bands = batch * key_heads, heads // key_heads * -(-height // TILE)
    runs = min(workers // math.gcd(workers, matrices), bands) if matrices < 2 * workers else 1
    shares = [batch, key_heads, runs]
    if learned:  # few jobs, for few copies of a table
        shares[1] = math.gcd(key_heads, workers) if batch >= workers else key_heads
        shares[0] = min(batch, -(-workers // shares[1]))
    parts = relay(matrices, runs, length * sum(widths) * want_keys, dtype) if runs > 1 else NO_RELAY
    score = parse(program).score
    tables = [_TableSums(learned_table(score, slot), shape, shares, dtype) for slot in learned]
    described = array("q", [word for table in tables for word in table.words])
    wanted = [d_query if want_query else None, *((d_key, d_value) if want_keys else (None, None))]
    call = [
        *(word for t in (query, key, value, d_out, *wanted) for word in view(t)),
        *rows, delta, *view_of_states(states, program, shape),
        *parts, described.buffer_info()[0], len(tables),
        *shares[:2], *words,
    ]  # fmt: skip
    launch = CpuLaunch(load("attention_backward", query.dtype), workers, call, compiled)
    if want_query and not tables:
        return launch
    launch()
    if not want_query:
        d_query.zero_()
    for table, total in zip(tables, totals):
        table.write(total, Box.whole(shape, captures, sizes, query.device))
    return None
