"""PyTorch behind the live adapter interface."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gpuemu_core.sdk.basics import dtypes
from gpuemu_core.sdk.kernels import (
    Draws,
    Fetch,
    Form,
    Function,
    LiveAdapter,
    Loan,
    NotNow,
    Onlooker,
    Selection,
    Tracker,
    Unchecked,
)
from gpuemu_core.sdk.live import LiveSite
from gpuemu_torch import backward, graph_calls, snapshots
from gpuemu_torch.arrays import from_numpy
from gpuemu_torch.as_called import AsCalled
from gpuemu_torch.draws import TorchDraws
from gpuemu_torch.guard import Guarded, compile_lock
from gpuemu_torch.lent import TorchLoan
from gpuemu_torch.onlooker import TorchOnlooker

_SYMBOLIC = (
    torch.fx.Proxy,
    torch._subclasses.FakeTensor,
    torch._subclasses.functional_tensor.FunctionalTensor,
)
# With its public attributes, all that a graph's code reads. The rest describes the graph, and is large.
_STATE = ("_parameters", "_buffers", "_modules")
_FORMATS = {"tf32": "tf32", "bf16": "bfloat16"}


class TorchLive(LiveAdapter):
    framework = "torch"

    def __init__(self) -> None:
        graph_calls.install()

    def eager_twin(self, kernel: Any) -> Function | None:
        if _is_compiled_module(kernel):
            return kernel._orig_mod  # type: ignore[no-any-return]
        if isinstance(kernel, torch.nn.Module) and vars(kernel).get("_compiled_call_impl"):
            return kernel  # type: ignore[no-any-return]
        if isinstance(kernel, types.MethodType):
            twin = self.eager_twin(kernel.__func__)
            return twin and types.MethodType(twin, kernel.__self__)
        marks = vars(kernel) if isinstance(kernel, types.FunctionType) else {}
        # functools.wraps copies the marks to a wrapper, which may do more than the compiled function does.
        is_own = marks.get("_torchdynamo_wrapper_id", id(kernel)) == id(kernel)
        if is_own and "get_compiler_config" in marks and not marks.get("_torchdynamo_disable"):
            return marks.get("_torchdynamo_orig_callable")
        return None

    def wrap(self, kernel: Any, site: LiveSite) -> Any:
        if self.eager_twin(kernel) is not None and site.request.is_bare:
            from gpuemu_torch.backend import watch_decorated_graphs  # Importing Inductor's hooks takes time.

            watch_decorated_graphs()
        if backward.has_own_setup(kernel):
            backward.follow_contexts(kernel, site.checked)
            return kernel
        if not isinstance(kernel, torch.nn.Module) or self.eager_twin(kernel) is None:
            return None
        entry = "forward" if _is_compiled_module(kernel) else "_compiled_call_impl"
        vars(kernel)[entry] = site.checked(getattr(kernel, entry))
        return kernel

    def owns(self, kind: type) -> bool:
        return issubclass(kind, torch.Tensor | torch.fx.Proxy)

    def is_tracer(self, kind: type) -> bool:
        return issubclass(kind, _SYMBOLIC)

    def is_compiling(self) -> bool:
        lock = compile_lock()
        if lock is not None and lock.acquire(blocking=False):
            lock.release()
            return False
        return lock is not None

    def key_function(self, kind: type) -> Callable[[Any], Hashable]:
        # A class that was first seen in evaluation, or in a checkpoint's first run, has a backward pass to check.
        is_recording = torch.is_grad_enabled
        return lambda tensor: (
            tensor.shape,
            tensor.stride(),
            tensor.dtype,
            tensor.is_cpu,
            tensor.requires_grad,
            is_recording(),
        )

    def form(self, array: Any) -> Form:
        if torch.nn.parameter.is_lazy(array):
            raise NotNow("not initialised")
        if (
            isinstance(array, _SYMBOLIC)
            or array.is_meta
            or torch._C._functorch.is_functorch_wrapped_tensor(array)
            or torch._C._functorch.is_legacy_batchedtensor(array)
        ):
            raise NotNow("traced")
        if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise Unchecked("tensor subclass")
        if array.layout != torch.strided or array.is_nested:
            raise Unchecked("not a dense tensor")
        if (dtype := str(array.dtype).removeprefix("torch.")) not in dtypes.NAMES:
            raise Unchecked("unsupported dtype")
        device = array.device.type
        is_emulated = device == "cuda" and snapshots.is_on_host(array)
        return Form(tuple(array.shape), dtype, tuple(array.stride()), "emulated" if is_emulated else device)

    def prepare(self, arrays: Sequence[Any]) -> str | None:
        is_traced = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
        if is_traced or torch.jit.is_tracing() or ((lock := compile_lock()) and lock._is_owned()):
            raise NotNow("traced")
        tensors = [array for array in arrays if isinstance(array, torch.Tensor)]
        devices = {tensor.device.type for tensor in tensors}
        if "cuda" in devices and torch.cuda.is_current_stream_capturing():
            raise NotNow("capturing a CUDA graph")
        for device in devices:
            if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
                return dtypes.canonical(torch.get_autocast_dtype(device))
        backend = torch.backends.cuda if "cuda" in devices else torch.backends.mkldnn
        return _FORMATS.get(backend.matmul.fp32_precision)

    def onlooker(self, inputs: Sequence[Any]) -> Onlooker | None:
        tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
        on_gpu = (each for each in tensors if each.is_cuda and not snapshots.is_on_host(each))
        return TorchOnlooker(tensors) if any(each.dtype == torch.float32 for each in on_gpu) else None

    def track(self, args: Sequence[Any], arrays: Sequence[Any], *, has_state: bool) -> Tracker | None:
        has_state = has_state or any(isinstance(each, torch.nn.Module) for each in args)
        return backward.track(args, arrays, has_state=has_state)

    def draws(self, arrays: Sequence[Any]) -> Draws | None:
        return TorchDraws(arrays)

    def snapshot(self, array: Any, selection: Selection) -> Fetch:
        return snapshots.snapshot(array, selection)

    def is_weight(self, array: Any) -> bool:
        return isinstance(array, torch.nn.Parameter)

    def lend(self, array: Any) -> Loan:
        return TorchLoan(from_numpy(array) if isinstance(array, np.ndarray) else array)

    def memory_of(self, array: Any) -> Hashable | None:
        return int(array.untyped_storage()._cdata)

    def revision(self, array: Any) -> Hashable | None:
        with torch._C.DisableTorchFunction():
            return 0 if array.is_inference() else int(array._version)

    def as_real(self, array: Any) -> Any:
        if not isinstance(array, torch.Tensor) or not array.is_complex() or array.layout != torch.strided:
            return None
        return torch.view_as_real(array.detach().resolve_conj())

    def as_complex(self, pairs: Any) -> Any:
        return torch.view_as_complex(pairs)

    def as_called(self, twin: Function, arrays: Mapping[str, Any]) -> Function:
        return AsCalled(twin, arrays)

    def expand(self, value: Any) -> tuple[Mapping[str, Any], Callable[[Mapping[str, Any]], Any]] | None:
        if _is_compiled_module(value):
            return {"_": value._orig_mod}, lambda parts: parts["_"]
        if isinstance(value, torch.jit.ScriptModule):
            return {}, lambda _: value
        if isinstance(value, torch.nn.Module) and vars(value).get("_compiled_call_impl"):
            return {**vars(value), "_compiled_call_impl": None}, lambda parts: _module_of(type(value), parts)
        if isinstance(value, torch.fx.GraphModule):
            held = {name: part for name, part in vars(value).items() if name in _STATE or name[0] != "_"}
            held.pop("meta", None)
            return held, lambda parts: _module_of(type(value), {**vars(value), **parts})
        return None

    def guarded(self, reference: Function) -> Function:
        return Guarded(reference)


def _is_compiled_module(value: Any) -> bool:
    # Importing the compiler takes seconds, and nothing is compiled before it has been.
    compiled = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ())
    return isinstance(value, compiled)


def _module_of(kind: type, parts: Mapping[str, Any]) -> Any:
    module: Any = object.__new__(kind)
    vars(module).update(parts)
    return module
