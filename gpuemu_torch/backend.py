"""Where torch.compile hands a graph over: `backend="gpuemu"`, and any backend under GPUEMU_WATCH=auto."""

from __future__ import annotations

import functools
import traceback
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import wrapt

from gpuemu_core.sdk.kernels import SUSPENDED, Function
from gpuemu_core.sdk.live import LiveSite, frameworks
from gpuemu_torch.graphs.sampling import Watching, note_unchecked, sampled
from gpuemu_torch.saved.compiler import own_backend

_KIND = "compiled graph"
_FOUND = types.SimpleNamespace(kind=None)  # what GPUEMU_WATCH=auto calls a graph, if it is on


def compile_and_check(
    graph: Any,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Function:
    """`mode` and `options` are Inductor's."""
    inductor = torch._TorchCompileInductorWrapper(mode, options and dict(options), None)
    return sampled(graph, example_inputs, inductor, Watching(dict(inductor.config)))


compile_and_check.__name__ = "gpuemu"


def watch_every_graph() -> None:
    _FOUND.kind = _KIND
    watch_decorated_graphs()


def note_graphs_made_ahead(aot_compile: types.ModuleType) -> None:
    """`aot_compile` calls its backend by itself, and what it has saved is loaded with no backend at all."""

    def noting(make: Function, function: Any, args: Any, kwargs: Any) -> None:
        make(*args, **kwargs)
        if not SUSPENDED.get():
            code = getattr(getattr(function, "_artifacts", None), "original_code", None)
            note_unchecked(_KIND, "it is compiled ahead of time", getattr(code, "co_name", None))

    if hasattr(getattr(aot_compile, "AOTCompiledFunction", None), "__post_init__"):
        wrapt.wrap_function_wrapper(aot_compile, "AOTCompiledFunction.__post_init__", noting)


@functools.cache
def watch_decorated_graphs() -> None:
    wrapt.wrap_function_wrapper("torch._dynamo.output_graph", "OutputGraph.call_user_compiler", _compile)


def _compile(compile: Function, output: Any, args: Any, kwargs: Any) -> Any:
    # What is exported or saved for later must be torch's own object. Compiled autograd takes its inputs in a list.
    is_kept = output.export or getattr(output, "package", None) is not None
    decorated = _decorated_caller()
    if is_kept or torch._dynamo.compiled_autograd.in_compiled_autograd_region:
        if _FOUND.kind and not output.export and not SUSPENDED.get():
            note_unchecked(_FOUND.kind, "it is compiled ahead of time, or by compiled autograd")
        return compile(*args, **kwargs)
    if decorated is None and _FOUND.kind is None:
        return compile(*args, **kwargs)
    kind = None if decorated else _FOUND.kind
    backend = output.compiler_fn
    watching = Watching(_options_of(backend), kind, decorated, backend=own_backend(backend))
    return sampled(args[0], args[1], compile, watching)


def _decorated_caller() -> LiveSite | None:
    """The decorator above torch.compile whose call this is. Finding it here costs that call nothing."""
    for frame, _ in traceback.walk_stack(None):
        site = frame.f_globals.get("_gpuemu_site")
        if isinstance(site, LiveSite) and site.request.is_bare and site.request.twin is None:
            return site if frameworks.adapter_named("torch").eager_twin(site.kernel) is not None else None
    return None


def _options_of(backend: Any) -> dict[str, Any]:
    while backend is not None and not isinstance(backend, torch._TorchCompileInductorWrapper):
        backend = getattr(backend, "_torchdynamo_orig_backend", None)
    return dict(backend.config) if backend else {}
