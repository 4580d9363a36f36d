"""Compiling a graph so that its calls are sampled, and those of its backward graph too."""

from __future__ import annotations

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import wrapt

from gpuemu_core.sdk.kernels import SUSPENDED, Function
from gpuemu_core.sdk.live import LiveSite, Request, config, frameworks
from gpuemu_torch.graphs import inductor, taps
from gpuemu_torch.graphs.check import Graph, PartsCheck
from gpuemu_torch.graphs.divergence import Target, explain
from gpuemu_torch.graphs.saving import Compiled, save_part, save_whole
from gpuemu_torch.graphs.source import Source, name_of
from gpuemu_torch.graphs.sweep import Sweep
from gpuemu_torch.saved.compiler import options_now
from gpuemu_torch.snapshots import is_on_host

_EMULATED_QUEUE = 4 << 30  # bytes: an emulated call is replayed in float64, from a copy of the weights
# Up to these, a graph is judged whole: the steps of one that has no layers, and the weights of an emulated one.
_FEW_STEPS, _FEW_WEIGHTS = 200, 2**22
_DIFFERENTIATING = ("_grad_increment_nesting", "_jvp_increment_nesting")
_RANDOM = ("rand", "bernoulli", "dropout", "normal", "uniform")


@dataclass(frozen=True)
class Watching:
    options: Mapping[str, Any] = field(default_factory=dict)  # Inductor's
    kind: str | None = None  # as in Request
    # The decorator above torch.compile. It judges the whole function, so only what it is poor at is left to do.
    decorated: LiveSite | None = None
    # Goes round the function that samples a graph's calls, forward or backward.
    around: Callable[[Function, LiveSite], Function] = lambda function, site: function
    backend: Any = None  # if it is the program's own


@dataclass(eq=False)
class _Forward:
    watching: Watching
    name: str
    is_emulated: bool
    options: Mapping[str, Any]  # all of Inductor's that a replay needs


# By torch's number for each compilation, which it restores when it comes to compile the backward graph.
_forwards: weakref.WeakValueDictionary[object, _Forward] = weakref.WeakValueDictionary()


def sampled(graph: Any, example_inputs: Sequence[Any], compile: Function, watching: Watching) -> Function:
    """What `compile` gives for a graph of Dynamo's, with the site that samples its calls as its `gpuemu_site`."""
    if config.current().mode == "off" or SUSPENDED.get():
        return compile(graph, example_inputs)  # type: ignore[no-any-return]
    tensors = [each for each in example_inputs if isinstance(each, torch.Tensor)]
    is_emulated = any(tensor.is_cuda and is_on_host(tensor) for tensor in tensors)
    is_training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    forward = _Forward(watching, _graph_name(), is_emulated, options_now(watching.options))
    if (source := _read(graph, forward, forward.name)) is None:
        return compile(graph, example_inputs)  # type: ignore[no-any-return]
    draws = any(map(_may_draw, source.nodes))
    is_large = sum(each.numel() for each in tensors if isinstance(each, torch.nn.Parameter)) > _FEW_WEIGHTS
    if (decorated := watching.decorated) and not (draws or is_large or decorated.left_to_others):
        return compile(graph, example_inputs)  # type: ignore[no-any-return]
    # An emulated call is sharper whole, since it can then be replayed in float64.
    has_layers = len(set(source.layers.values()) - {""}) > 1 or len(source.nodes) > _FEW_STEPS
    has_own_kernel = any("triton_kernel" in name_of(node) for node in source.nodes)
    is_whole = not (draws or decorated or has_own_kernel or (is_large if is_emulated else has_layers))
    # What `torch.func.grad` gives rests on steps that no value leads back to.
    if any(name_of(node) in _DIFFERENTIATING for node in source.nodes):
        if decorated:
            return compile(graph, example_inputs)  # type: ignore[no-any-return]
        is_whole = True
    # Inductor rewrites the graph that it is given.
    twin = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph)) if is_whole else None
    _follow_backward_graphs()
    _forwards[torch._guards.CompileContext.current_compile_id()] = forward
    steps = _steps(graph)
    # That cache would bring the backward code without its graph.
    uncached = torch._functorch.config.patch(enable_autograd_cache=False)
    with inductor.compiling(source) as compilation, uncached if is_training else contextlib.nullcontext():
        compiled: Function = compile(graph, example_inputs)
    is_untouched = getattr(compiled, "__self__", compiled) is graph and _steps(graph) == steps
    if hasattr(compiled, "gpuemu_site") or is_untouched or (decorated and not compilation.tapped):
        return compiled
    key = _key_function(source, example_inputs)
    if twin is None:
        site = _site(forward, forward.name, compiled)
        if decorated and (draws or decorated.left_to_others):
            site.count_as(decorated, "random")  # Its eager run cannot draw what the compiled code drew.
        function = _in_parts(
            Graph(site, Sweep(source, compilation.tapped, site.request), False), compiled, key
        )
    else:
        site = _site(forward, forward.name, compiled, twin)
        arch = "sm_{}{}".format(*torch.cuda.get_device_capability()) if is_emulated else None
        site.explain = functools.partial(
            explain, twin, Target(watching.options, arch), search=site.mode == "raise"
        )
        function = site.checked(compiled, lambda args, kwargs: key(args))
    made = Compiled(source, forward.options, compilation.lowered, watching.backend)
    site.saving = (
        functools.partial(save_part, made) if twin is None else functools.partial(save_whole, made, twin)
    )
    function = watching.around(function, site)
    vars(function).update(gpuemu_site=site, gpuemu_forward=forward)
    return function


