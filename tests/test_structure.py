"""Imports go one way."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
ABOVE_TILES = ("torch_tiles.kernels", "torch_tiles.cpu", "torch_tiles.ops")
# What each part may not import.
FORBIDDEN = {
    "torch_tiles": ("inductor_ext", "torch._inductor", "benchmarks", "tests"),
    "torch_tiles/ops": ("torch_tiles.distributed", "torch_tiles.transformers"),
    "torch_tiles/score": ("triton", "torch_tiles.tile", *ABOVE_TILES),
    "torch_tiles/tile": ABOVE_TILES,
    "torch_tiles/kernels": ("torch_tiles.cpu", "torch_tiles.ops"),
    "torch_tiles/cpu": ("triton", "torch_tiles.tile", "torch_tiles.kernels", "torch_tiles.ops"),
    "torch_tiles/cpu/vector": ("numba", "torch_tiles.cpu.loops", "torch_tiles.cpu.programs"),
    "torch_tiles/cpu/programs": ("numba", "torch_tiles.cpu.loops"),
    "torch_tiles/portable": ("triton", "numba", "torch_tiles.tile", *ABOVE_TILES),
    "inductor_ext": ("benchmarks", "tests"),
    "inductor_ext/match": (
        "triton",
        "torch_tiles.tile",
        "torch_tiles.kernels",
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
