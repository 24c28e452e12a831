"""From LLVM source to machine code, which is kept on disk and loaded without Numba."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import torch

from torch_tiles.cpu.processor import Processor, host
from torch_tiles.revision import digest_of
from torch_tiles.score.operations import OPERATIONS

_PACKAGE = Path(__file__).parent
_CHECKSUM_BYTES = 32


@functools.cache
def torch_library() -> ctypes.CDLL:
    """It has PyTorch's thread pool, and the vector maths that eager uses."""
    files = (Path(torch.__file__).parent / "lib").glob("*torch_cpu.*")
    return ctypes.CDLL(str(next(f for f in files if f.suffix in (".so", ".dylib", ".dll"))))


@functools.cache
def vector_function(name: str, dtype: torch.dtype, lanes: int) -> str | None:
    """The symbol of a function of whole vectors, if this build of PyTorch exports one."""
    symbol = f"Sleef_{name}{'f' if dtype == torch.float32 else 'd'}{lanes}_u10"
    if name == "asinh" or not hasattr(
        torch_library(), symbol
    ):  # that one overflows; eager shuns it
        return None
    llvm.add_symbol(symbol, ctypes.cast(torch_library()[symbol], ctypes.c_void_p).value)
    return symbol


def _target_machine(processor: Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{name}" for name in sorted(processor.features))
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(features=features, opt=2, jit=True)


def machine_code(source: str, exported: Collection[str], processor: Processor) -> bytes:
    """An object file with the exported functions."""
    machine, module = _target_machine(processor), llvm.parse_assembly(source)
    module.triple, module.data_layout = processor.triple, str(machine.target_data)
    for item in (*module.functions, *module.global_variables):
        if not item.is_declaration and item.name not in exported and item.linkage.name != "private":
            item.linkage = "internal"
    module.verify()
    # The source is vectorised and unrolled already.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


@functools.cache
def _environment() -> str:
    """All that machine code depends on, besides what it was asked to be."""
    functions = [
        vector_function(name, dtype, host().lanes(dtype))
        for name in OPERATIONS
        for dtype in (torch.float32, torch.float64)
    ]
    sources = [digest_of(_PACKAGE / name) for name in ("loops", "programs", "vector", "../score")]
    sources += [(_PACKAGE / name).read_text() for name in ("loader.py", "processor.py")]
    return repr((sources, host().triple, sorted(host().features), llvmlite.__version__, functions))


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("TORCH_TILES_CACHE_DIR") or Path(caches, "torch_tiles"))


def _cached(identity: str, build: Callable[[], bytes]) -> bytes:
    """A cache that can't be read, written or trusted only costs the time to build."""
    key = hashlib.sha256((identity + _environment()).encode())
    path = cache_folder() / key.hexdigest()

    def checksum(code: bytes) -> bytes:
        return hashlib.sha256(key.digest() + code).digest()

    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_CHECKSUM_BYTES] == checksum(stored[_CHECKSUM_BYTES:]):
            return stored[_CHECKSUM_BYTES:]
    code = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            Path(folder, path.name).write_bytes(checksum(code) + code)
            Path(folder, path.name).replace(path)
    return code


class Code:
    """Loaded functions, by name. Their addresses last as long as this object."""

    def __init__(self, identity: str, names: Collection[str], source: Callable[[], str]) -> None:
        code = _cached(identity, lambda: machine_code(source(), names, host()))
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(host()))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.addresses: dict[str, int] = {n: self._engine.get_function_address(n) for n in names}
