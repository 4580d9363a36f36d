"""A whole program has no reference but its own source, so each graph that it compiles is compared with that."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gpuemu_core.sdk.basics import KernelFault
from gpuemu_core.sdk.live import WORKER, LiveSite
from gpuemu_device.patches import Patch, around
from gpuemu_device.recording import emulating, this_thread
from gpuemu_torch.backend import checked


def _is_in_a_program() -> bool:
    shared = this_thread.seat.shared()
    return bool(emulating() and shared and shared.request.spans == "program")


def _compile(
    original: Callable[..., Any], inductor: Any, graph: Any, inputs: Sequence[Any], **kwargs: Any
) -> Any:
    compile = functools.partial(original, inductor, **kwargs)
    if not (_is_in_a_program() and any(isinstance(each, torch.Tensor) and each.is_cuda for each in inputs)):
        return compile(graph, inputs)
    function = checked(inductor, graph, inputs, compile)
    site = getattr(function, "gpuemu_site", None)
    return function if site is None else _reporting(function, site)


def _reporting(function: Callable[..., Any], site: LiveSite) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        before = site.tally.stats()
        try:
            result = function(*args)
        except KernelFault:  # the device's own, and on record
            raise
        except Exception:
            _report(site, before)  # under GPUEMU_MODE=raise
            raise
        if fault := _report(site, before):
            raise fault
        return result

    vars(run)["gpuemu_site"] = site
    return run


def _report(site: LiveSite, before: Any) -> Exception | None:
    """Puts what became of the last call on the session's record."""
    if site.tally.stats().pending:
        WORKER.flush()
    now, session = site.tally.stats(), emulating()
    if session is None:
        return None
    for reason in [*now.skipped, *["the difference cannot be judged"] * (now.inconclusive > 0)]:
        if not now.checked:
            session.note(f"the compiled graph {site.name} was not compared with eager code: {reason}")
    verdict = now.last_failure
    if verdict is None or now.failed == before.failed:
        return None
    lines = [f"the compiled graph {site.name} differs from eager code: {verdict.message}"]
    lines += filter(None, [verdict.details.get("operation")])
    return session.found(KernelFault(verdict.kind or "mismatch", "; ".join(lines)))


PATCHES: dict[str, Callable[[Any], list[Patch]]] = {
    "config": lambda _: [around(torch._TorchCompileInductorWrapper, "__call__", _compile)]
}
