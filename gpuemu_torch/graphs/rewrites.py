"""Telling a fault from a right rewrite, such as a factor that a pass has moved from one product to the next."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from gpuemu_core.sdk.kernels import Arithmetic
from gpuemu_torch.graphs.capture import Capture
from gpuemu_torch.graphs.parts import Part
from gpuemu_torch.graphs.sweep import Sweep
from gpuemu_torch.widening import computing

_MOST_FOLLOWED = 8  # parts


def made_up_for(part: Part, sweep: Sweep, capture: Capture) -> list[Node]:
    """The buffers that hold something else on the way from this part's, if every path from them comes right again."""

    def run(each: Part, right: Mapping[Node, Any]) -> Any:
        given = capture.arguments(each)
        for at, node in enumerate(each.inputs):
            if node in right:
                wide = torch.float64 if given[at].is_floating_point() else given[at].dtype
                given[at] = torch.empty_like(given[at], dtype=wide).copy_(right[node])
        module = sweep.twin_of(each)[0]
        with computing(Arithmetic()):
            return module(*given)[0].double()

    try:
        right, followed = {part.results[0]: run(part, {})}, 0
        for reader in (each for each in sweep.parts if not right.keys().isdisjoint(each.inputs)):
            followed += 1
            if followed > _MOST_FOLLOWED or not capture.has(reader):
                return []
            values, actual = (run(reader, right), run(reader, {})), capture.results(reader)[0].double()
            from_right, from_buffers = ((each - actual).abs().nanmean() for each in values)
            if not 2 * from_right < from_buffers:
                if reader.is_last:
                    return []
                right[reader.results[0]] = values[0]
    except Exception:  # noqa: BLE001 - a part that has no twin excuses nothing
        return []
    return list(right) if followed else []
