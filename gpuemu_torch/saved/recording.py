"""Tracing a function to operators, on one thread of a live process.

torch's own tracers patch nn.Module for the whole process, and would fold the values that they meet into the graph.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves

from gpuemu_core.sdk.live import trees
from gpuemu_core.sdk.saving import Inputs, Unsaved, data
from gpuemu_torch.guard import draws
from gpuemu_torch.saved import graphs, operators
from gpuemu_torch.widening import ThreadMode

_READS_VALUES = "what it does depends on its values"
# These hand elements to Python without calling an operator.
_ESCAPES = frozenset(
    {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "__repr__"}
)
_ATTENTION = "scaled_dot_product_attention"


def record(run: Callable[[], Any], inputs: Inputs) -> data.Call:
    recorder = _Recorder(inputs)
    devices = [each.device for each in _tensors(inputs.given) if each.is_cuda and inputs.is_reference]
    try:
        with _Functions(recorder, next(iter(devices), None)), recorder:
            result = run()
    finally:
        if recorder.refusal is not None:  # even if the code caught it
            raise Unsaved(recorder.refusal)
    recorder.writer.label_by_content()
    return recorder.writer.call(graphs.literal(_plain(result), recorder.value_of))


class _Recorder(ThreadMode):
    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self.writer, self._inputs = graphs.Writer(), inputs
        self.refusal: str | None = None
        self.is_paused = False
        # Each tensor is kept, so that its memory does not come to stand for another.
        self._known: dict[Hashable, tuple[data.Value, Any]] = {}
        for array in _tensors(inputs.given):
            self._known[_identity(array)] = data.Array(inputs.index_of(array)), array
        self._own = {_memory(array) for array in _tensors(inputs.private)}

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason
        raise Unsaved(reason)

    def value_of(self, tensor: Any) -> data.Value:
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            self.refuse(f"an operator is given a {type(tensor).__name__}")
        if _identity(tensor) not in self._known:
            self._known[_identity(tensor)] = data.Array(self._inputs.index_of(tensor)), tensor
        return self._known[_identity(tensor)][0]

    def step(self, function: Any, args: Any, kwargs: Any, *, writes: bool = False) -> Any:
        if (op := operators.name_of(function)) is None:
            self.refuse(f"it calls {function}")
        try:
            if str(op).startswith(operators.CUSTOM):
                files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)]
                self.writer.imports = list({*self.writer.imports, *graphs.home_of(function, files)})
            use = self.writer.add(str(op), args, kwargs, self.value_of, writes=writes)
        except Unsaved as reason:
            self.refuse(str(reason))
        result = function(*args, **kwargs)
        self._note(result, use)
        self._own |= set(map(_memory, _tensors(result))) - set(map(_memory, _tensors((args, kwargs))))
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if self.is_paused or func.namespace in ("profiler", "prim"):
            return func(*args, **kwargs)
        if name == "lift_fresh":
            return self._literal(args[0])
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        if torch.Tag.nondeterministic_seeded in func.tags and draws(name, given):
            self.refuse("it draws random numbers")
        written = [
            given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write
        ]
        if any(_memory(tensor) not in self._own for tensor in _tensors(written)):
            self.refuse("it writes to the program's state")
        is_masked = name != "index" or any(each.dtype == torch.bool for each in _tensors(args[1]))
        if torch.Tag.dynamic_output_shape in func.tags and is_masked:
            self.refuse(_READS_VALUES)
        return self.step(func, args, kwargs, writes=bool(written))

    def _literal(self, tensor: Any) -> Any:
        """One number is as much a part of the code as a Python scalar. More may be somebody's data."""
        if tensor.numel() > 1:
            self.refuse("it makes a tensor from a list")
        fill = tensor.item() if tensor.numel() else 0
        settings = {"dtype": tensor.dtype, "device": tensor.device}
        return self.step(torch.ops.aten.full.default, (list(tensor.shape), fill), settings)

    def _note(self, result: Any, use: data.Use) -> None:
        if isinstance(result, torch.Tensor):
            self._known[_identity(result)] = use, result
        elif isinstance(result, tuple | list):
            for at, part in enumerate(result):
                self._note(part, self.writer.add("operator.getitem", (use, at), {}, lambda same: same))
        elif result is not None:
            self.refuse(_READS_VALUES)


class _Functions(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, recorder: _Recorder, device: Any) -> None:
        """With `device`, every tensor is made there."""
        super().__init__()
        self._recorder, self._device = recorder, device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, recorder = kwargs or {}, getattr(func, "__name__", ""), self._recorder
        if self._device is not None and func in _device_constructors():
            kwargs = {**kwargs, "device": self._device}
        if name in _ESCAPES:
            recorder.refuse(_READS_VALUES)
        if isinstance(func, torch._ops.HigherOrderOperator) and name != "custom_function_call":
            recorder.refuse(f"it calls {name}")
        if name != _ATTENTION or kwargs.get("dropout_p") or any(args[4:5]):
            return func(*args, **kwargs)
        # Below this, each device has an operator of its own, which no other can run.
        if torch.is_autocast_enabled(device := _tensors((args, kwargs))[0].device.type):
            dtype = torch.get_autocast_dtype(device)
            args = [x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in args]
        recorder.is_paused = True
        try:
            return recorder.step(func, args, kwargs)
        finally:
            recorder.is_paused = False


def _plain(result: Any) -> Any:
    """Under the names that a check gives to results."""
    if isinstance(result, Mapping):
        return {key: _plain(part) for key, part in result.items()}
    if isinstance(result, tuple | list):
        return tuple(map(_plain, result))
    if result is None or isinstance(result, torch.Tensor | int | float):
        return result
    return {path.removeprefix("output_"): value for path, value in trees.results(result)}


def _tensors(value: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _memory(tensor: Any) -> int:
    with torch._C.DisableTorchFunction():
        return int(tensor.untyped_storage()._cdata)


def _identity(tensor: Any) -> Hashable:
    return _memory(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
