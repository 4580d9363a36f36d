"""What Triton leaves after compiling a kernel, whether in its cache folder or just now."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpuemu_core.sdk.basics import UsageError, located, read_json, read_text
from gpuemu_lint.cache import Built
from gpuemu_lint.inputs import triton_ir
from gpuemu_lint.inputs.job import Job, in_parallel, read_binary
from gpuemu_lint.inputs.sources import MAX_PTX_BYTES
from gpuemu_lint.kernels import Kernel
from gpuemu_lint.measure import measure, with_ptx
from gpuemu_lint.parsers import Malformed, ptx

_OPTION_LABELS = {"num_warps": "warps", "num_stages": "stages", "num_ctas": "ctas", "maxnreg": "maxnreg"}


def measure_build(metadata: Mapping[str, Any], cubin: bytes, ptx_text: str, ttir: str) -> Built:
    """The PTX and the IR are empty where Triton was told to keep only binaries."""
    kernels = measure(cubin)
    if len(kernels) != 1:
        raise Malformed(f"a cubin of Triton's holds one kernel, and this one holds {len(kernels)}")
    kernel = with_dynamic_shared(kernels[0], metadata)
    kernel = replace(
        kernel, toolchain={**kernel.toolchain, "triton": str(metadata.get("triton_version", "?"))}
    )
    if ptx_text:
        kernel = with_ptx(kernel, ptx.parse(ptx_text))
    if ttir:
        kernel = replace(
            kernel,
            half_accumulators=triton_ir.half_accumulators(ttir),
            takes_fp64="f64" in triton_ir.argument_types(ttir),
        )
    return Built([kernel])


def with_dynamic_shared(kernel: Kernel, metadata: Mapping[str, Any]) -> Kernel:
    """Triton asks for its shared memory at launch, so the cubin does not show it."""
    return replace(kernel, resources={**kernel.resources, "dynamic_shared_bytes": metadata["shared"]})


def option_labels(options: Mapping[str, Any]) -> list[str]:
    shown = {name: options.get(name) for name in _OPTION_LABELS}
    if shown["num_ctas"] == 1:
        del shown["num_ctas"]
    return [f"{_OPTION_LABELS[name]}={value}" for name, value in shown.items() if value is not None]


def metadata_beside(path: Path) -> dict[str, Any] | None:
    """Triton's description of the kernel that this file belongs to, if there is one."""
    described = path.with_suffix(".json")
    try:
        metadata = read_json(described) if described.is_file() else None
    except UsageError:
        return None
    is_tritons = (
        isinstance(metadata, dict) and type(metadata.get("shared")) is int and "num_warps" in metadata
    )
    return metadata if is_tritons else None


def read_cache_folder(folder: Path, job: Job) -> list[Kernel]:
    entries = {cubin: metadata_beside(cubin) for cubin in sorted(folder.rglob("*.cubin"))}
    if not any(entries.values()):
        raise UsageError("it is not a Triton cache: no NAME.cubin in it has Triton's NAME.json beside it")
    if broken := next((cubin for cubin, metadata in entries.items() if metadata is None), None):
        raise UsageError(f"{broken.with_suffix('.json').relative_to(folder)} is missing or damaged")

    def read(cubin: Path) -> Kernel:
        with located(cubin.parent.relative_to(folder) / cubin.stem):
            return _read_entry(cubin, entries[cubin] or {}, job)

    kernels = in_parallel(read, entries)
    job.require_architectures(kernels, (kernel.arch for kernel in kernels))
    # The folders' names are hashes that any edit changes, so the figures order kernels that share a key.
    return sorted((k for k in kernels if job.wants(k.arch)), key=lambda k: (k.key, list(k.metrics.values())))


def _read_entry(cubin: Path, metadata: Mapping[str, Any], job: Job) -> Kernel:
    data = read_binary(cubin)
    texts = (cubin.with_suffix(suffix) for suffix in (".ptx", ".ttir"))
    ptx_text, ttir = (read_text(path, MAX_PTX_BYTES) if path.exists() else "" for path in texts)
    (kernel,) = job.cache.fetch(
        ["triton", json.dumps(metadata), data, ptx_text, ttir],
        lambda: measure_build(metadata, data, ptx_text, ttir),
    )
    # The cache does not record constexprs by name; the IR's types and largest block tell variants apart.
    block = triton_ir.largest_block(ttir)
    labels = ["+".join(triton_ir.argument_types(ttir)), block and f"block={block}", *option_labels(metadata)]
    return replace(kernel, variant=", ".join(filter(None, labels)))
