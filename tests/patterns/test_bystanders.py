"""PyTorch's own samples of its ops and modules, which have no attention and must not change.

Each is compiled twice: alone, when its graph must reach Inductor as it came, and beside a site,
when the graph is read and rewritten around it. TILES_SAMPLES=all takes every op and module.
"""

import copy
import functools
import itertools
import os

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.helpers import DEVICE, qkv
from tests.patterns.harness import rewritten

pytestmark = pytest.mark.once
EVERY = 1 if os.environ.get("TILES_SAMPLES") == "all" else 20
SAMPLES = 2  # of each


def results(function, args):
    torch.manual_seed(0)
    torch.compiler.reset()
    args = tree_map_only(torch.Tensor, torch.clone, args)
    return [x for x in tree_leaves([function(*args), args]) if isinstance(x, torch.Tensor)]


def assert_unharmed(make_call, inputs):
    """Whether the sample could be tried: Dynamo alone has to get it right."""
    site = qkv(4, 4, 8, (1, 1))

    def alone(call, args, kwargs, *_):
        return call(*args, **kwargs)

    def beside_a_site(call, args, kwargs, q, k, v):
        return call(*args, **kwargs), (q @ k.mT).softmax(-1) @ v

    def check(compile_, function):
        found, wanted = (
            results(functools.partial(f, make_call()), [*inputs, *site])
            for f in (compile_(function), function)
        )
        torch.testing.assert_close(found, wanted, equal_nan=True)

    for function in (alone, beside_a_site):
        try:
            check(lambda f: rewritten(f, "auto")[0], function)
        except Exception as error:
            try:
                check(functools.partial(torch.compile, backend="eager"), function)
            except Exception:
                return False
            raise error
    return True


def run_all(cases):
    tried, failures = [], []
    for name, make_call, inputs in cases:
        try:
            tried.append(assert_unharmed(make_call, inputs))
        except Exception as error:
            failures.append(f"{name}: {error!r:.300}")
            print(failures[-1], flush=True)
    print(f"{sum(tried)} of {len(tried) + len(failures)} samples compared")
    assert not failures, "\n".join(failures)
    assert sum(tried) > 0.8 * len(tried)


@pytest.mark.timeout(0)
def test_ops():
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    def cases():
        for op in op_db[::EVERY]:
            # The results of `empty` and its kin are whatever was in memory.
            if op.supports_dtype(torch.float32, DEVICE) and not op.has_nondeterministic_output:
                samples = itertools.islice(op.sample_inputs(DEVICE, torch.float32), SAMPLES)
                for sample, call in zip(samples, (op.op, op.inplace_variant or op.op)):
                    inputs = (sample.input, *sample.args), sample.kwargs
                    yield op.full_name, lambda call=call: call, inputs

    run_all(cases())


@pytest.mark.timeout(0)
def test_modules():
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_modules import module_db

    def cases():
        for info, training in itertools.product(module_db[::EVERY], (False, True)):
            options = dict(device=DEVICE, dtype=torch.float32, requires_grad=False)
            for sample in info.module_inputs_func(info, training=training, **options)[:1]:
                built, called = sample.constructor_input, sample.forward_input
                module = info.module_cls(*built.args, **built.kwargs).to(DEVICE).train(training)
                yield (
                    info.name,
                    functools.partial(copy.deepcopy, module),
                    (called.args, called.kwargs),
                )

    run_all(cases())
