"""Where torch.compile hands a graph over: `backend="gpuemu"`, and any backend under GPUEMU_WATCH=auto."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
import wrapt

from gpuemu_core.sdk.kernels import Function
from gpuemu_torch.graphs.sampling import Watching, sampled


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


@functools.cache
def watch_every_graph(output_graph: ModuleType) -> None:
    wrapt.wrap_function_wrapper(output_graph.OutputGraph, "call_user_compiler", _compile)


def _compile(compile: Function, output: Any, args: Any, kwargs: Any) -> Any:
    # What is exported or saved for later must be torch's own object. Compiled autograd takes its inputs in a list.
    is_kept = output.export or getattr(output, "package", None) is not None
    if is_kept or torch._dynamo.compiled_autograd.in_compiled_autograd_region:
        return compile(*args, **kwargs)
    return sampled(args[0], args[1], compile, Watching(_options_of(output.compiler_fn), "compiled graph"))


def _options_of(backend: Any) -> dict[str, Any]:
    while backend is not None and not isinstance(backend, torch._TorchCompileInductorWrapper):
        backend = getattr(backend, "_torchdynamo_orig_backend", None)
    return dict(backend.config) if backend else {}
