"""Compare our templates with FlexAttention's by their H100 machine code. Needs no GPU."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Iterator

import torch
from tabulate import tabulate

from benchmarks import attention_cases
from inductor_ext.testing import targets

VARIANTS = ("causal", "window", "padded", "softcap", "alibi", "t5")


def loops(sass: str) -> Iterator[list[str]]:
    """The instructions from each backward branch's target to the branch."""
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)}
    for end, text in code.items():
        if branch := re.search(r"BRA.*0x([0-9a-f]+)", text):
            yield [line for at, line in code.items() if int(branch[1], 16) <= at <= end]


def instructions_per_score(kernel: targets.Compiled) -> float:
    """In the loop over full tiles, which is the shortest that multiplies."""
    multiplying = (x for x in loops(targets.dump(kernel.binary, "-sass")) if "HGMMA" in str(x))
    loop = min((x for x in multiplying if "MUFU.EX2" in str(x)), key=len)
    # Each score adds one comparison to its row's maximum, and each row a few more.
    return len(loop) / 2 ** int(math.log2(sum("FMNMX" in line for line in loop)))


def main() -> None:
    warnings.simplefilter("ignore")
    rows = []
    for variant in VARIANTS:
        data = attention_cases.data_for(variant, 4, 16, 4096)
        for size in (64, 128):
            x = torch.empty(4, 16, 4096, size, dtype=torch.bfloat16)
            row = [variant, size]
            for spelling in (attention_cases.by_hand, attention_cases.by_flex):
                kernel = targets.compile_templates("sm90", spelling(variant), x, x, x, data)[-1]
                row += [
                    instructions_per_score(kernel),
                    f"{kernel.registers}, {kernel.spilled_bytes}",
                ]
            rows.append(row)
    columns = ("instructions a score", "registers, spilled bytes")
    print(
        tabulate(
            rows, ["variant", "head", *columns, *(f"flex: {c}" for c in columns)], "github", ".1f"
        )
    )


if __name__ == "__main__":
    main()
