"""`attn_implementation="tiles"` beside "eager", on every architecture that builds when tiny.

    python -m tests.ecosystem.sweep_transformers [architecture ...]

Each architecture is right, refused, wrong or not built. Padded rows are compared too, and an error
that is no clear refusal counts as wrong. It needs `fork`.
"""

import collections
import functools
import multiprocessing
import resource
import sys
import warnings
from unittest import mock

import torch
import transformers
from torch.utils._pytree import tree_leaves

import torch_tiles
from tests.ecosystem.tiny_models import CLASSES, build, configurations, inputs_for
from torch_tiles.transformers import attention as integration

SECONDS, BYTES = 40, 6 << 30


def forward(model, images, padding=None, **options):
    found = model(**inputs_for(model, images, padding), **options)
    if isinstance(found, dict) and not options:  # eager may return weights that no one asked for
        return [x for name, x in found.items() if not name.endswith("attentions")]
    return found


def generate(model, images, padding, **options):
    inputs = inputs_for(model, images, padding)
    inputs.pop("decoder_input_ids", None)
    return model.generate(
        **inputs, max_new_tokens=3, min_new_tokens=3, do_sample=False, disable_compile=True,
        output_logits=True, return_dict_in_generate=True, **options,
    ).logits  # fmt: skip


USES = {
    "unpadded": forward,
    "left": functools.partial(forward, padding="left"),
    "right": functools.partial(forward, padding="right"),
    "weights": functools.partial(forward, padding="right", output_attentions=True),
    "beams": functools.partial(generate, padding="left", num_beams=2),
    "static cache": functools.partial(generate, padding=None, cache_implementation="static"),
}


def results(use, model, images):
    return [x for x in tree_leaves(use(model, images)) if isinstance(x, torch.Tensor)]


def takes_images(model):
    """Tries with an image, then without. Raises if the model runs on neither."""
    try:
        assert results(forward, model, True)[0].isfinite().all()
    except Exception:
        assert results(forward, model, False)[0].isfinite().all(), "eager's result is not finite"
        return False
    return True


def assert_like_eager(found, wanted):
    assert len(found) == len(wanted), f"{len(found)} results, not {len(wanted)}"
    for ours, eager in zip(found, wanted):
        size = eager.double().nan_to_num(0, 0, 0).abs().max().item() if eager.numel() else 0
        assert ours.shape == eager.shape
        defined = ~eager.isnan()  # eager makes NaN of a row that is all -inf
        torch.testing.assert_close(ours[defined], eager[defined], rtol=0, atol=2e-4 * size)


def is_refusal(error):
    words = ("support", 'torch.compile(model, backend="tiles")')
    clear = all(word in str(error) for word in words)
    return clear and isinstance(error, ValueError | NotImplementedError)


def summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:170]}"


@torch.no_grad()
def judge(architecture, eager_ran=lambda: None):
    """The verdict, and a note on it."""
    failures = []
    for make_config in configurations(architecture):
        try:
            config = make_config()
            eager = build(architecture, config, "eager")
            images = takes_images(eager)
            break
        except Exception as error:
            failures.append(summary(error))
    else:
        return "not built", failures[1]
    wanted = {}
    for name, use in USES.items():
        try:
            wanted[name] = results(use, eager, images)
        except Exception:
            continue  # eager defines no result for this use
    eager_ran()
    refusals, ours = [], None
    with mock.patch.object(integration, "attention", wraps=integration.attention) as op:
        for name in wanted:
            try:
                ours = ours or build(architecture, config, "tiles")
                assert_like_eager(results(USES[name], ours, images), wanted[name])
            except Exception as error:
                if not is_refusal(error):
                    return "wrong", f"{name}: {summary(error)}"
                refusals.append(f"{name}: {summary(error)}")
    if refusals:
        return "refused", f"{len(refusals)} of {len(wanted)} uses, {refusals[0]}"
    return "right", f"{'our op' if op.called else 'its own attention'}, {len(wanted)} uses"


def judge_apart(architecture):
    """In a child with bounded memory and time."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def child():
        resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
        sender.send(judge(architecture, lambda: sender.send(("wrong", "died after eager ran"))))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    sender.close()
    verdict = "not built", "died"
    try:
        while True:
            verdict = receiver.recv()
    except EOFError:
        process.join()
    return verdict


def main(architectures):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    torch_tiles.register_with_transformers()
    judge("llama")  # the children inherit its imports and kernels
    counts = collections.Counter()
    for architecture in architectures:
        verdict, note = judge_apart(architecture)
        counts[verdict] += 1
        print(architecture, verdict, note, sep="\t", flush=True)
    totals = ", ".join(f"{counts[v]} {v}" for v in ("right", "refused", "wrong", "not built"))
    print(f"transformers {transformers.__version__}, torch {torch.__version__}: {totals}")
    return counts["wrong"] > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or sorted(CLASSES)))
