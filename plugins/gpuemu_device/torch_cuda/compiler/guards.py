"""Keeping Dynamo from serving compiled code to a call that it was not compiled for.

Its own guards are C++, to which an emulated "cuda" tensor is a CPU one on every arch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import GlobalStateSource
from torch._guards import Guard, TracingContext, tracing
from torch.utils.weak import TensorWeakRef

from gpuemu_device.patches import Patch, around
from gpuemu_device.recording import emulating
from gpuemu_device.torch_cuda.modes import is_compiling
from gpuemu_device.torch_cuda.storage import on_device, unobserved


def require(holds: Callable[[], bool], text: str) -> None:
    """The frame that is being compiled is compiled again for a call in which this does not hold."""

    def gpuemu_session(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [text], None)

    if context := TracingContext.try_get():
        context.guards_context.dynamo_guards.add(GlobalStateSource().make_guard(gpuemu_session))


def _arch() -> str | None:
    session = emulating()
    return session.arch.name if session and session.arch else None


def _ambient(original: Callable[[Any], None], graph: Any) -> None:
    original(graph)
    if is_compiling():
        arch = _arch()
        with tracing(graph.tracing_context):
            require(lambda: _arch() == arch, f"gpuemu emulates {arch}")


def _is_on_device(tensor: Any) -> bool:
    with unobserved():
        return on_device(tensor)


def _create(original: Callable[..., Any], guard: Any, builder: Any) -> Any:
    created = original(guard, builder)
    is_tensors = is_compiling() and guard.create_fn_name() == "TENSOR_MATCH"
    if is_tensors and not builder.check_fn_manager.output_graph.export:
        tensor = getattr(guard.create_fn, "keywords", {}).get("value")
        tensor = tensor() if isinstance(tensor, TensorWeakRef) else tensor
        cuda = _is_on_device(builder.get(guard) if tensor is None else tensor)
        builder.get_guard_manager(guard).add_lambda_guard(
            lambda given: _is_on_device(given) == cuda, [f"{guard.name}.is_cuda == {cuda}"], None
        )
    return created


def patches() -> list[Patch]:
    return [around(OutputGraph, "init_ambient_guards", _ambient), around(Guard, "create", _create)]
