"""torch's headers as an emulated extension sees them: a few patched, a few replaced, most precompiled."""

from __future__ import annotations

import functools
import re
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import torch

from gpuemu_core.sdk.basics import Unsupported
from gpuemu_cuda.builds import built, file_digest
from gpuemu_cuda.runtime.host_memory import COMPILE_FLAGS
from gpuemu_cuda.toolchain import OVERLAY, run_compiler, toolkit

NATIVE = Path(__file__).with_name("native")
TORCH = Path(torch.__file__).parent
PYTHON = Path(sysconfig.get_path("include", scheme="posix_prefix"))

_ALLOCATING = (
    r"(at::_ops::(?:new_)?empty(?:_memory_format|_like|_strided)?)::call",
    r"gpuemu::Allocating<\1>::call",
)
# Each pattern must occur. gpuemu/device.h says why this is the way.
_PATCHES = {
    "ATen/core/TensorBase.h": [
        (r"impl_->is_cuda\(\)", "gpuemu::on_device(*this)"),
        (r"impl_->is_cpu\(\)", r"!gpuemu::on_device(*this) && \g<0>"),
        (r"impl_->device\(\)", r"gpuemu::on_device(*this) ? gpuemu::the_gpu() : \g<0>"),
        (r"impl_->get_device\(\)", r"gpuemu::on_device(*this) ? 0 : \g<0>"),
    ],
    "ATen/core/TensorBody.h": [
        _ALLOCATING,
        (r"(at::_ops::(?:to_dtype_layout|to_device|to_other|type_as))::call", r"gpuemu::Moving<\1>::call"),
        (r"dispatchKeyToBackend\(legacyExtractDispatchKey", r"is_cuda() ? c10::Backend::CUDA : \g<0>"),
        (r"at::_ops::pin_memory::call.*;", "gpuemu::pinned(*this);"),
        (r"at::_ops::is_pinned::call.*;", "gpuemu::is_pinned(*this);"),
        (r"at::_ops::record_stream::call.*;", "gpuemu::record_stream(*this, s.id());"),
    ],
    "ATen/ops/empty.h": [_ALLOCATING],
    "ATen/ops/empty_like.h": [_ALLOCATING],
    "ATen/ops/empty_strided.h": [_ALLOCATING],
    "c10/core/TensorOptions.h": [
        (r"device_ = \*device;", "device_ = gpuemu::with_index(*device);"),
        (r"device_or_default\(device_opt\(\)\)", r"gpuemu::as_shown(\g<0>)"),
    ],
    "c10/core/impl/DeviceGuardImplInterface.h": [
        (r"auto p = (device_guard_impl_registry)", r"auto p = type == kCUDA ? gpuemu::device_guard() : \1"),
    ],
}
# These hide RestrictPtrTraits from g++, which compiles the host half of a .cu file here.
_FOR_NVCC_ONLY = ("ATen/core/TensorAccessor.h", "torch/headeronly/core/TensorAccessor.h")
_REPLACED = {
    "c10/cuda/impl/cuda_cmake_macros.h": [],
    "c10/cuda/CUDACachingAllocator.h": ["gpuemu/allocator.h"],
    "c10/cuda/CUDAException.h": ["gpuemu/errors.h"],
    "c10/cuda/CUDAFunctions.h": ["gpuemu/streams.h"],
    "c10/cuda/CUDAGuard.h": ["gpuemu/guards.h"],
    "c10/cuda/CUDAStream.h": ["gpuemu/streams.h"],
    "ATen/cuda/CUDAContext.h": ["gpuemu/context.h"],
    "ATen/cuda/CUDAContextLight.h": ["gpuemu/context.h"],
    "ATen/cuda/CUDAEvent.h": ["gpuemu/context.h", "gpuemu/guards.h"],
    "ATen/cuda/Exceptions.h": ["gpuemu/context.h"],
    "torch/cuda.h": ["gpuemu/torch_cuda.h"],
}
_UMBRELLAS = ("torch/extension.h", "torch/torch.h", "torch/all.h")
_UMBRELLA = """\
#if defined(GPUEMU_WHOLE_TORCH)
#include_next <{name}>
#elif defined(__CUDACC__) && !defined(GPUEMU_BINDINGS)
#include <torch/cuda.h>
#include <torch/types.h>
#include <torch/version.h>
#else
#include <gpuemu/common.h>
#endif
#if defined(GPUEMU_AUTOGRAD)
#include <torch/autograd.h>
#endif
"""
# What an umbrella header takes in, by what the source names.
_PARTS = {
    "GPUEMU_WHOLE_TORCH": re.compile(
        r"\b(nn|optim|data|fft|special|jit|nested|sparse|serialize|python)::|\btorch::(save|load|nn)\b"
    ),
    "GPUEMU_BINDINGS": re.compile(r"\bPYBIND11_|\b(py|pybind11)::|\bPyObject\b"),
    "GPUEMU_AUTOGRAD": re.compile(r"\bautograd\b"),
}
_PRECOMPILED = ("common.h", "device.h", "torch_cuda.h")
WHOLE_TORCH = "-DGPUEMU_WHOLE_TORCH"


