"""What attention and its derivatives share: the work that they route, and their outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiles.ops import checks
from torch_tiles.ops.quantized_cache import is_readable
from torch_tiles.routes import Work
from torch_tiles.score import expr as E
from torch_tiles.score.program import parse
from torch_tiles.sizes import is_empty
from torch_tiles.triton_host.target import target_of

Result = tuple[Tensor, Tensor, Tensor]  # output, m, l


def work_of(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Work:
    # Triton compiles the head size in. Elsewhere, asking for it would add a guard for nothing.
    sizes = (int(x.shape[3]) for x in (query, value) if target_of(query.device))
    readable = all(is_readable(x.dtype, query.device) for x in (key, value))
    dtype = query.dtype if readable else torch.float64  # which no GPU kernel takes either
    return Work(dtype, is_empty(*query.shape, *value.shape), max(sizes, default=0))


def allocate_results(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    program: str,
    captures: Sequence[Tensor],
    sizes: Sequence[int],
    states: Tensor | None,
    sinks: Tensor | None,
    token_major: bool,
    exact_state: bool = False,
    pages: Tensor | None = None,
) -> Result:
    parse(program).check_inputs(captures, sizes, query.dtype)
    if sinks is not None and not parse(program).normalises:
        raise ValueError("sinks need a softmax, and this score program has none")
    batch, heads, height, _ = query.shape
    if pages is not None:
        checks.tensor("pages", pages, (torch.int32, torch.int64), query)
        if pages.dim() != 2 or pages.shape[0] != batch or key.shape[:3] != value.shape[:3]:
            raise ValueError(
                f"pages must be [{batch}, n], and key and value [pages, heads, page size, size]; "
                f"got {list(pages.shape)}, {list(key.shape)} and {list(value.shape)}"
            )
    width = value.shape[3]
    if token_major:
        strides = (height * heads * width, width, heads * width, 1)
        out = query.new_empty_strided((batch, heads, height, width), strides)
    else:
        out = query.new_empty(batch, heads, height, width)
    m = query.new_empty(batch, heads, height, dtype=E.wide(query.dtype))
    return out, m, torch.empty_like(m)
