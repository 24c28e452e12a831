"""Run a command on mock GPUs: `python -m tests.mock_gpu [--cards 90,75] COMMAND ...`.

It gets real CUDA tensors, streams and graphs, Inductor's launchers and Triton's compiler. No kernel
runs, so every value that the host reads is zero, and every time is made up.
"""

import argparse
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
CAPABILITIES = {"75", "80", "86", "89", "90", "100", "120"}  # those of `driver.c`
CUDA_FUNCTION = r"\b(?:__cuda|cuda[A-Z]|cublas|cu(?!File)[A-Z])\w+"
# These are looked up by name, so no library lists them.
LOOKED_UP = {"cuCtxSetCurrent", "cuDevicePrimaryCtxRetain", "cuFuncSetAttribute", "cuModuleUnload"}


def package_folder(name):
    return Path(importlib.util.find_spec(name).origin).parent


def functions_in(*command):
    return set(re.findall(CUDA_FUNCTION, subprocess.check_output(command, text=True)))


def build(folder):
    torch, triton = package_folder("torch"), package_folder("triton") / "backends" / "nvidia"
    headers = ["-I", torch.parent / "nvidia" / "cu13" / "include", "-idirafter", triton / "include"]
    driver, stubs, library = (folder / name for name in ("driver.o", "stubs.c", "libcuda.so.1"))
    subprocess.check_call(
        ["cc", "-O1", "-w", "-fPIC", "-c", HERE / "driver.c", "-o", driver, *headers]
    )
    callers = [
        torch / "lib" / f"lib{name}.so"
        for name in ("torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc")
    ]
    called = functions_in("nm", "-D", "--undefined-only", *callers) | LOOKED_UP
    called |= functions_in("cat", triton / "driver.c", triton / "driver.py")
    missing = called - functions_in("nm", "--defined-only", driver)
    stubs.write_text("".join(f"int {name}(void) {{ return 0; }}\n" for name in sorted(missing)))
    link = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-ldl", "-lpthread"]
    subprocess.check_call(["cc", driver, stubs, "-o", library, *link])
    (folder / "libcuda.so").symlink_to(library.name)
    return library


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.mock_gpu", description=__doc__)
    parser.add_argument("--cards", default="90,90,100,75", help="each device's compute capability")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not options.command or not set(options.cards.split(",")) <= CAPABILITIES:
        parser.error(f"it takes a command, and cards among {sorted(CAPABILITIES, key=int)}")
    with tempfile.TemporaryDirectory() as folder:
        environment = {
            "MOCK_GPUS": options.cards,
            "LD_PRELOAD": str(build(Path(folder))),
            "TRITON_LIBCUDA_PATH": folder,
            # Made-up timings must reach no real cache.
            "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
            "TRITON_CACHE_DIR": f"{folder}/triton",
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",  # there is no mock of cuDNN
        }
        return subprocess.call(options.command, env=os.environ | environment)


if __name__ == "__main__":
    sys.exit(main())
