"""Paged and partly filled caches, against each sequence's own keys."""

import pytest
import torch

import torch_tiles as tiles
from tests.helpers import DEVICE, arange, assert_accurate, plain_attention, randn

pytestmark = pytest.mark.usefixtures("route")
LENGTHS = [150, 71, 9]


def cache(page_size, index=torch.int64, **options):
    """Token-major pages, of which the last sequence shares the first one's, and a table."""
    count = -(-max(LENGTHS) // page_size)
    table = torch.randperm(3 * count).view(3, count).to(DEVICE, index)
    table[2, 0] = table[0, 0]
    table.masked_fill_(arange(count) * page_size >= lengths()[:, None], -1)
    return *(randn(3 * count, page_size, 2, size, **options) for size in (24, 40)), table


def lengths():
    return torch.tensor(LENGTHS, device=DEVICE)


def one_by_one(queries, key, value, table, **options):
    for query, pages, length in zip(queries, table, LENGTHS):
        k, v = (x[pages.long()].flatten(0, 1)[:length].transpose(0, 1) for x in (key, value))
        offset = length - query.shape[1]
        yield plain_attention(query, k, v, query_offset=offset, enable_gqa=True, **options)


@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize(
    "page_size, index, dtype",
    [
        (1, torch.int64, torch.float32),
        (7, torch.int32, torch.bfloat16),
        (19, torch.int64, torch.float32),
        (128, torch.int32, torch.float32),
    ],
    ids=str,
)
def test_a_batch(rows, page_size, index, dtype):
    *pages, table = cache(page_size, index, dtype=dtype, grad=rows > 2)
    options = dict(is_causal=True, window=(100, 0))

    def ours(query, key, value):
        return tiles.attention(
            query, key.transpose(1, 2), value.transpose(1, 2), block_table=table,
            seqused_k=lengths(), enable_gqa=True, **options,
        )  # fmt: skip

    def plain(*args):
        return torch.stack([*one_by_one(*args, table, **options)])

    for _ in range(2):  # the second call is planned
        assert_accurate(ours, plain, randn(3, 4, rows, 24, dtype=dtype, grad=rows > 2), *pages)


def test_packed_queries():
    (*pages, table), counts = cache(16), [40, 1, 5]
    cu_seq_q = torch.tensor([0, 40, 41, 46], device=DEVICE, dtype=torch.int32)
    options = dict(block_table=table, seqused_k=lengths(), cu_seq_q=cu_seq_q, enable_gqa=True)

    def plain(query, key, value):
        queries = query.transpose(0, 1).split(counts, 1)
        return torch.cat([*one_by_one(queries, key, value, table, is_causal=True)], 1).transpose(
            0, 1
        )

    ours = lambda *args: tiles.attention(*args, is_causal=True, **options)  # noqa: E731
    assert_accurate(ours, plain, randn(46, 4, 24), *pages)


def test_lengths_without_pages():
    def plain(*args):
        used = arange(160) < lengths().view(3, 1, 1, 1)
        return plain_attention(*args, used, is_causal=True, query_offset=lengths() - 4)

    ours = lambda *args: tiles.attention(*args, is_causal=True, seqused_k=lengths())  # noqa: E731
    assert_accurate(ours, plain, *(randn(3, 2, n, 16) for n in (4, 160, 160)))


@pytest.mark.cpu
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("wrong", [-1, 6, 2**32 + 1])
def test_a_page_out_of_range_is_an_error(rows, wrong):
    query, pages, table = randn(2, 2, rows, 16), randn(6, 2, 16, 16), arange(6).view(2, 3)
    tiles.attention(query, pages, pages, block_table=table)
    table[1, 2] = wrong
    with pytest.raises((IndexError, RuntimeError), match=r"out of range|out of bounds"):
        tiles.attention(query, pages, pages, block_table=table)


@pytest.mark.cpu
@pytest.mark.parametrize(
    "options, error, cause",
    [
        (dict(block_table=torch.zeros(2, 3)), TypeError, "block_table must have one of"),
        (dict(block_table=torch.zeros(3, 3).int()), ValueError, r"block_table .* \[2, n\]"),
        (dict(seqused_k=torch.tensor([1, 17])), ValueError, "seqused_k must be from 0"),
        (dict(seqused_k=torch.tensor([1])), ValueError, r"seqused_k .* \[2\]"),
        (dict(seqused_k=torch.tensor([1, 2]), query_offset=1), ValueError, "query_offset"),
    ],
)
def test_bad_arguments(options, error, cause):
    with pytest.raises(error, match=cause):
        tiles.attention(randn(2, 2, 1, 8), randn(2, 2, 16, 8), randn(2, 2, 16, 8), **options)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(dynamic):
    def step(query, key, value, table, used):
        return tiles.attention(
            query, key.transpose(1, 2), value.transpose(1, 2), block_table=table, seqused_k=used,
            enable_gqa=True,
        )  # fmt: skip

    args = randn(3, 4, 1, 24), *cache(16), lengths()
    compiled = torch.compile(step, backend="tiles", fullgraph=True, dynamic=dynamic)
    torch.testing.assert_close(compiled(*args), step(*args))
