"""How Dynamo reads the emulator's stand-ins for `torch.cuda`: as it reads the real things, where that can be."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import trace_rules, utils
from torch._dynamo.source import CurrentStreamSource
from torch._dynamo.variables import SkipFunctionVariable, TorchInGraphFunctionVariable
from torch._dynamo.variables.builder import VariableBuilder

from gpuemu_device.patches import Patch, around, replaced_by
from gpuemu_device.recording import unsupported
from gpuemu_device.torch_cuda.cuda_api import Properties
from gpuemu_device.torch_cuda.modes import is_compiling

utils.common_constant_types.add(Properties)

_STREAMS = ("Stream", "Event", "StreamContext", "stream", "set_stream", "current_stream", "default_stream")
_NATIVE = torch._C.Stream, torch._C.Event
_NO_STREAMS = "streams and events inside a compiled function cannot be emulated; use them around it"


def _is_about_streams(value: Any) -> bool:
    named = [getattr(torch.cuda, name) for name in _STREAMS] + [torch.accelerator.current_stream]
    is_class = isinstance(value, type) and issubclass(value, _NATIVE)
    is_instance = isinstance(value, (*_NATIVE, torch.cuda.StreamContext))
    return is_class or is_instance or any(value is each for each in named)


def _wrap(original: Callable[..., Any], builder: Any, value: Any) -> Any:
    if not is_compiling():
        return original(builder, value)
    # On a GPU they go into the graph, and the generated code switches streams by itself.
    if _is_about_streams(value) and not isinstance(builder.source, CurrentStreamSource):
        raise unsupported(_NO_STREAMS)
    real = replaced_by(value)
    if real is None:
        return original(builder, value)
    is_known = trace_rules.lookup(real) is TorchInGraphFunctionVariable
    kind = TorchInGraphFunctionVariable if is_known else SkipFunctionVariable
    return kind.create_with_source(value, source=builder.source)


def patches() -> list[Patch]:
    return [around(VariableBuilder, "_wrap", _wrap)]
