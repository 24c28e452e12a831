"""Which rows are computed, piece by piece, and that the results stay eager's."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.helpers import DEVICE, INTERPRETING, arange, observe, randn
from tests.padding import pieces
from tests.padding.harness import assert_matches, rewritten, rows_multiplied
from tests.padding.pieces import Model
from tests.patterns.harness import assert_same

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="too small to be packed on a GPU")
BATCH, LENGTH = 3, 10
ALL = BATCH * LENGTH
once = pytest.mark.once


def checked(function, padding="auto", reference=None, length=LENGTH):
    """The heights of its products under right padding, how many rows are real, and its site."""
    compiled, sites = rewritten(function, padding)
    (h, w), masks = pieces.inputs(BATCH, length), pieces.masks(BATCH, length)
    for keep in masks:
        assert_matches(compiled, reference or function, (h, w, keep))
    with rows_multiplied() as heights:
        compiled(h, w, masks[0])
    return heights, masks[0].sum().item(), *sites


# The interpreter is slow, and these differ most in the program that its kernel gets.
@pytest.mark.parametrize(
    "name", ["causal sdpa", "alibi in a window"] if INTERPRETING else pieces.ATTENTIONS
)
def test_padded_keys_are_not_computed(name):
    heights, real, _ = checked(Model((name, name), "first row").run)
    # Past the last attention, only the rows that the head reads are left.
    assert heights[-2:] == [BATCH, BATCH] and len(heights) == 5
    assert heights[:3] == [real] * 3


@once
@pytest.mark.parametrize("name", ["causal sdpa", "stored square", "our op"])
def test_a_tile_map_needs_no_rows(name):
    heights, real, _ = checked(Model((name,), "mean pooling").run, length=300)
    assert set(heights) == {real}


@once
@pytest.mark.parametrize("name", pieces.ROWWISE)
def test_a_rowwise_layer_runs_on_the_real_rows(name):
    heights, real, _ = checked(Model(("sdpa", name), "mean pooling").run)
    assert set(heights) == {real}


@once
@pytest.mark.parametrize("name", [*pieces.MIXING, *pieces.LEAKY_ATTENTIONS])
def test_what_mixes_rows_gets_all_that_it_reads(name):
    heights, real, _ = checked(Model(("sdpa", name, "sdpa"), "mean pooling").run)
    assert heights[0] > real and heights[-1] == real


@once
@pytest.mark.parametrize("name", pieces.HEADS_OF_SOME_ROWS)
def test_a_head_that_reads_some_rows(name):
    heights, _, _ = checked(Model(("finite fill",), name).run)
    assert heights[-1] < ALL


@once
@pytest.mark.parametrize("name", pieces.HEADS_OF_ALL_ROWS)
def test_a_head_that_reads_all_rows(name):
    heights, _, site = checked(Model(("sdpa",), name).run)
    assert set(heights) == {ALL} and not site.fused


@once
def test_a_learned_pooling_mask_gets_its_gradient():
    def pooled(h, w, keep, weights):
        return (Model(("sdpa",), "returned").run(h, w, keep) * weights[..., None]).sum(1)

    keep = pieces.masks()[0]
    args = (*pieces.inputs(), keep, keep.float().requires_grad_())
    assert_matches(rewritten(pooled)[0], pooled, args)


@once
def test_an_empty_entry_under_minus_infinity_is_nan_as_in_eager():
    model, args = Model(("minus infinity",), "mean pooling"), pieces.inputs(grad=False)
    one_empty = pieces.masks()[3]
    wanted = model.run(*args, one_empty)
    assert wanted[0].isnan().all()
    assert_same(rewritten(model.run)[0](*args, one_empty), wanted)


@once
@pytest.mark.parametrize("head", ["returned", "first row"])
def test_cross_attention_leaves_out_the_sources_padding(head):
    def translate(h, w, keep):
        source = Model(("finite fill",), "returned").run(h, w, keep)
        q, k = (F.linear(x, w).unflatten(-1, (2, -1)).transpose(1, 2) for x in (h[:, 3:], source))
        out = pieces.ATTENTIONS["finite fill"](q, k, k, keep).transpose(1, 2).flatten(2)
        return pieces.ALL_HEADS[head](out, keep)

    heights, real, _ = checked(translate)
    assert heights.count(real) == 4


@once
def test_a_mask_that_is_written_on_the_way_is_read_as_eager_reads_it():
    def f(h, w, keep):
        keep = keep.clone()
        h = Model(("sdpa",), "returned").run(h, w, keep.clone())
        keep[:, -1] = True
        return Model(("sdpa",), "mean pooling").run(h, w, keep)

    assert_matches(rewritten(f)[0], f, (*pieces.inputs(), pieces.masks()[0]))


@once
def test_dropout_drops_alike_in_both_directions():
    def f(h, w, keep):
        h = F.dropout(F.linear(h, w), 0.5)[:, None]
        out = F.scaled_dot_product_attention(h * 0, h * 0, h, keep[:, None, None], dropout_p=0.5)
        return pieces.mean_pooled(out[:, 0], keep)

    (compiled, sites), (h, w) = rewritten(f), pieces.inputs()
    total = compiled(h, w, pieces.masks()[0]).sum()
    # The result is linear in h, with the factors that were drawn.
    assert_same((torch.autograd.grad(total, h)[0] * h).sum(), total)
    assert sites[0].fused


@once
@pytest.mark.parametrize("name", ["causal sdpa", "causal, added"])
def test_skip_returns_zeros_and_keeps_the_loss(name):
    def with_loss(h, w, keep):
        logits = Model((name, "mlp"), "returned").run(h, w, keep)
        return logits, pieces.next_token_loss(logits, keep)

    def zeroed(h, w, keep):
        logits, loss = with_loss(h, w, keep)
        return logits.masked_fill(~keep[..., None], 0), loss

    heights, real, _ = checked(with_loss, "skip", zeroed)
    assert set(heights) == {real}


@once
def test_skip_leaves_an_input_and_the_results_of_a_broken_graph_alone():
    def f(h, w, keep):
        out = Model(("sdpa",), "returned").run(h, w, keep)
        torch._dynamo.graph_break()
        return out.mean(1), h

    *_, site = checked(f, "skip")
    assert site.reason == "the padded rows are passed on at a graph break"


@once
def test_the_report_says_what_keeps_the_rows():
    def checkpointed(*args):
        return checkpoint(Model(("sdpa",), "returned").run, *args, use_reentrant=False)[:, 0]

    functions = [Model(("sdpa",), head).run for head in ("returned", "plain mean")]
    returned, mixed, hidden = (checked(f)[-1].reason for f in [*functions, checkpointed])
    assert returned.startswith("the padded rows are returned") and '"skip"' in returned
    assert mixed.startswith("`mean` at pieces.py:") and "skip" not in mixed
    assert "checkpointed" in hidden


@once
def test_keep_and_document_masks_make_no_site():
    def documents(h, w, ids):
        x = F.linear(h, w)[:, None]
        same = ids[:, None, :, None] == ids[:, None, None]
        return F.scaled_dot_product_attention(x, x, x, same)[:, :, 0]

    assert checked(Model(("sdpa",), "first row").run, "keep")[0] == [ALL] * 3
    compiled, sites = rewritten(documents)
    args = randn(BATCH, LENGTH, 8), randn(8, 8), arange(ALL).view(BATCH, LENGTH) // 4
    assert_same(observe(compiled, args), observe(documents, args))
    assert not sites
