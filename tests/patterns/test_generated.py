"""Generated programs against eager: attention, near misses, and graphs with no attention.

Most go through the rewrite alone, so that many fit in a run. TILES_EXAMPLES sets how many there
are, and TILES_FIRST_SEED where they start, so that several runs can share the work.
"""

import collections
import copy
import os
import random
import re

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.helpers import TRITON
from tests.patterns.harness import TOLERANCE, rewritten
from tests.patterns.programs import generate

FIRST = int(os.environ.get("TILES_FIRST_SEED", 0))
COUNT = int(os.environ.get("TILES_EXAMPLES", 25 if TRITON else 200))
THROUGH_INDUCTOR = 50  # one in this many, at default options
LEAST_FUSED = 0.4  # of the programs that have a site and that eager accepts


def observe(function, args, overwrites):
    """All that a caller sees. It may write its tensors between the forward and the backward."""
    args = copy.deepcopy(args)
    outputs, tensors = tree_leaves(function(*args)), list(filter(torch.is_tensor, args))
    seen = {f"output {i}": x.detach().clone() for i, x in enumerate(outputs)}
    seen |= {f"input {i}": x.detach().clone() for i, x in enumerate(tensors)}
    strides = [[s for n, s in zip(x.shape, x.stride()) if n > 1] for x in outputs if x.numel()]
    seen["strides"] = torch.tensor(tree_leaves(strides))
    roots, leaves = ([x for x in xs if x.requires_grad] for xs in (outputs, tensors))
    if roots:
        generator = torch.Generator().manual_seed(1)
        upstream = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in roots]
        with torch.no_grad():
            for i in overwrites:
                tensors[i].zero_()
        found = torch.autograd.grad(roots, leaves, upstream, allow_unused=True)
        seen |= {f"gradient {i}": x for i, x in enumerate(found) if x is not None}
    return seen


def assert_same(found, wanted, program):
    assert found.keys() == wanted.keys(), "other gradients are None"
    # A gradient that passes through a cast is rounded by it.
    casts = [getattr(torch, name) for name in ("bfloat16", "half") if name in program.source]
    for name, want in wanted.items():
        dtypes = [want.dtype, program.coarsest, *casts * name.startswith("gradient")]
        tolerance = max(TOLERANCE[x] for x in dtypes) if want.is_floating_point() else 0
        largest = want.nan_to_num(0, 0, 0).abs().max().item() if tolerance and want.numel() else 0
        torch.testing.assert_close(
            found[name], want, rtol=tolerance, atol=tolerance * min(max(largest, 1), 10),
            equal_nan=True, msg=lambda text, name=name: f"{name}: {text}",
        )  # fmt: skip


def run(seed):
    """What became of the program. Raises if its result is not eager's."""
    program, rng = generate(seed), random.Random(-seed)
    function, args = program.function(), program.args
    frozen = [x.detach() if torch.is_tensor(x) else x for x in args]
    # Autograd refuses a program that overwrites what it saved.
    # It can't see a write through `.data`, after which eager's backward is that of no function.
    if re.search(r"( s = |scaled_dot_product).*\.data\.", program.source, re.DOTALL):
        args = frozen
    for inputs, overwrites in ((args, rng.sample(range(10), 3)), (args, []), (frozen, [])):
        try:
            wanted = observe(function, inputs, overwrites)
            break
        except (IndexError, RuntimeError):
            continue
    else:
        return "refused by eager"

    def check(compiled):
        torch.compiler.reset()
        assert_same(observe(compiled, inputs, overwrites), wanted, program)

    dynamic = rng.random() < 0.08 or None
    compiled, sites = rewritten(function, "triton" if TRITON else "auto", dynamic)
    ours, control = compiled, "eager"
    if seed % THROUGH_INDUCTOR == 0:
        ours, control = torch.compile(function, backend="tiles", dynamic=dynamic), "inductor"
    try:
        check(ours)
    except Exception as error:
        if control == "eager" and any(site.fused for site in sites):
            raise
        try:
            check(torch.compile(function, backend=control, dynamic=dynamic))
        except Exception:
            return "wrong without us too"
        raise error
    if ours is not compiled or not program.has_site:
        return "no site" if ours is compiled else "through Inductor"
    return "fused" if any(site.fused for site in sites) else "left alone"


@pytest.mark.timeout(0)
def test_generated_programs_match_eager():
    outcomes, failures = collections.Counter(), []
    for seed in range(FIRST, FIRST + COUNT):
        try:
            outcomes[run(seed)] += 1
        except Exception as error:
            failures.append(seed)
            print(f"seed {seed}: {error!r:.400}\n{generate(seed).source}", flush=True)
    print(dict(outcomes))
    assert not failures
    assert outcomes["fused"] >= LEAST_FUSED * (outcomes["fused"] + outcomes["left alone"])
    assert outcomes["refused by eager"] + outcomes["wrong without us too"] <= COUNT / 4
