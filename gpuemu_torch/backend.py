"""`torch.compile(model, backend="gpuemu")`: Inductor, with each graph checked against itself in float64."""

from __future__ import annotations

import copy
import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from gpuemu_core.sdk.kernels import Function
from gpuemu_core.sdk.live import KEYS, LiveSite, Request, config, frameworks
from gpuemu_torch.divergence import Target, explain
from gpuemu_torch.saved.compiler import options_now
from gpuemu_torch.saved.handing import save_graph
from gpuemu_torch.snapshots import is_on_host

_EMULATED_QUEUE = 4 << 30  # bytes: an emulated call is replayed in float64, from a copy of the weights


def compile_and_check(
    graph: Any,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Function:
    """`mode` and `options` are Inductor's."""
    inductor = torch._TorchCompileInductorWrapper(mode, options and dict(options), None)
    return checked(inductor, graph, example_inputs)


def checked(
    inductor: Any, graph: Any, example_inputs: Sequence[Any], compile: Function | None = None
) -> Function:
    """What `compile` gives, with the site that samples its calls as its `gpuemu_site`. By default it is `inductor`."""
    compile = compile or inductor
    if config.current().mode == "off":
        return compile(graph, example_inputs)  # type: ignore[no-any-return]
    # Inductor rewrites the graph that it is given.
    twin = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
    request = Request(name=_graph_name(), twin=(twin.forward, frameworks.adapter_named("torch")))
    changing = [at for at, value in enumerate(example_inputs) if not isinstance(value, torch.nn.Parameter)]
    compiled: Function = compile(graph, example_inputs)
    if hasattr(compiled, "gpuemu_site"):  # `gpuemu run` checks whatever Inductor compiles
        return compiled
    site = LiveSite(compiled, request)
    arch = None
    if any(isinstance(each, torch.Tensor) and each.is_cuda and is_on_host(each) for each in example_inputs):
        arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
        site.config = replace(site.config, queue_size=max(site.config.queue_size, _EMULATED_QUEUE))
    target = Target(dict(inductor.config), arch)
    site.explain = functools.partial(explain, twin, target, search=site.mode == "raise")
    site.saving = functools.partial(save_graph, twin, options_now(inductor.config))
    site.start()
    function = site.checked(compiled, functools.partial(_key, changing))
    vars(function)["gpuemu_site"] = site
    return function


compile_and_check.__name__ = "gpuemu"


def _key(positions: Sequence[int], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    return tuple([_key_of(args[at]) for at in positions])


def _key_of(value: Any) -> Hashable:
    # Dynamo passes a Python float that varies as a tensor.
    if isinstance(value, torch.Tensor) and value.dtype is torch.float64 and not value.dim() and value.is_cpu:
        return float(value.item())
    return KEYS[type(value)](value)


def _graph_name() -> str:
    """The function, and the graph's number as torch's own logs give it."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    try:
        frame = InstructionTranslator.current_tx()
    except AttributeError:  # Called directly, not by Dynamo.
        return "graph"
    function = frame.f_code.co_qualname.rpartition("<locals>.")[2]
    # A model's `forward` is often inside a library's wrapper, whose name says nothing.
    owner = frame.f_locals.get("self")
    if isinstance(owner, torch.nn.Module) and "." not in function:
        function = type(owner).__name__
    return f"{function} [{torch._guards.CompileContext.current_compile_id()}]"
