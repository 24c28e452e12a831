"""Packed sequences, against each sequence on its own."""

import itertools

import pytest
import torch

import torch_tiles
from tests.helpers import DEVICE, assert_accurate, plain_attention, randn


def offsets(lengths, dtype=torch.int32):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype, device=DEVICE)


def one_by_one(query, key, value, rows, keys, **options):
    splits = [
        x[: sum(n)].transpose(0, 1).split(n, 1)
        for x, n in zip((query, key, value), (rows, keys, keys))
    ]
    outputs = [
        plain_attention(q, k, v, query_offset=k.size(1) - q.size(1), **options)
        for q, k, v in zip(*splits)
    ]
    spare = query.new_zeros(len(query) - sum(rows), *query.shape[1:])
    return torch.cat([*(x.transpose(0, 1) for x in outputs), spare])


@pytest.mark.parametrize(
    ("rows", "keys", "options", "dtype"),
    [
        ([70, 1, 0, 29], None, {}, torch.float32),
        ([70, 1, 0, 29], None, dict(is_causal=True, softcap=5.0), torch.bfloat16),
        ([20, 66, 3, 9], [90, 30, 0, 9], dict(window=(12, 3)), torch.float32),
        ([1, 1, 2], [80, 5, 70], dict(is_causal=True), torch.float16),
    ],
)
def test_packed_sequences_match_separate_ones(rows, keys, options, dtype):
    spare = 3  # tokens past the last sequence
    query = randn(sum(rows) + spare, 4, 32, dtype=dtype, grad=True)
    key, value = (randn(sum(keys or rows) + spare, 2, 32, dtype=dtype, grad=True) for _ in "kv")
    packing = dict(cu_seq_q=offsets(rows), cu_seq_k=keys and offsets(keys, torch.int64))
    assert_accurate(
        lambda *x: torch_tiles.attention(*x, enable_gqa=True, **packing, **options),
        lambda *x: one_by_one(*x, rows, keys or rows, enable_gqa=True, **options),
        query, key, value,
    )  # fmt: skip


@pytest.mark.once
def test_compiled_packed_sequences_take_new_offsets_without_a_new_graph():
    def attend(x, cu_seq):
        return torch_tiles.attention(x, x, x, is_causal=True, cu_seq_q=cu_seq, return_state=True)

    compiled = torch.compile(attend, backend="tiles", fullgraph=True, dynamic=True)
    for i, rows in enumerate([[70, 20, 10], [5, 90, 30, 8]]):
        x = randn(sum(rows), 2, 32)
        with torch._dynamo.config.patch(error_on_recompile=i > 0):
            out, state = compiled(x, offsets(rows))
        torch.testing.assert_close(out, one_by_one(x, x, x, rows, rows, is_causal=True))
        assert out.is_contiguous() and state.lse.shape == x.shape[:2]


@pytest.mark.skipif(DEVICE == "cuda", reason="values are checked on the device, by an assertion")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(cu_seq_q=[0, 6, 4, 10]), "cu_seq_q must rise"),
        (dict(cu_seq_q=[1, 10]), "cu_seq_q must rise"),
        (dict(cu_seq_q=[0, 10], cu_seq_k=[0, 11]), "cu_seq_k must rise"),
        (dict(cu_seq_q=[0, 10], cu_seq_k=[0, 5, 10]), "has 2 offsets"),
        (dict(cu_seq_q=[[0, 10]]), "sequences \\+ 1"),
        (dict(cu_seq_q=[0, 10], attn_mask=[True]), "not taken"),
    ],
)
def test_bad_offsets_are_named(options, message):
    x = randn(10, 2, 8)
    with pytest.raises(ValueError, match=message):
        torch_tiles.attention(x, x, x, **{name: torch.tensor(v) for name, v in options.items()})
