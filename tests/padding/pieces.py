"""Small models over a padded batch, put together from named pieces."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

import torch_tiles
from tests.helpers import DEVICE, arange, coin, randn

HEADS = 2


def hidden(fill):
    def attend(q, k, v, keep):
        scores = (q @ k.mT / 3).masked_fill(~keep[:, None, None], fill)
        return scores.softmax(-1) @ v

    return attend


def is_past(x):
    steps = arange(x.size(2))
    return steps <= steps[:, None]


def added_mask(q, k, v, keep):
    mask = (~(keep[:, None, None] & is_past(q))).to(q.dtype) * torch.finfo(q.dtype).min
    return (q @ k.mT / 3 + mask).softmax(-1) @ v


def alibi_window(q, k, v, keep):
    lag = arange(q.size(2))[:, None] - arange(q.size(2))
    scores = q @ k.mT / 3 - lag.abs() * (arange(HEADS)[:, None, None] + 1) / 8
    return scores.masked_fill((lag.abs() > 3) | ~keep[:, None, None], -1e9).softmax(-1) @ v


def by_lengths(q, k, v, keep):
    visible = arange(k.size(2)) < keep.sum(1)[:, None]
    return F.scaled_dot_product_attention(q, k, v, visible[:, None, None])


def learned_key_bias(q, k, v, keep):
    scores = q @ k.mT / 3 + k.sum(-1)[:, :, None]
    return scores.masked_fill(~keep[:, None, None], -1e9).softmax(-1) @ v


def pairs_of_real_rows(q, k, v, keep):
    visible = keep[:, None, :, None] & keep[:, None, None]
    return (q @ k.mT / 3).masked_fill(~visible, -1e9).softmax(-1) @ v


def merged_heads(q, k, v, keep):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, q.shape[:2])
    weights = (scores / 3).masked_fill(~keep[:, None, None], -1e9).softmax(-1)
    return torch.bmm(weights.flatten(0, 1), v.flatten(0, 1)).view_as(v)


sdpa = F.scaled_dot_product_attention
ATTENTIONS = {
    "sdpa": lambda q, k, v, keep: sdpa(q, k, v, keep[:, None, None]),
    "causal sdpa": lambda q, k, v, keep: sdpa(q, k, v, keep[:, None, None] & is_past(q)),
    "finite fill": hidden(-1e9),
    "minus infinity": hidden(-math.inf),
    "causal, added": added_mask,
    "alibi in a window": alibi_window,
    "lengths": by_lengths,
    "pairs": pairs_of_real_rows,
    "merged heads": merged_heads,
    "stored square": lambda q, k, v, keep: sdpa(
        q, k, v, (keep[:, None, None] & is_past(q)).roll(1, 2)
    ),
    "our op": lambda q, k, v, keep: torch_tiles.attention(q, k, v, keep[:, None, None]),
    "our op, with sinks": lambda q, k, v, keep: torch_tiles.attention(
        q, k, v, keep[:, None, None], is_causal=True, sinks=arange(HEADS).float()
    ),
}
# After these, every row is needed.
LEAKY_ATTENTIONS = {
    "no mask": lambda q, k, v, keep: sdpa(q, k, v),
    "weak fill": hidden(-2.0),
    "learned key bias": learned_key_bias,
    "another entry's keys": lambda q, k, v, keep: sdpa(q, k.flip(0), v, keep[:, None, None]),
    "shifted values": lambda q, k, v, keep: sdpa(q, k, v.roll(1, 2), keep[:, None, None]),
}


def added_in_place(h, w, keep):
    out = F.linear(h, w)
    out += h
    return F.relu(out, inplace=True)


def gated(h, w, keep):
    a, b = F.linear(h, torch.cat([w, w.T])).chunk(2, -1)
    return F.silu(a) * b


def rotated(h, w, keep):
    angles = (arange(h.size(1))[:, None] * arange(h.size(2))).to(h.dtype) / 7
    left, right = h.chunk(2, -1)
    return h * angles.cos() + torch.cat([-right, left], -1) * angles.sin()


def partly_frozen(h, w, keep):
    with torch.no_grad():
        frozen, view = F.linear(h, w), h.transpose(0, 1)
    return h + frozen + h.detach() + view.transpose(0, 1).detach()


ROWWISE = {
    "mlp": lambda h, w, keep: h + F.linear(F.gelu(F.linear(h, w, w[0])), w),
    "layer norm": lambda h, w, keep: F.layer_norm(h, h.shape[-1:], w[0], w[1]),
    "unit length": lambda h, w, keep: h / h.square().sum(-1, keepdim=True).sqrt(),
    "rms norm": lambda h, w, keep: F.rms_norm(h, h.shape[-1:], w[0]),
    "in place": added_in_place,
    "gated": gated,
    "rotated": rotated,
    "partly frozen": partly_frozen,
    "flattened": lambda h, w, keep: (h.reshape(-1, h.size(-1)) @ w).view(h.shape),
    "length first": lambda h, w, keep: (h.transpose(0, 1).contiguous() @ w).transpose(0, 1),
    "features first": lambda h, w, keep: h.mT.softmax(1).mT + h,
    "einsum": lambda h, w, keep: torch.einsum("bnd,de->bne", h, w),
    "each entry's scale": lambda h, w, keep: h * (arange(h.size(0))[:, None, None] + 1) / 2,
    "masked": lambda h, w, keep: h + h * keep[..., None],
    "interleaved": lambda h, w, keep: torch.stack([h[..., 1::2], -h[..., ::2]], -1).flatten(-2),
    "over features": lambda h, w, keep: (h.cumsum(-1) + F.pad(h, (1, -1)).flip(-1)) / 3,
    "new tensors": lambda h, w, keep: h + torch.ones_like(h) + h.new_zeros(h.shape[1:]),
    "largest feature": lambda h, w, keep: h - h.max(-1, keepdim=True).values,
}


def written_through_a_view(h, w, keep):
    out = F.linear(h, w)
    out[:, 0] += out[:, -1]
    return out


def written_under_a_view(h, w, keep):
    out = F.linear(h, w)
    view = out.transpose(0, 1)
    out.mul_(2)
    return view.transpose(0, 1).contiguous()


def restrided(h, w, keep):
    out = F.linear(h, w)
    return out[:, 0].as_strided(out.shape, out.stride()).flip(1) + h


MIXING = {
    "cumsum": lambda h, w, keep: h.cumsum(1) / 3,
    "mean over the length": lambda h, w, keep: h - h.mean(1, keepdim=True),
    "mean over the batch": lambda h, w, keep: h + h.mean(0),
    "mean of all": lambda h, w, keep: h - h.mean(),
    "convolution": lambda h, w, keep: F.conv1d(h.mT, torch.stack([w, w.T, w], -1), padding=1).mT,
    "batch norm": lambda h, w, keep: F.batch_norm(h.mT, None, None, training=True).mT,
    "norm of a whole entry": lambda h, w, keep: F.layer_norm(h, h.shape[1:]),
    "softmax over the length": lambda h, w, keep: h + h.softmax(-2),
    "roll": lambda h, w, keep: h.roll(1, 1),
    "flat roll": lambda h, w, keep: h.roll(3),
    "flip": lambda h, w, keep: h.flip(1),
    "shift": lambda h, w, keep: h + F.pad(h, (0, 0, -1, 1)),
    "shift by slices": lambda h, w, keep: torch.cat([h[:, -1:], h[:, :-1] @ w], 1),
    "scrambled": lambda h, w, keep: h.mT.reshape(h.shape),
    "regrouped": lambda h, w, keep: h.reshape(h.size(1), h.size(0), -1).transpose(0, 1) + h,
    "last row added": lambda h, w, keep: h + h[:, -1:],
    "first entry added": lambda h, w, keep: h + h[0],
    "gram matrix": lambda h, w, keep: h @ (h.mT @ h / h.numel()).tanh() / 4,
    "sorted": lambda h, w, keep: h.sort(1).values,
    "padding's mean": lambda h, w, keep: h + (h * ~keep[..., None]).mean(1, keepdim=True),
    "written through a view": written_through_a_view,
    "written under a view": written_under_a_view,
    "restrided": restrided,
}


def labels_of(h, keep):
    return (arange(keep.numel()).view(keep.shape) % h.size(-1)).masked_fill(~keep, -100)


def next_token_loss(h, keep):
    logits, labels = h[:, :-1].contiguous(), labels_of(h, keep)[:, 1:]
    return F.cross_entropy(logits.view(-1, h.size(-1)), labels.reshape(-1), reduction="sum")


def last_real(keep):
    return (arange(keep.size(1)) * keep).argmax(1)


def mean_pooled(h, keep):
    mask = keep.unsqueeze(-1).expand(h.size()).float()
    return (h * mask).sum(1) / mask.sum(1).clamp(min=1e-9)


HEADS_OF_SOME_ROWS = {
    "first row": lambda h, keep: h[:, 0],
    "last two rows": lambda h, keep: h[:, -2:].tanh(),
    "last real row": lambda h, keep: h[arange(h.size(0)), last_real(keep)],
    "gathered row": lambda h, keep: h.gather(
        1, last_real(keep)[:, None, None].expand(-1, 1, h.size(-1))
    ),
    "selected rows": lambda h, keep: h.flatten(0, 1).index_select(0, last_real(keep)),
    "mean pooling": mean_pooled,
    "max pooling": lambda h, keep: h.masked_fill(~keep[..., None], -1e4).amax(1),
    "pooling by a product": lambda h, keep: keep[:, None].to(h.dtype) @ h,
    "where": lambda h, keep: torch.where(keep[..., None], h, 0.5),
    "the padding alone": lambda h, keep: torch.where(keep[..., None], 0.5, h),
    "loss": lambda h, keep: F.cross_entropy(
        h.flatten(0, 1), labels_of(h, keep).flatten(), reduction="sum"
    ),
    "smoothed loss, classes first": lambda h, keep: F.cross_entropy(
        h.mT, labels_of(h, keep), reduction="none", label_smoothing=0.1
    ),
    "next-token loss": next_token_loss,
}
HEADS_OF_ALL_ROWS = {
    "returned": lambda h, keep: h,
    "plain mean": lambda h, keep: h.mean(1),
    "all but the last": lambda h, keep: h[:, :-1],
    "first feature": lambda h, keep: h[..., 0].sum(1),
    "mask added": lambda h, keep: (h + keep[..., None]).sum(1),
    "chosen by the data": lambda h, keep: h[arange(h.size(0)), h[..., 0].argmax(1)],
    "masked by the data": lambda h, keep: (h * (h[..., :1] > 0)).sum(1),
}
LAYERS, ALL_ATTENTIONS = ROWWISE | MIXING, ATTENTIONS | LEAKY_ATTENTIONS
ALL_HEADS = HEADS_OF_SOME_ROWS | HEADS_OF_ALL_ROWS


class Model(NamedTuple):
    """Each name is an attention or another layer."""

    layers: tuple[str, ...]
    head: str

    def run(self, h, w, keep):
        for name in self.layers:
            if name in LAYERS:
                h = LAYERS[name](h, w, keep)
                continue
            qkv = F.linear(h, torch.cat([w, w.T, w.flip(0)]))
            q, k, v = qkv.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            mixed = ALL_ATTENTIONS[name](q, k, v, keep).transpose(1, 2).flatten(2)
            h = h + F.linear(mixed, w, w[0])
        return ALL_HEADS[self.head](F.linear(h, w), keep)


def inputs(batch=3, length=10, width=16, grad=True, dtype=torch.float32):
    h, w = randn(batch, length, width, dtype=dtype), randn(width, width, dtype=dtype) / width**0.5
    return h.requires_grad_(grad), w.requires_grad_(grad)


def masks(batch=3, length=10):
    """Padding on the right, on the left and in holes, an empty entry, all empty, and none."""
    lengths = torch.linspace(length, 2, batch + 1, device=DEVICE)[1:, None]
    right = arange(length) < lengths
    one_empty = right & (arange(batch)[:, None] > 0)
    holes = coin(batch, length, heads=0.5)
    return [right, right.flip(1), holes, one_empty, right & False, right | True]
