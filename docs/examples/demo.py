"""Compile pretrained GPT-2; print the report, the difference from eager, and the speed-up."""

import torch
from torch.utils.benchmark import Timer
from transformers import AutoModel

import inductor_ext

device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModel.from_pretrained("openai-community/gpt2", attn_implementation="eager").to(device)
padding = torch.arange(1024, device=device) >= torch.tensor([[0], [300]], device=device)
tokens = torch.randint(50000, (2, 1024), device=device)
inputs = dict(input_ids=tokens, attention_mask=padding.long(), use_cache=False)

with torch.no_grad():
    report = inductor_ext.explain(model)(**inputs)
    print(report, "\nThe tiles of the left-padded sequence:", report.sites[0].tile_map(1), sep="\n")

    compiled = torch.compile(model, backend="tiles")
    wanted, found = (f(**inputs).last_hidden_state for f in (model, compiled))
    difference = (found - wanted).abs().max() / wanted.abs().max()
    print(f"\nLargest difference from eager: {difference:.1e} of the largest value")

    eager, ours = (
        Timer("f(**inputs)", globals=dict(f=f, inputs=inputs), num_threads=torch.get_num_threads())
        .timeit(3)
        .mean
        for f in (model, compiled)
    )
    print(f"Eager {eager * 1e3:.0f} ms, tiles {ours * 1e3:.0f} ms: {eager / ours:.2f}x")
