"""The kernels' cache on disk, forked workers, and other processors."""

import os
import subprocess
import sys

import pytest
import torch

from tests.helpers import TRITON

pytestmark = pytest.mark.skipif(TRITON, reason="the CPU route")
SOFTMAX = """
import sys, torch, torch_tiles
x = torch.randn(5, 40)
assert torch.allclose(torch_tiles.softmax(x), x.softmax(-1))
print("numba" in sys.modules)
"""


def run(script, **environment):
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, env=os.environ | environment, text=True, timeout=600)


def test_the_cache_spares_numba_and_is_mended_when_corrupt(tmp_path):
    def compiles():
        return run(SOFTMAX, TORCH_TILES_CACHE_DIR=str(tmp_path)).strip() == "True"

    assert compiles() and not compiles()
    first, second = tmp_path.iterdir()
    first.write_bytes(second.read_bytes())
    second.write_bytes(second.read_bytes()[:-9])
    assert compiles() and not compiles()


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert run(SOFTMAX, TORCH_TILES_CACHE_DIR=str(tmp_path / "file" / "cache")).strip() == "True"


def test_a_forked_worker_gets_the_parents_bits():
    script = """
import os, torch, torch_tiles
torch.set_num_threads(2)
x = torch.randn(1, 2, 100, 32)
wanted = torch_tiles.attention(x, x, x).tolist()
if os.fork() == 0:
    os._exit(torch_tiles.attention(x, x, x).tolist() != wanted)
print(os.wait()[1])
"""
    assert run(script).strip() == "0"


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="nothing to cap")
def test_capped_to_avx2():
    script = """
import pytest, sys
from torch_tiles.cpu.processor import host
assert host().register_tile == (6, 2) and not host().has_bfloat16_dot
chosen = "kernels and (values_and_gradients or plane_vec or decoding_splits or options) and not 16"
files = "tests/ops/test_attention.py", "tests/ops/test_matmul.py"
sys.exit(pytest.main(["-q", *files, "-k", chosen]))
"""
    assert "passed" in run(script, ATEN_CPU_CAPABILITY="avx2")


def test_every_kernel_compiles_for_aarch64():
    script = """
import torch
from llvmlite import ir
from torch_tiles.cpu import launch, loader, processor
from torch_tiles.cpu.programs import compiled, frame, source
from torch_tiles.cpu.vector import memory, products, values
from torch_tiles.score import expr as E, variants
from torch_tiles.score.program import Program

arm = processor.Processor("aarch64-unknown-linux-gnu", frozenset({"neon"}))
processor.host = lambda: arm

def check(text, names, cpu=arm):
    code = loader.machine_code(text, names, cpu)
    assert int.from_bytes(code[18:20], "little") == 183  # the ELF header's number for AArch64

half = torch.float16
for kernel in ("attention", "attention_backward", "decoding", "divide_rows"):
    check(launch.source_of(kernel, half), ["task"])
for kernel in ("matmul", "plane_vec", "softmax"):
    check(launch.source_of(kernel, half, half), ["task"])
check(launch.source_of("tile_states"), ["task"])

mask = E.load(0, [E.Q, E.K], torch.bool)
program = Program(variants.hide(variants.softcapped(E.score(), 1, 9), mask))
parts = compiled.parts_for("attention_backward", program, ())
text = source.source(parts, frame.WordCounts(0, 0, (2,)), torch.float32, E.Q, arm)
check(text, [word.name for word, _ in parts])

# Numba also compiles for the processor at hand, so Arm's own dot product is checked without it.
dotting = arm._replace(features=frozenset({"neon", "bf16"}))
kind = ir.FunctionType(ir.VoidType(), [memory.POINTER, values.I64])
function = ir.Function(ir.Module(), kind, "task")
with values.printing(builder := ir.IRBuilder(function.append_basic_block()), dotting):
    c = memory.Pointer(function.args[0], torch.float32)
    n = values.Vector(function.args[1], torch.int64)
    pairs = c.view(products.operand_dtype(torch.bfloat16))
    products.product(c, n, pairs, n, n, pairs, n, n, n, n, n > 9, c)
    builder.ret_void()
assert "bfdot" in str(function)
check(str(function.module), ["task"], dotting)
"""
    run(script)
