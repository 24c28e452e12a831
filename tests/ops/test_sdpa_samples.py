"""PyTorch's own samples for SDPA, read from the installed torch, through `attention`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import torch_tiles
from tests.helpers import DEVICE, DTYPES, assert_accurate


def reference(query, key, value, attn_mask=None, **options):
    mask = attn_mask if attn_mask is None else attn_mask.to(query.dtype)
    return F.scaled_dot_product_attention(query, key, value, mask, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_opinfo_samples(dtype):
    with torch.backends.__allow_nonbracketed_mutation():  # which importing them turns off
        from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")
    samples = list(info.sample_inputs(DEVICE, dtype, requires_grad=True))
    assert len(samples) >= 18
    for sample in samples:
        # Dropout has its own stream and its own tests.
        options = sample.kwargs | {"dropout_p": 0.0}
        assert_accurate(
            partial(torch_tiles.attention, **options),
            partial(reference, **options),
            sample.input,
            *sample.args,
        )
