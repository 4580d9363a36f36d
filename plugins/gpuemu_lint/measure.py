"""From a cubin to its kernels. Every kind of input ends here."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from gpuemu_lint import tools
from gpuemu_lint.instructions import sass_bits
from gpuemu_lint.kernels import Kernel
from gpuemu_lint.parsers import Malformed, containers, ptx, resources, sass
from gpuemu_lint.parsers.listing import opcodes_of, reachable
from gpuemu_ptx.syntax.names import demangle

RESERVED_SHARED_BYTES = 1024
# From this release ptxas marks spills in the cubin. In 12.4 and before, only its log tells them from arrays.
MARKS_SPILLS = (12, 8)


def readers() -> tuple[tools.Tool, tools.Tool]:
    return tools.newest("cuobjdump"), tools.newest("nvdisasm")


def measure(cubin: bytes, ptxas_log: str = "") -> list[Kernel]:
    containers.require_whole(cubin)
    cuobjdump, nvdisasm = readers()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "kernel.cubin").write_bytes(cubin)
        described = resources.parse(cuobjdump.run("-elf", "-res-usage", "kernel.cubin", folder=folder))
        if not described.functions:
            return []
        sections = sass.parse(nvdisasm.run("-c", "-gi", "-ndf", "kernel.cubin", folder=folder))
    logged = resources.logged_spills(ptxas_log)
    kernels = []
    for symbol in sorted(name for name, section in sections.items() if section.is_kernel):
        figures = _figures(described, symbol)
        if (spills := _marked_spills(described, sections, symbol) or logged.get(symbol)) is not None:
            figures["spill_store_bytes"], figures["spill_load_bytes"] = spills
        name = demangle(symbol)
        kernels.append(
            Kernel(
                name,
                described.arch,
                symbol=symbol,
                place=sections[symbol].place,
                toolchain={"ptxas": described.toolkit},
                resources=figures,
                sass=opcodes_of(sections, symbol),
                takes_fp64=name != symbol and "double" in name,
            )
        )
    return kernels


def with_ptx(kernel: Kernel, module: ptx.Module) -> Kernel:
    """The kernel with the PTX that it was assembled from, if this module holds it."""
    if kernel.symbol not in module.functions:
        return kernel
    return replace(
        kernel,
        ptx=opcodes_of(module.functions, kernel.symbol),
        place=kernel.place if kernel.place.line else module.functions[kernel.symbol].place,
        takes_fp64=kernel.takes_fp64 or kernel.symbol in module.takes_fp64,
    )


def _figures(described: resources.Cubin, symbol: str) -> dict[str, int]:
    usage = described.functions.get(symbol, resources.Usage())
    if not {"REG", "SHARED", "LOCAL"} <= usage.figures.keys():
        raise Malformed(f"cuobjdump gave no resource usage for {symbol}")
    shared = usage.figures["SHARED"]
    if described.includes_reserved_shared and shared >= RESERVED_SHARED_BYTES:
        shared -= RESERVED_SHARED_BYTES
    figures = {
        "registers": usage.figures["REG"],
        # With recursion, or before linking, cuobjdump knows no total: the kernel's own frame is the least.
        "stack_bytes": max(usage.figures.get("STACK", 0), usage.frame_bytes),
        "local_bytes": usage.figures["LOCAL"],
        "static_shared_bytes": shared,
    }
    return figures | {"threads": usage.threads} if usage.threads else figures


def _marked_spills(
    described: resources.Cubin, sections: Mapping[str, sass.Section], symbol: str
) -> tuple[int, int] | None:
    members = reachable(sections, symbol)
    spills = [
        opcode
        for name in members
        for offset, opcode in sections[name].local_accesses.items()
        if offset in described.functions.get(name, resources.Usage()).spill_offsets
    ]
    is_old = tuple(map(int, described.toolkit.split("."))) < MARKS_SPILLS
    if is_old and not spills and any(sections[name].local_accesses for name in members):
        return None
    stores, loads = (
        sum(sass_bits(op) // 8 for op in spills if op.startswith(root)) for root in ("STL", "LDL")
    )
    return stores, loads
