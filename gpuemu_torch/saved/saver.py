"""PyTorch behind the saver interface."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from gpuemu_core.sdk.kernels import Function, Saver
from gpuemu_core.sdk.live import frameworks
from gpuemu_core.sdk.saving import Describes, Inputs, Own, data
from gpuemu_torch import snapshots
from gpuemu_torch.guard import compile_lock
from gpuemu_torch.saved import compiler, graphs, operators, recording
from gpuemu_torch.widening import uncompiled

_HALVES = ("float16", "bfloat16")
_STATE = ("_parameters", "_buffers", "_modules", "training")


class TorchSaver(Saver):
    can_trace = True

    def described(self, value: Any, describer: Describes, path: str) -> data.Value:
        if isinstance(value, torch.Size):
            return data.Items("tuple", list(value))
        if (found := graphs.constant(value)) is not None or not callable(value):
            return found
        if (name := operators.name_of(value)) and not name.startswith(operators.CUSTOM):
            return data.Constant("torch", name)
        source = frameworks.adapter_named("torch").eager_twin(value)
        if source is None or inspect.ismethod(value):
            return None
        if source is value:  # It was compiled in place.
            source = object.__new__(type(value))
            vars(source).update(vars(value), _compiled_call_impl=None)
        return compiler.compiled_as(value, source, describer, path)

    def state_of(self, value: Any) -> Mapping[str, Any] | None:
        if not isinstance(value, torch.nn.Module):
            return None
        usual, state = _usual_attributes(), dict[str, Any]()
        for name, part in list(vars(value).items()):
            if name.startswith("_forward_") and name in usual and part:
                state[name] = {str(number): hook for number, hook in part.items()}
            elif name in _STATE or not (name in usual or name.startswith("__gpuemu")):
                state[name] = part
        if "forward" not in state and _is_patched(type(value)):
            state["forward"] = types.MethodType(type(value).forward, value)
        return state

    def initialise(self, value: Any) -> None:
        if isinstance(value, torch.nn.Module):
            torch.nn.Module.__init__(value)

    def admits(self, value: Any) -> bool:
        if isinstance(value, torch._library.custom_ops.CustomOpDef):
            return not value._init_fn.__module__.startswith("torch.")
        is_layer = isinstance(value, type) or getattr(value, "__name__", None) == "forward"
        return is_layer and str(getattr(value, "__module__", "")).startswith("torch.nn.modules.")

    def built(self, value: Own, build: Callable[[data.Value], Any], device: str) -> Any:
        if isinstance(value, data.Constant):
            return graphs.constant_named(value.name, device)
        if isinstance(value, data.View):
            return build(value.memory).as_strided(value.shape, value.strides, value.offset)
        if isinstance(value, data.Program):
            from gpuemu_torch.layers.saving import run_layer

            return run_layer
        if isinstance(value, data.Graph):
            return graphs.to_fx(value, build).forward
        if isinstance(value, data.Compiled):
            source = value.function
            is_graph = isinstance(source, data.Graph)
            function = graphs.to_fx(source, build, to_compile=True).forward if is_graph else build(source)  # type: ignore[arg-type]
            return compiler.compiled(value, function, build)
        return super().built(value, build, device)

    def as_weight(self, array: Any) -> Any:
        return torch.nn.Parameter(array, requires_grad=False) if torch.is_tensor(array) else array

    @contextlib.contextmanager
    def running(self, mode: str | None, device: str) -> Iterator[None]:
        # The cache's key does not cover a patched lowering: it could show a fault that is gone, or hide one.
        os.environ.update(TORCHINDUCTOR_FX_GRAPH_CACHE="0", TORCHINDUCTOR_AUTOGRAD_CACHE="0")
        if "torch._inductor.config" in sys.modules:
            torch._inductor.config.fx_graph_cache = False
        if device != "cpu":
            torch.backends.cuda.matmul.fp32_precision = "tf32" if mode == "tf32" else "ieee"
        with torch.no_grad(), _autocast(mode, "cpu" if device == "cpu" else "cuda"):
            yield

    def aside(self, device: str, arrays: Sequence[Any]) -> contextlib.AbstractContextManager[object]:
        on_gpu = [each for each in arrays if torch.is_tensor(each) and each.is_cuda]
        if device != "cuda":
            return contextlib.nullcontext()
        return snapshots.aside(on_gpu[0] if on_gpu else torch.empty(0, device="cuda"))

    def trace(self, run: Callable[[], Any], inputs: Inputs, mode: str | None) -> data.Call:
        on_gpu = any(torch.is_tensor(each) and each.is_cuda for each in inputs.given)
        # A compilation patches nn.Module for the whole process, and would trace this thread's calls too.
        lock = compile_lock() or contextlib.nullcontext()
        with lock, torch.no_grad(), uncompiled(), _autocast(mode, "cuda" if on_gpu else "cpu"):
            return recording.record(run, inputs)

    def labelled_values(self, function: Function, args: Sequence[Any]) -> dict[str, Any]:
        return dict(graphs.labelled_values(function.__self__, args))  # type: ignore[attr-defined]

    def source(self, value: Own, spell: Callable[[data.Value], str], define: Callable[[str], str]) -> str:
        define("import math\nimport operator\nimport torch")
        if isinstance(value, data.Constant):
            devices = {"device.cpu": "torch.device('cpu')", "device.gpu": "torch.device('cuda')"}
            graphs.constant_named(value.name, "cpu")
            name = (
                value.name
                if value.name.startswith(("torch.", "operator.", "math."))
                else f"torch.{value.name}"
            )
            return devices.get(value.name, name)
        if isinstance(value, data.View):
            return f"{spell(value.memory)}.as_strided({value.shape}, {value.strides}, {value.offset})"
        if isinstance(value, data.Program):
            define("import gpuemu_torch.layers.saving")
            return "gpuemu_torch.layers.saving.run_layer"
        if isinstance(value, data.Graph):
            return define(graphs.source_of_graph(value, spell))
        assert isinstance(value, data.Compiled)
        define("import torch._inductor.config")
        define("torch._inductor.config.fx_graph_cache = False")
        for name, setting in compiler.checked_options(value).items():
            define(f"torch._inductor.config.{name} = {spell(setting)}")
        for name, named in value.lowerings.items():
            place, own = f"torch._inductor.lowering.lowerings[{graphs.spelling(name)}]", spell(named)
            define("import inspect\nimport torch._inductor.lowering")
            define(f"if {own} is not inspect.unwrap({place}):\n    {place} = {own}")
        if value.is_compiled:
            return spell(value.function)
        backend = "" if value.backend is None else f", backend={spell(value.backend)}"
        return f"torch.compile({spell(value.function)}, dynamic={value.dynamic}{backend})"

    def backward_source(self, call: str) -> str:
        return (
            "[array.requires_grad_() for array in arrays if array.is_floating_point()]\n"
            f"results = [each for each in torch.utils._pytree.tree_leaves({call}) if each.requires_grad]\n"
            "torch.manual_seed(0)\n"
            "torch.autograd.backward(results, [torch.randn_like(each) for each in results])"
        )

    def mode_source(self, mode: str | None, device: str) -> str | None:
        kind = "cpu" if device == "cpu" else "cuda"
        return f"torch.autocast({kind!r}, torch.{mode})" if mode in _HALVES else None

    def array_source(self, values: str, given: data.Input, device: str, define: Callable[[str], str]) -> str:
        define("import torch")
        made = f"torch.as_tensor({values}).to(torch.{given.dtype})"
        where = "'cuda'" if device != "cpu" and given.place == "device" else "'cpu'"
        if given.strides in (None, torch.empty(given.shape, device="meta").stride()) or 0 in given.strides:
            return f"{made}.to({where})"
        empty = (
            f"torch.empty_strided({given.shape}, {given.strides}, dtype=torch.{given.dtype}, device={where})"
        )
        return f"{empty}.copy_({made})"


@functools.cache
def _usual_attributes() -> frozenset[str]:
    return frozenset({*vars(torch.nn.Module()), "_compiled_call_impl"})


def _is_patched(kind: Any) -> bool:
    """Another process would get the class as its file defines it."""
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    is_torchs = str(getattr(kind.forward, "__globals__", {}).get("__name__")).startswith("torch.")
    return (
        code is not None
        and not is_torchs
        and all(code.co_qualname != f"{x.__qualname__}.forward" for x in kind.__mro__)
    )


def _autocast(mode: str | None, device: str) -> contextlib.AbstractContextManager[object]:
    if mode not in _HALVES:
        return contextlib.nullcontext()
    return torch.autocast(device, getattr(torch, mode), cache_enabled=False)  # type: ignore[no-any-return]
