"""What follows from each row's maximum `m`, and its sum `l` of exp(score - m)."""

from __future__ import annotations

import math
from collections.abc import Iterator

from torch import Tensor
from torch.fx import Node

from inductor_ext.match.site import Site
from inductor_ext.match.state import example
from inductor_ext.rewrite.layouts import rearrange, stored_like


def replacements(site: Site, m: Tensor, l: Tensor) -> Iterator[tuple[Node, Tensor]]:
    """The nodes that reduce the site's scores, and what takes their place."""
    rows = site.frame.score_dims[:3]
    if site.lse:
        eager, lse = example(site.lse.node), _log_sum_exp(m, l)
        lse = rearrange(lse if eager.requires_grad else lse.detach(), rows, site.lse.layout)
        yield site.lse.node, stored_like(lse, eager)
    for node, layout, dims in site.maxima:
        top = rearrange(m.detach(), rows, layout).amax(dims).reshape(example(node).shape)
        yield node, stored_like(top, example(node))


def share_beside(sinks: Tensor, m: Tensor, l: Tensor) -> Tensor:
    """Of each row's weight, what the keys keep. A row of -inf that was wiped keeps none."""
    return (m - sinks + l.masked_fill(l.eq(0), 1.0).log()).sigmoid()


def _log_sum_exp(m: Tensor, l: Tensor) -> Tensor:
    """With eager's gradient, exp(score - lse), which on a row of fills does not sum to one."""
    lse = m + l.detach().log()
    if l.requires_grad:
        lse = lse + (l - l.detach()) * (m - lse).exp().nan_to_num()
    return lse.masked_fill(m.eq(math.inf), math.inf)  # where l is NaN
