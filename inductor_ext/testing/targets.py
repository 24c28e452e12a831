"""Compile kernels and templates for a GPU that isn't there, and read what the compiler made."""

from __future__ import annotations

import contextlib
import re
import subprocess
import tempfile
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from inductor_ext.compat.inductor import kernels_in
from torch_tiles.triton_host import eager, target
from torch_tiles.triton_host.target import Target

TARGETS = {
    "sm80": Target("sm80", 163 << 10, 108),
    "sm86": Target("sm86", 99 << 10, 82),
    "sm90": Target("sm90", 227 << 10, 132),
    "sm100": Target("sm100", 227 << 10, 148),
    "sm120": Target("sm120", 99 << 10, 170),
    "gfx942": Target("gfx942", 64 << 10, 304),
}


class StandInDriver:
    def __init__(self, arch: str) -> None:
        self.arch = arch

    def get_current_target(self) -> GPUTarget:
        if self.arch.startswith("sm"):
            return GPUTarget("cuda", int(self.arch[2:]), 32)
        return GPUTarget("hip", self.arch, 64)

    def get_current_device(self) -> str:
        return self.arch  # Triton keeps compiled kernels by device

    def get_current_stream(self, device: str) -> int:
        return 0


class Compiled(NamedTuple):
    name: str
    shared_bytes: int
    tensor_memory_columns: int  # a B200 has 512
    threads: int
    registers: int
    spilled_bytes: int
    assembly: str
    binary: bytes  # empty for AMD


def dump(cubin: bytes, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        return subprocess.check_output([tool, option, file.name], text=True)


def _inspect(kernel: Any) -> Compiled:
    if "cubin" in kernel.asm:
        usage = dump(kernel.asm["cubin"], "-res-usage")
        assembly, patterns = kernel.asm["ptx"], (r"REG:(\d+)", r"STACK:(\d+)")
    else:
        assembly = usage = kernel.asm["amdgcn"]
        patterns = (r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)")
    registers, spilled = (int(re.findall(pattern, usage)[0]) for pattern in patterns)
    return Compiled(
        kernel.name,
        kernel.metadata.shared,
        getattr(kernel.metadata, "tmem_size", None) or 0,
        kernel.metadata.num_warps * kernel.metadata.warp_size,
        registers,
        spilled,
        assembly,
        kernel.asm.get("cubin", b""),
    )


@contextlib.contextmanager
def _standing_in(arch: str, device_type: str) -> Iterator[None]:
    with (
        mock.patch.dict(target.overrides, {device_type: TARGETS[arch]}),
        mock.patch.object(triton.runtime.driver, "_active", StandInDriver(arch)),
    ):
        yield


def compile_kernels(arch: str, function: Callable[[], Any]) -> list[Compiled]:
    """Compile, and don't run, each kernel that `function` launches on CPU tensors."""
    found = []

    def compile_only(kernel: eager.Kernel, tensors: Any, stream: None) -> None:
        args = kernel.arguments(tensors)
        found.append(_inspect(kernel.function.warmup(*args, grid=(1,), **kernel.options)))

    with _standing_in(arch, "cpu"), mock.patch.object(eager.Kernel, "__call__", compile_only):
        function()
    return found


class _Generated(BaseException):
    """Carries the generated module out of the compiler, past its handlers."""


def compile_templates(
    arch: str, function: Callable[..., Any], *examples: torch.Tensor, **options: Any
) -> list[Compiled]:
    """Compile `function` with our backend, for GPU tensors like `examples`; then its templates."""
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import config
    from torch._inductor.graph import GraphLowering
    from torch._inductor.runtime import triton_helpers
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    card = types.SimpleNamespace(
        name=arch, major=9, minor=0, gcnArchName="", warp_size=32, total_memory=80 << 30,
        multi_processor_count=TARGETS[arch].processors, regs_per_multiprocessor=1 << 16,
        max_threads_per_multi_processor=2048, max_threads_per_block=1024, L2_cache_size=50 << 20,
        shared_memory_per_block=48 << 10, shared_memory_per_block_optin=TARGETS[arch].shared_bytes,
        shared_memory_per_multiprocessor=TARGETS[arch].shared_bytes,
    )  # fmt: skip

    def stop(graph: Any) -> None:
        raise _Generated(graph.codegen()[0].value)

    stand_ins = [
        (torch.cuda, "get_device_properties", lambda *_: card),
        (CudaInterface, "get_device_properties", lambda *_: card),
        (CudaInterface.Worker, "get_device_properties", lambda *_: card),
        (CudaInterface, "is_bf16_supported", lambda *_, **__: True),
        (torch._inductor.scheduler, "has_triton", lambda: True),
        (triton_helpers, "set_driver_to_gpu", lambda: None),
        (GraphLowering, "compile_to_module", stop),
    ]
    with _standing_in(arch, "cuda"), contextlib.ExitStack() as stack:
        for stand_in in stand_ins:
            stack.enter_context(mock.patch.object(*stand_in))
        stack.enter_context(config.patch(force_disable_caches=True))
        stack.enter_context(config.patch(joint_graph_constant_folding=False))
        with FakeTensorMode(shape_env=ShapeEnv()):
            args = [
                torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda:0")
                for x in examples
            ]
        torch.compiler.reset()
        try:
            torch.compile(
                function,
                backend="tiles",
                fullgraph=True,
                options={"tiles.kernels": "triton"},
                **options,
            )(*args)
        except _Generated as generated:
            kernels = dict(kernels_in(generated.args[0]))
        return [
            _compile_template(kernel, arch) for name, kernel in kernels.items() if "_tem_" in name
        ]


def _compile_template(kernel: Any, arch: str) -> Compiled:
    meta, (config,) = kernel.triton_meta, kernel.configs
    source = triton.compiler.ASTSource(
        kernel.fn, meta["signature"], meta["constants"], meta["configs"][0]
    )
    options = {
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
        "enable_fp_fusion": True,
    }
    return _inspect(triton.compile(source, StandInDriver(arch).get_current_target(), options))
