"""The text of a score program, which exported models store."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import qkv
from torch_tiles.score.describe import describe
from torch_tiles.score.program import parse

# Stored by version 1. It must keep opening, with this meaning.
VERSION_1 = (
    "tiles-score 1; k i64; q i64; size i64 0; add i64 %1 %2; le bool %0 %3; score f32; "
    "const f32 0.125; mul f32 %5 %6; tanh f32 %7; h i64; const i64 7; lag i64 %10; "
    "table f16 0 %9 %11; cast f32 %12; add f32 %8 %13; narrow f32 f16 %14; const f32 -inf; "
    "where f32 %4 %15 %16; b i64; load f32 1 %18; return nan %17 %19"
)


def test_version_1_opens_and_round_trips():
    program = parse(VERSION_1)
    assert (
        describe(program.score)
        == "where(k <= q + n0, tanh(score * 0.125) + t0[h, k - q + 7], -inf)"
    )
    assert (describe(program.weight), program.nan_rows) == ("t1[b]", True)
    assert program.text == VERSION_1


@pytest.mark.parametrize(
    "text, cause",
    [
        ("tiles-score 2; score f32; return nan %0", "this release reads"),
        ("tiles-score 1; score f32; system f32 %0; return nan %1", "no such operation"),
        ("tiles-score 1; const f32 __import__('os'); return nan %0", "could not convert"),
        ("tiles-score 1; score f32; exp f32 %1; return nan %1", "unknown '%1'"),
        ("tiles-score 1; score f32; q i64; add f32 %0 %1; return nan %2", "add does not take"),
        ("tiles-score 1; score f32; load f32 -1; return nan %1", "no such operation"),
        ("tiles-score 1; score f32; exp f32 %0", "expected a return"),
        (
            "tiles-score 1; score f32; "
            + "".join(f"exp f32 %{i}; " for i in range(300))
            + "return nan %300",
            "deeper",
        ),
    ],
    ids=range(8),
)
def test_malformed_text_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse(text)


@pytest.mark.once
@settings(max_examples=1500, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.integers(0, 90), st.sampled_from(VERSION_1.split(" ")) | st.text(max_size=3)),
        max_size=3,
    )
)
def test_damaged_text_is_refused_or_well_formed(edits):
    words = VERSION_1.split(" ")
    for place, word in edits:
        words[place % len(words)] = word
    program = None
    with contextlib.suppress(ValueError):
        program = parse(" ".join(words))
    assert program is None or parse(program.text) == program


def test_a_program_must_suit_its_captures():
    with pytest.raises(ValueError, match="reads size 0 of 0 given"):
        torch.ops.tiles.scored_attention(*qkv(), VERSION_1, [], [], None, None, False, False)
