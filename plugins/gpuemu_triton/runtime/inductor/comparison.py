"""A whole program has no reference but its own source, so each graph that it compiles is compared with that."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._prims_common import clone_preserve_strides
from torch.utils._pytree import tree_map_only

from gpuemu_core.sdk.basics import KernelFault
from gpuemu_core.sdk.live import WORKER, LiveSite, Request, config, frameworks, key_of
from gpuemu_device.patches import Patch, around
from gpuemu_device.recording import emulating, this_thread
from gpuemu_device.torch_cuda.fused_attention import FUSED_ATTENTION
from gpuemu_device.torch_cuda.storage import tensors_in, unobserved


def _is_compared(graph: Any) -> bool:
    shared = this_thread.seat.shared()
    is_in_a_program = emulating() and shared and shared.request.spans == "program"
    values = [node.meta.get("val", node.meta.get("example_value")) for node in graph.graph.nodes]
    is_for_the_gpu = any(each.is_cuda for each in tensors_in(values))
    return bool(is_in_a_program and is_for_the_gpu and config.current().mode != "off")


def _compile_forward(
    original: Callable[..., Any], inductor: Any, graph: Any, inputs: Sequence[Any], **kwargs: Any
) -> Any:
    from gpuemu_torch.backend import checked

    compile = functools.partial(original, inductor, **kwargs)
    if not _is_compared(graph):
        return compile(graph, inputs)
    function = checked(inductor, graph, inputs, compile)
    return _reporting(function, vars(function)["gpuemu_site"])


def _compile_backward(
    original: Callable[..., Any], graph: Any, inputs: Sequence[Any], *args: Any, **kwargs: Any
) -> Any:
    """The graph that autograd traced, on the tensors that the compiled forward graph saved."""
    if not _is_compared(graph):
        return original(graph, inputs, *args, **kwargs)
    steps = copy.deepcopy(graph.graph)  # Inductor rewrites the graph that it is given
    for node in steps.nodes:
        node.target = FUSED_ATTENTION.get(node.target, node.target)
    twin = torch.fx.GraphModule(graph, steps).forward, frameworks.adapter_named("torch")
    code = original(graph, inputs, *args, **kwargs)
    if not hasattr(code, "current_callable"):  # it computes nothing
        return code
    compiled, name = code.current_callable, f"backward [{torch._guards.CompileContext.current_compile_id()}]"
    site = LiveSite(_compile_backward, Request(name=name, twin=twin))
    site.start()

    def run(given: list[Any]) -> Any:
        if not site.due(key_of(given, {})):
            return compiled(given)
        with (
            unobserved(),
            torch._C._DisableTorchDispatch(),
        ):  # compiled code reuses the memory of what was saved
            before = tree_map_only(torch.Tensor, clone_preserve_strides, given)
        result = compiled(given)
        precision = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else None
        site.submit(before, {}, tuple(result), framework="torch", precision=precision)
        return result

    code.current_callable = _reporting(run, site)
    return code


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

    vars(run)["gpuemu_site"] = site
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
    "torch._inductor.compile_fx": lambda module: [around(module, "compile_fx_backward", _compile_backward)],
}
