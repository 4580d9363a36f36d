"""One launch of compiled code."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from gpuemu_core.sdk.traces import Work
from gpuemu_device.archs import Arch
from gpuemu_device.buffers import Buffer
from gpuemu_device.coverage.tally import Tally
from gpuemu_device.launches import Grid, LaunchResult
from gpuemu_device.sanitizer.regions import Resolver
from gpuemu_device.sanitizer.selection import Selection
from gpuemu_ptx.engine.launch import Configuration, launch
from gpuemu_ptx.engine.layout import WARP
from gpuemu_ptx.engine.replicas import Replicas
from gpuemu_ptx.engine.spans import Span, new_span
from gpuemu_triton.compiled.compiler import Compiled
from gpuemu_triton.compiled.parameters import named_views, packed


def blocks_of(compiled: Compiled, grid: Grid) -> Grid:
    """A program is a cluster of blocks."""
    return grid[0] * compiled.num_ctas, grid[1], grid[2]


def launch_compiled(
    compiled: Compiled,
    source: Any,
    grid: Grid,
    arguments: Sequence[Any],
    *,
    arch: Arch,
    timeout: float,
    resolve: Resolver,
    replicas: Replicas,
    selection: Selection | None = None,
    may_write: Callable[[Buffer], bool] = lambda buffer: True,
    output: Callable[[bytes], None] | None = None,
    tally: Tally | None = None,
    work: Work | None = None,
) -> LaunchResult:
    """`arguments` are as the TTIR engine takes them."""
    blocks = blocks_of(compiled, grid)
    scratch = new_span(
        math.prod(blocks) * compiled.global_scratch_size, written=False, name="(the descriptors' memory)"
    )
    views = list(named_views(source, arguments))
    named = [Span(view.buffer, name=name, read_only=not may_write(view.buffer)) for name, view in views]

    def find(address: int) -> Span | None:
        for span in (scratch, *named):
            if 0 <= address - span.buffer.address < span.buffer.nbytes:
                return span
        buffer = resolve(address)
        return Span(buffer, read_only=not may_write(buffer)) if buffer else None

    configuration = Configuration(
        blocks,
        (compiled.num_warps * WARP, 1, 1),
        compiled.shared,
        cooperative=compiled.launch_cooperative_grid,
        cluster=(compiled.num_ctas, 1, 1),
    )
    address = scratch.buffer.address if scratch.buffer.nbytes else 0
    parameters = packed(compiled, source, arguments, address)
    if tally and source.fn.is_gluon():  # any other kernel's TTIR says more
        compiled.kernel.add_clues(tally, blocks, configuration.block, parameters)
    return launch(
        compiled.kernel,
        configuration,
        parameters,
        find=find,
        arch=arch,
        timeout=timeout,
        selection=selection,
        replicas=replicas,
        output=output,
        tally=tally,
        work=work,
    )
