"""Making torch's C++ accept fake "cuda" tensors, for the length of a compilation."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from gpuemu_device.cache import cached
from gpuemu_device.recording import unsupported
from gpuemu_device.torch_cuda.storage import unobserved

_SOURCE = Path(__file__).with_suffix(".cpp")
_TORCH = Path(torch.__file__).parent


@contextmanager
def accelerator_present() -> Iterator[None]:
    """It is the whole process's, so hold Dynamo's lock, and do not nest."""
    if getattr(torch._C, "_cuda_getDeviceCount", int)():
        yield  # a real GPU serves, and other threads may be using it
        return
    library = _library()
    library.gpuemu_install()
    try:
        yield
    finally:
        library.gpuemu_remove()


@functools.cache
def _library() -> ctypes.CDLL:
    _count_real_devices()
    identity = _SOURCE.read_text(), torch.__version__, torch.version.git_version, str(_TORCH)
    code = cached(repr((identity, platform.machine(), platform.libc_ver())), _build)
    descriptor = os.memfd_create("gpuemu_accelerator")
    with open(descriptor, "wb", closefd=False) as file:  # left open: the loader knows libraries by path
        file.write(code)
    return ctypes.CDLL(f"/proc/self/fd/{descriptor}")


def _count_real_devices() -> None:
    """The first backward pass starts a thread for each device, after which a forked child can run none."""
    with unobserved(), torch._C._DisableTorchDispatch(), torch.inference_mode(False), torch.enable_grad():
        torch.zeros((), device="cpu", requires_grad=True).neg().backward()


def _build() -> bytes:
    if shutil.which("g++") is None:
        raise unsupported("torch.compile needs g++ under emulation; on Debian: apt-get install g++")
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "accelerator.so")
        command = ["g++", "-std=c++20", "-fPIC", "-shared", abi, f"-I{_TORCH / 'include'}", str(_SOURCE)]
        command += [f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-o", str(library)]
        built = subprocess.run(command, capture_output=True, text=True)
        if built.returncode:
            raise unsupported(
                f"torch.compile cannot be emulated: g++ failed on the headers of torch {torch.__version__}:\n"
                f"{built.stderr[:2000]}"
            )
        return library.read_bytes()
