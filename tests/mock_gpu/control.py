"""Watch and steer the mock GPU from a process that runs on it."""

import contextlib
import ctypes
import functools
import os
import re
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

# The devices of the default `--cards`.
H100, SECOND_H100, B200, T4 = (torch.device("cuda", index) for index in range(4))


class Activity(NamedTuple):
    kind: str  # "ours", another's "kernel", "copy", "graph", or the host's "wait"
    name: str
    device: int
    stream: int
    programs: int  # or a graph's nodes


@functools.cache
def _driver():
    driver = ctypes.CDLL(os.environ["LD_PRELOAD"])
    driver.mock_take_log.restype = ctypes.c_char_p
    return driver


@contextlib.contextmanager
def _set(name, value):
    kind = ctypes.c_double if isinstance(value, float) else ctypes.c_int
    variable = kind.in_dll(_driver(), f"mock_{name}")
    before, variable.value = variable.value, value
    try:
        yield
    finally:
        variable.value = before


def activity(function, *args, **kwargs):
    """All that the call asks of a GPU, in order."""
    _driver().mock_take_log()
    with _set("is_logging", 1):
        function(*args, **kwargs)
    rows = (line.split("\t") for line in _driver().mock_take_log().decode().splitlines())
    return [Activity(kind, name, *map(int, numbers)) for kind, name, *numbers in rows]


def kinds(function, *args, **kwargs):
    return [each.kind for each in activity(function, *args, **kwargs)]


def slow_kernels():
    """Ours lose every timing. By default they win."""
    return _set("our_cost", 1000.0)


def costly_programs():
    """Of our kernels, the one with the fewest programs wins."""
    return _set("cost_per_program", 1.0)


def reading_true():
    """Every boolean that the host reads is true."""
    return _set("byte_read", 1)


def peak_bytes(function, *args):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function(*args)
    return torch.cuda.max_memory_allocated() - before


def empty(*shape, dtype=torch.bfloat16, grad=False, device="cuda"):
    return torch.empty(shape, dtype=dtype, device=device, requires_grad=grad)


def compare_only_layouts():
    """So that tests of values can run here, for their host code and their goldens."""

    def layouts(tree):
        tensors = (x for x in tree_leaves(tree) if isinstance(x, torch.Tensor))
        return [(x.shape, x.dtype, x.device) for x in tensors]

    def assert_close(found, wanted, **_):
        assert layouts(found) == layouts(wanted)

    torch.testing.assert_close = assert_close


class Compiler:
    """Triton stops after its front end, which finds our errors in a tenth of the time, unless a
    test needs a kernel's resources or its code."""

    is_whole = False

    @classmethod
    @functools.cache
    def shorten(cls):
        from triton.backends.nvidia.compiler import CUDABackend

        add_stages, identity = CUDABackend.add_stages, CUDABackend.hash

        def no_binary(module, metadata):
            sizes = ("shared", "tmem_size", "global_scratch_size", "profile_scratch_size")
            metadata.update(dict.fromkeys(sizes, 0), tensordesc_meta=None)
            metadata.update(global_scratch_align=1, profile_scratch_align=1)
            metadata["name"] = re.search(r"public @(\w+)", str(module))[1]
            return b"\0"

        def add_fewer_stages(backend, stages, *args, **kwargs):
            add_stages(backend, stages, *args, **kwargs)
            if not cls.is_whole:
                del stages["ttgir"], stages["llir"], stages["ptx"]
                stages["cubin"] = no_binary

        CUDABackend.add_stages = add_fewer_stages
        CUDABackend.hash = lambda backend: f"{identity(backend)}-{cls.is_whole}"
