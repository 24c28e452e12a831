"""Between a paged cache, [pages, heads, page size, size], and each batch entry's own keys."""

from __future__ import annotations

from torch import Tensor


def gathered(cache: Tensor, pages: Tensor | None) -> Tensor:
    """A copy, as [batch, heads, keys, size]. An index out of range raises."""
    if pages is None:
        return cache
    tokens = cache.transpose(1, 2).index_select(0, pages.flatten())
    return tokens.unflatten(0, pages.shape).flatten(1, 2).transpose(1, 2)


def scattered(gradient: Tensor, cache: Tensor, pages: Tensor | None) -> Tensor:
    """The cache's gradient, from that of `gathered`. Entries may share a page."""
    if pages is None:
        return gradient
    parts = gradient.unflatten(2, (pages.shape[1], cache.shape[2])).transpose(1, 2).flatten(0, 1)
    total, index = gradient.new_zeros(cache.shape), pages.flatten()
    if cache.is_cpu:  # each of these sums in a fixed order on its device
        return total.index_add(0, index, parts)
    return total.index_put((index,), parts, accumulate=True)
