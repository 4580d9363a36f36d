"""A whole program has no reference but its own source, so each graph that it compiles is compared with that."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gpuemu_core.sdk.basics import KernelFault
from gpuemu_core.sdk.live import WORKER, LiveSite, config
from gpuemu_device.patches import Patch, around
from gpuemu_device.recording import emulating, this_thread
from gpuemu_device.torch_cuda.storage import tensors_in


def _is_compared(graph: Any) -> bool:
    shared = this_thread.seat.shared()
    is_in_a_program = emulating() and shared and shared.request.spans == "program"
    values = [node.meta.get("val", node.meta.get("example_value")) for node in graph.graph.nodes]
    is_for_the_gpu = any(each.is_cuda for each in tensors_in(values))
    return bool(is_in_a_program and is_for_the_gpu and config.current().mode != "off")


def _compile_forward(
    original: Callable[..., Any], inductor: Any, graph: Any, inputs: Sequence[Any], **kwargs: Any
) -> Any:
    from gpuemu_torch.graphs.sampling import Watching, sampled

    compile = functools.partial(original, inductor, **kwargs)
    if not _is_compared(graph):
        return compile(graph, inputs)
    return sampled(graph, inputs, compile, Watching(dict(inductor.config), around=_reporting))


def _reporting(function: Callable[..., Any], site: LiveSite) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        failures = site.tally.stats().failed
        try:
            result = function(*args)
        except KernelFault:  # the device's own, and on record
            raise
        except Exception:
            _report(site, failures)  # under GPUEMU_MODE=raise
            raise
        if fault := _report(site, failures):
            raise fault
        return result

    return run


def _report(site: LiveSite, failures: int) -> Exception | None:
    """Puts what became of the last call on the session's record."""
    if site.tally.stats().pending:
        WORKER.flush()
    counts, session = site.tally.stats(), emulating()
    if session is None:
        return None
    reasons = [*counts.skipped, *["a difference could not be judged"] * counts.inconclusive]
    if reasons and not counts.checked:
        session.note(f"the compiled graph {site.name} was not compared with eager code: {reasons[0]}")
    for layer, reason in site.gaps().items() if counts.checked else ():
        session.note(f"in the compiled graph {site.name}, {layer} was not compared with eager code: {reason}")
    verdict = counts.last_failure
    if verdict is None or counts.failed == failures:
        return None
    lines = [f"the compiled graph {site.name} differs from eager code: {verdict.message}"]
    lines += filter(None, [verdict.details.get("operation")])
    return session.found(KernelFault(verdict.kind or "mismatch", "; ".join(lines)))


PATCHES: dict[str, Callable[[Any], list[Patch]]] = {
    "torch._inductor.config": lambda _: [
        around(torch._TorchCompileInductorWrapper, "__call__", _compile_forward)
    ],
}