def identity() -> list[str]:
    """Stands for the headers that are `is_installed`, and for those that hide in the precompiled one."""
    return [str(_overlay()), *(file_digest(NATIVE / "gpuemu" / name) for name in _PRECOMPILED)]


def is_installed(path: Path) -> bool:
    """These are too many to read whenever an extension is loaded."""
    return any(map(path.is_relative_to, (TORCH, PYTHON, _overlay(), Path("/usr/include"))))


def is_users(path: Path) -> bool:
    return not (is_installed(path) or path.is_relative_to(NATIVE) or path.is_relative_to(OVERLAY))


def parts_for(text: str) -> list[str]:
    return [f"-D{macro}" for macro, pattern in _PARTS.items() if pattern.search(text)]


def search_flags() -> list[str]:
    folders = _overlay(), NATIVE, OVERLAY, TORCH / "include", TORCH / "include/torch/csrc/api/include", PYTHON
    return [
        "-DTORCH_API_INCLUDE_EXTENSION_H",
        *(part for folder in folders for part in ("-isystem", str(folder))),
    ]


def gxx(standard: str) -> list[str]:
    """How every host compilation begins. It matches the precompiled header."""
    return [str(toolkit().gxx), standard, "-fPIC", "-w", *COMPILE_FLAGS, *search_flags(), *toolkit().includes]


def precompiled(standard: str) -> Sequence[str]:
    """Flags that include gpuemu/common.h. g++ reads its text instead if other flags would change its meaning."""

    def make(folder: Path) -> list[Path]:
        header = folder / "common.h"
        header.write_text("#include <gpuemu/common.h>\n")
        run_compiler([*gxx(standard), "-x", "c++-header", header, "-o", f"{header}.gch"])
        return []

    return "-include", str(built(["precompiled", *gxx(standard), *identity()[1:]], make) / "common.h")


@functools.cache
def _overlay() -> Path:
    def make(folder: Path) -> list[Path]:
        for name, text in _overlay_texts().items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
        return []

    library = (TORCH / "lib" / "libc10.so").stat()
    versions = f"{TORCH} {torch.__version__} {library.st_size} {library.st_mtime_ns} {PYTHON}"
    return built([*toolkit().identity, versions, repr((_PATCHES, _REPLACED, _UMBRELLAS, _UMBRELLA))], make)


def _overlay_texts() -> dict[str, str]:
    texts = {name: "".join(f"#include <{each}>\n" for each in ours) for name, ours in _REPLACED.items()}
    texts |= {name: _UMBRELLA.format(name=name) for name in _UMBRELLAS}
    for name in _FOR_NVCC_ONLY:
        if (TORCH / "include" / name).exists():
            texts[name] = _original(name).replace("#if defined(__CUDACC__) || defined(__HIPCC__)", "#if 1")
    for name, patches in _PATCHES.items():
        text = _original(name)
        for pattern, replacement in patches:
            text, count = re.subn(pattern, replacement, text)
            if not count:
                raise Unsupported(
                    f"extensions for torch {torch.__version__} cannot be emulated: its {name} has changed"
                )
        texts[name] = f"#include <gpuemu/device.h>\n{text}"
    return texts


def _original(name: str) -> str:
    path = TORCH / "include" / name
    quoted = str(path).replace("\\", "\\\\").replace('"', '\\"')
    return f'#line 1 "{quoted}"\n{path.read_text(encoding="utf-8")}'