def _steps(graph: Any) -> list[object]:
    """The same as long as no backend has rewritten it."""
    return [
        (node, node.target, repr((node.args, node.kwargs)))
        for module in graph.modules()
        if isinstance(module, torch.fx.GraphModule)
        for node in module.graph.nodes
    ]


def _site(forward: _Forward, name: str, compiled: Function, twin: Any = None) -> LiveSite:
    own = (twin.forward, frameworks.adapter_named("torch")) if twin is not None else None
    asked = decorated.request if (decorated := forward.watching.decorated) else Request()
    request = replace(asked, name=name, twin=own, kind=forward.watching.kind, target=None)
    site = LiveSite(compiled if own else _site, request)
    if forward.is_emulated:
        site.config = replace(site.config, queue_size=max(site.config.queue_size, _EMULATED_QUEUE))
    site.start()
    return site


def note_unchecked(kind: str, reason: str, name: str | None = None) -> None:
    site = LiveSite(_site, Request(name=name or _graph_name(), kind=kind))
    site.start()
    site.skip(reason)


def _read(graph: Any, forward: _Forward, name: str) -> Source | None:
    try:
        return Source(graph)
    except Exception as error:  # noqa: BLE001 - counted and logged; the program must still compile
        _site(forward, name, graph).error(error)
        return None


def _in_parts(graph: Graph, compiled: Function, key: Callable[[Sequence[Any]], Hashable]) -> Function:
    """A backward graph takes one list, and empties it."""
    site = graph.site
    site.gaps = graph.gaps

    def run(*given: Any) -> Any:
        args, made = given[0] if graph.is_backward else given, []

        def check(attempt: Any) -> PartsCheck:
            made.append(PartsCheck(graph, args, attempt))
            return made[0]

        if (attempt := site.sample(key(args), check)) is None:
            return compiled(*given)
        with attempt.running(), taps.tapping(made.pop().tap):
            result = compiled(*given)
        attempt.finish(result)
        return result

    return run if graph.sweep.parts or graph.sweep.unseen else lambda *given: compiled(*given)


@functools.cache
def _follow_backward_graphs() -> None:
    wrapt.wrap_function_wrapper("torch._inductor.compile_fx", "compile_fx_backward", _compile_backward)


def _compile_backward(original: Function, _: object, args: Any, kwargs: Any) -> Any:
    """Its source is the graph that autograd traced, and its inputs are what the compiled forward graph saved."""
    number = torch._guards.CompileContext.current_compile_id()
    if (forward := _forwards.get(number)) is None or SUSPENDED.get():
        return original(*args, **kwargs)
    if (source := _read(args[0], forward, f"backward [{number}]")) is None:
        return original(*args, **kwargs)
    inductor.mark_values(source, args[0], is_backward=True)
    with inductor.compiling(source) as compilation:
        code = original(*args, **kwargs)
    if getattr(code, "current_callable", None) is not None:  # or it computes nothing
        site = _site(forward, f"backward [{number}]", code.current_callable)
        site.saving = functools.partial(save_part, Compiled(source, forward.options, compilation.lowered))
        graph = Graph(site, Sweep(source, compilation.tapped, site.request), is_backward=True)
        function = _in_parts(graph, code.current_callable, _key_function(source, ()))
        code.current_callable = forward.watching.around(function, site)
    return code


def _may_draw(node: Any) -> bool:
    name = name_of(node)
    if "dropout" in name and len(node.args) > 2:
        return bool(node.args[1] and node.args[2])
    if name == "scaled_dot_product_attention":
        return bool(node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p"))
    return node.op.startswith("call") and name != "normalize" and any(word in name for word in _RANDOM)


def _key_function(source: Source, example_inputs: Sequence[Any]) -> Callable[[Sequence[Any]], Hashable]:
    """Dynamo's guards settle all else about a call. It passes a Python float that varies as a tensor."""
    floats = [
        at
        for at, each in enumerate(example_inputs)
        if isinstance(each, torch.Tensor) and each.dtype is torch.float64 and not each.dim() and each.is_cpu
    ]
    readers = [*source.binders.values(), *(lambda args, at=at: args[at].item() for at in floats)]
    return lambda args: tuple([read(args) for read in readers])


def _graph_name() -> str:
    """The function, and the graph's number as torch's own logs give it."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    try:
        frame = InstructionTranslator.current_tx()
    except AttributeError:  # Called directly, not by Dynamo.
        return "graph"
    function = frame.f_code.co_qualname.rpartition("<locals>.")[2]
    # A model's `forward` is often inside a library's wrapper, whose name says nothing.
    args = frame.f_locals.get("args")
    owner = frame.f_locals.get("self", args[0] if isinstance(args, tuple) and args else None)
    if frame.f_globals.get("__name__") == "torch._dynamo.external_utils":  # round one of torch's own layers
        owner = frame.f_locals.get("fn")
    if isinstance(owner, torch.nn.Module) and "." not in function:
        function = type(owner).__name__
    return f"{function} [{torch._guards.CompileContext.current_compile_id()}]"
