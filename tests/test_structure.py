"""Imports go one way, private names of torch stay in one place, and a class's name is its own."""

import ast
import collections
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
ABOVE_TILES = ("torch_tiles.triton_host", "torch_tiles.cpu", "torch_tiles.ops")
# What each part may not import.
FORBIDDEN = {
    "torch_tiles": ("inductor_ext", "torch._inductor", "benchmarks", "tests"),
    "torch_tiles/ops": ("torch_tiles.distributed", "torch_tiles.transformers"),
    "torch_tiles/score": ("triton", "torch_tiles.triton_device", *ABOVE_TILES),
    "torch_tiles/triton_device": ABOVE_TILES,
    "torch_tiles/triton_host": ("torch_tiles.cpu", "torch_tiles.ops"),
    "torch_tiles/cpu": (
        "triton",
        "torch_tiles.triton_device",
        "torch_tiles.triton_host",
        "torch_tiles.ops",
    ),
    "torch_tiles/cpu/vector": ("numba", "torch_tiles.cpu.loops", "torch_tiles.cpu.programs"),
    "torch_tiles/cpu/programs": ("numba", "torch_tiles.cpu.loops"),
    "torch_tiles/portable": ("triton", "numba", "torch_tiles.triton_device", *ABOVE_TILES),
    "inductor_ext": ("benchmarks", "tests"),
    "inductor_ext/match": (
        "triton",
        "torch_tiles.triton_device",
        "torch_tiles.triton_host",
        "inductor_ext.rewrite",
        "inductor_ext.lowering",
    ),
    "inductor_ext/rewrite": ("triton", "inductor_ext.lowering", "inductor_ext.backend"),
    "inductor_ext/lowering": ("inductor_ext.match", "inductor_ext.rewrite", "inductor_ext.backend"),
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (f"{package}{alias.name}." for alias in node.names)


@pytest.mark.once
@pytest.mark.parametrize("part", FORBIDDEN)
def test_imports_go_one_way(part):
    forbidden = tuple(f"{name}." for name in FORBIDDEN[part])
    found = [(path.name, name) for path in (ROOT / part).rglob("*.py") for name in imports(path)]
    assert found and not [(file, name) for file, name in found if name.startswith(forbidden)]


@pytest.mark.once
@pytest.mark.parametrize("package", ["torch_tiles", "inductor_ext"])
def test_private_names_of_torch_and_triton_stay_in_compat(package):
    # The last three extend or stand in for internals, and the backend runs without them.
    exempt = {"compat", "compat.py", "distributed", "transformers", "testing"}
    private = re.compile(
        r'(?<!["`])\b(?:torch(?!\.ops)|triton|forward_ad)(?:\.\w+)*(?:\.| import )_[A-Za-z]\w*'
        r"|\._(?:schema|opname|erased|version)\b"
    )
    found = [
        (path.name, name)
        for path in (ROOT / package).rglob("*.py")
        if exempt.isdisjoint(path.relative_to(ROOT).parts)
        for name in private.findall(path.read_text())
    ]
    assert not found


@pytest.mark.once
def test_no_two_classes_share_a_name():
    sources = [*(ROOT / "torch_tiles").rglob("*.py"), *(ROOT / "inductor_ext").rglob("*.py")]
    names = collections.Counter(
        name for path in sources for name in re.findall(r"^class (\w+)", path.read_text(), re.M)
    )
    del names["Call"]  # the loader looks for it in each CPU loop's module
    assert [name for name, count in names.items() if count > 1] == []
