"""Naming the operation at which a compiled graph goes wrong."""

from __future__ import annotations

import inspect
import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpuemu_core.sdk.kernels import Verdict, emulate
from gpuemu_core.sdk.live import (
    LOG,
    Check,
    Copier,
    Finding,
    Observer,
    ReferenceCheck,
    ReferenceContract,
    Request,
    contract_for,
    described,
    frameworks,
    identifier,
)
from gpuemu_torch.arrays import from_numpy, without_repeats

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


@dataclass(frozen=True)
class Target:
    """How a graph was compiled."""

    options: Mapping[str, Any]  # Inductor's
    arch: str | None  # of the emulated GPU, if it was for that


def explain(graph: Any, target: Target, finding: Finding, check: Check, *, search: bool) -> Verdict:
    """Searching compiles and runs wrong code several times over, which is not for a server to do."""
    verdict = finding.verdict
    if search and (node := _first_divergent(graph, target, finding, check)) is not None:
        return verdict.noting(operation=f"the first operation to diverge is {_describe(node)}")
    if (node := _source(graph, verdict.output or "")) is None:
        return verdict
    advice = "" if search else " (GPUEMU_MODE=raise looks for the first operation to diverge)"
    return verdict.noting(operation=f"that value comes from {_describe(node)}{advice}")


def _first_divergent(graph: Any, target: Target, finding: Finding, check: Check) -> Any:
    """Bisects on where the graph is cut short. None if the fault needs more than one call to show."""
    steps = [node for node in graph.graph.nodes if node.op.startswith("call") and _computes(node)]

    copier = Copier(math.inf)

    def is_wrong(count: int) -> bool:
        with emulate(arch=target.arch) if target.arch else nullcontext():
            cut = _check(_cut_after(graph, steps[:count]), target, _arguments(graph, finding, check), copier)
        return cut.judge().verdict.status == "fail"

    try:
        right, wrong = 0, len(steps)
        while wrong - right > 1:
            middle = (right + wrong) // 2
            right, wrong = (right, middle) if is_wrong(middle) else (middle, wrong)
        return steps[wrong - 1] if steps and (wrong < len(steps) or is_wrong(wrong)) else None
    except Exception as error:  # noqa: BLE001 - the failure stands; it is only told with less detail
        LOG.debug("gpuemu: the search for the first wrong operation stopped: %s", described(error))
        return None
    finally:
        copier.release()


def _computes(node: Any) -> bool:
    return _is_tensor(node) or _name(node) == "setitem"


def _is_tensor(node: Any) -> bool:
    return isinstance(node.meta.get("example_value"), torch.Tensor)


def _cut_after(graph: Any, steps: Sequence[Any]) -> Any:
    """Returns only the values that are still needed at the cut: returning more would change how it is fused."""
    cut, copies = torch.fx.Graph(), {}  # type: ignore[var-annotated]
    is_past = False
    for node in graph.graph.nodes:
        if node.op == "placeholder" or not is_past:
            copies[node] = cut.node_copy(node, copies.__getitem__)
        is_past = is_past or node is steps[-1]
    live = [node for node in steps if _is_tensor(node) and any(user not in copies for user in node.users)]
    cut.output(tuple(copies[node] for node in live))
    return torch.fx.GraphModule(graph, cut)


def _arguments(graph: Any, finding: Finding, check: Check) -> list[Any]:
    arguments = []
    for parameter in inspect.signature(graph.forward).parameters:
        if parameter in check.scalars:
            arguments.append(check.scalars[parameter])
            continue
        form, values = (
            check.forms[identifier(parameter)],
            from_numpy(np.asarray(finding.inputs[identifier(parameter)])),
        )
        device = "cuda" if form.device == "emulated" else form.device
        tensor = torch.empty_strided(form.shape, form.strides, dtype=values.dtype, device=device)
        distinct = without_repeats(form.strides or ())
        tensor[distinct] = values[distinct]
        arguments.append(tensor)
    return arguments


def _check(graph: Any, target: Target, arguments: Sequence[Any], copier: Copier) -> ReferenceCheck:
    twin = (graph.forward, frameworks.adapter_named("torch"))
    contract = contract_for(graph, Request(twin=twin), "the graph")
    assert isinstance(contract, ReferenceContract)
    check = ReferenceCheck(contract, arguments, {}, Observer(copier))
    with torch.no_grad():
        compiled = torch.compile(graph.forward, dynamic=False, options=dict(target.options))
        check.finish(compiled(*arguments), lambda tensor: tensor)
    return check


def _source(graph: Any, output: str) -> Any:
    """The operation that made an output, or that last wrote to an input."""
    nodes = list(graph.graph.nodes)
    position = output.removeprefix("output_")
    node = nodes[-1].args[0][int(position)] if position.isdigit() else None
    node = node or next((n for n in nodes if n.op == "placeholder" and identifier(n.target) == output), None)
    if not isinstance(node, torch.fx.Node):
        return None
    writers = [user for user in node.users if _name(user) == "setitem" or _name(user).endswith("_")]
    return writers[-1] if writers else None if node.op == "placeholder" else node


def _name(node: Any) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _describe(node: Any) -> str:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + os.sep)] or frames
    return _name(node) + (f" at {frames[-1][0]}:{frames[-1][1]}" if frames else "")
