"""PyTorch's own samples for SDPA, read from the installed torch, through `attention`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import torch_tiles
from tests.helpers import DEVICE, assert_accurate


def reference(query, key, value, attn_mask=None, **options):
    mask = attn_mask if attn_mask is None else attn_mask.to(query.dtype)
    return F.scaled_dot_product_attention(query, key, value, mask, **options)


def samples(dtype):
    """Each one's tensors and options. Dropout has its own stream and its own tests."""
    with torch.backends.__allow_nonbracketed_mutation():  # which importing them turns off
        from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")
    found = list(info.sample_inputs(DEVICE, dtype, requires_grad=True))
    assert len(found) >= 18
    return [((x.input, *x.args), x.kwargs | {"dropout_p": 0.0}) for x in found]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_each_sample(dtype):
    for args, options in samples(dtype):
        assert_accurate(
            partial(torch_tiles.attention, **options), partial(reference, **options), *args
        )


def test_all_samples_in_float32():
    """Together: in one sample, the rounding of a few scores near 100 sets eager's error by luck,
    and PyTorch's own two CPU backends often break the rule against each other."""
    tensors, options = zip(*samples(torch.float32))
    parts = list(zip(*tensors))  # all queries, all keys, all values

    def run_all(function, *joined):
        inputs = [
            [x.view(like.shape) for x, like in zip(whole.split([t.numel() for t in part]), part)]
            for whole, part in zip(joined, parts)
        ]
        return torch.cat([function(*args, **o).flatten() for *args, o in zip(*inputs, options)])

    joined = [torch.cat([t.detach().flatten() for t in part]).requires_grad_() for part in parts]
    assert_accurate(partial(run_all, torch_tiles.attention), partial(run_all, reference), *joined)
