"""Tells NVIDIA's libraries by the names of their functions, to refuse by name what is not emulated."""

from __future__ import annotations

import re

from gpuemu_core.sdk.basics import Unsupported

RUNTIME = "the CUDA runtime"
_LIBRARIES = {
    r"cublasLt|CUBLASLT_": "cuBLASLt",
    r"cublas[A-Z_]|CUBLAS_": "cuBLAS",
    r"cudnn[A-Z]|CUDNN_": "cuDNN",
    r"cufft[A-Z]|CUFFT_": "cuFFT",
    r"curand([A-Z_(]|$)|CURAND_": "cuRAND",
    r"cusparse[A-Z]|CUSPARSE_": "cuSPARSE",
    r"cusolver[A-Z]|CUSOLVER_": "cuSOLVER",
    r"nccl[A-Z]": "NCCL",
    r"nvrtc[A-Z]": "NVRTC",
    r"nvml[A-Z]": "NVML",
    r"npp[is]?[A-Z]": "NPP",
    r"(__)?cuda[A-Z]": RUNTIME,
    r"cu[A-Z][a-z]": "the CUDA driver API",
}
_FEATURES = {
    r"Graph(?!ics)|Capture": "CUDA graphs",
    r"Texture|Surface|Array|Channel": "textures and surfaces",
    r"Graphics|GL|External": "graphics interoperation",
    r"Ipc": "memory between processes",
}
_UNDECLARED = re.compile(
    r"""(?P<file>.+?)[(:](?P<line>\d+)[):\d]*: error: """
    r"""(?:identifier "(?P<nvcc>\w+)" is undefined|'(?P<gcc>\w+)' (?:was not|has not been|does not name))"""
)
# What -l names that the stand-in replaces.
LINKED = re.compile(
    r"(cuda(rt|devrt)?|cublas(Lt)?|cudnn|cufft|curand|cusparse|cusolver|culibos|nccl|nvrtc|nvidia-ml|nvToolsExt|npp\w*)(_static)?"
)


def library_of(name: str) -> str | None:
    return next((library for pattern, library in _LIBRARIES.items() if re.match(pattern, name)), None)


def refusal(name: str, where: str) -> Unsupported:
    library = library_of(name)
    if library == RUNTIME:
        library = next(
            (feature for pattern, feature in _FEATURES.items() if re.search(pattern, name)), library
        )
    partly = "this part of " if library in (RUNTIME, "cuBLAS", "CUDA graphs", "the CUDA driver API") else ""
    return Unsupported(f"{name} at {where}: gpuemu does not emulate {partly}{library}; run this on a GPU")


def refusal_behind(compile_error: str) -> Unsupported | None:
    """The code may well be right if the compiler lacks a name that our header for a library leaves out."""
    found = _UNDECLARED.match(compile_error)
    name = found and (found["nvcc"] or found["gcc"])
    if not (found and name) or library_of(name) in (None, RUNTIME, "the CUDA driver API"):
        return None
    return refusal(name, f"{found['file']}:{found['line']}")
