"""Running a reference inside a live process, where it must change nothing."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gpuemu_core.sdk.basics import dtypes
from gpuemu_core.sdk.kernels import Function, Unchecked
from gpuemu_core.sdk.live import checks, trees
from gpuemu_torch.flex import flex_attention
from gpuemu_torch.lent import copied
from gpuemu_torch.widening import PRODUCTS, ThreadMode, is_widening

_HALVES = (torch.float16, torch.bfloat16)
_LISTS, _CONTAINERS = (list, tuple), (list, tuple, dict)
_DEVICES = ("cpu", "cuda")
_OWN = ("aten", "prim", "prims", "profiler")
_UNINITIALISED = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})
# Operators that return positions, which a tie leaves open. `argmax` and `max` promise the first.
_RANKING = frozenset({"topk", "sort", "kthvalue", "median", "mode"})
# Small arguments can have a product that would take all the host's memory in float64.
_PRODUCTS, _LARGEST_PRODUCT = frozenset({"mm", "bmm", "addmm", "baddbmm"}), 2**28
_COLLECTIVE = re.compile(r"all_?(reduce|gather|(to|2)_?all)|reduce_?scatter")
_SCATTERING = frozenset({"index_put", "scatter", "index_copy"})


def _while_loop(condition: Any, body: Any, carried: Any, others: Any) -> Any:
    while condition(*carried, *others):
        carried = body(*carried, *others)
    return carried


# Operators of Dynamo's graphs that hold other graphs. Dispatch modes cannot see into them.
_HIGHER_ORDER: Mapping[str, Callable[..., Any]] = {
    "cond": lambda predicate, yes, no, operands: (yes if predicate else no)(*operands),
    "while_loop": _while_loop,
    "flex_attention": flex_attention,
    "tag_activation_checkpoint": lambda body, *operands, **options: body(*operands),
    "invoke_subgraph": lambda body, identifier, *operands: body(*operands),
    "wrap": lambda body, *operands, **options: body(*operands),
}


def compile_lock() -> Any:
    return getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", None)


class Guarded:
    def __init__(self, reference: Function) -> None:
        self.__wrapped__ = reference
        self.precision: str | None = None
        self.doubt: str | None = None
        self.is_strict, self.multiplies = True, False
        # The dtypes whose bits the code reinterprets, in order, as seen when it ran in its own dtypes.
        self.reinterpreted: list[Any] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        autocasting = {device: torch.is_autocast_enabled(device) for device in _DEVICES}
        try:
            # A compilation patches nn.Module for the whole process, and would trace this thread's calls too.
            operators = _Operators(self, (args, kwargs))
            with compile_lock() or contextlib.nullcontext(), _Functions(self), operators:
                result = self.__wrapped__(*args, **kwargs)
            operators.note_use([value for _, value in trees.results(result)] if operators.tied else ())
            return result
        finally:
            # A graph enters and leaves autocast in separate steps, and may have raised between them.
            for device, enabled in autocasting.items():
                torch.set_autocast_enabled(device, enabled)

    def narrow(self, name: str) -> None:
        self.precision = max(filter(None, (self.precision, name)), key=dtypes.unit)


class _Functions(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, guarded: Guarded) -> None:
        super().__init__()
        self._guarded = guarded

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for device in filter(torch.is_autocast_enabled, _DEVICES):
            self._guarded.narrow(dtypes.canonical(torch.get_autocast_dtype(device)))
            self._guarded.is_strict = False  # Each device has its own rules for it.
        # What is computed outside torch is not seen.
        self._guarded.multiplies |= getattr(func, "__name__", "") in ("numpy", "__array__", "tolist")
        # The exception is how vmap calls an autograd function, whose steps are ordinary ones.
        if isinstance(func, torch._ops.HigherOrderOperator) and func.name() != "custom_function_call":
            if func.name() not in _HIGHER_ORDER:
                raise Unchecked(f"{func.name()} has no float64 twin")
            with self:
                return _HIGHER_ORDER[func.name()](*args, **kwargs)
        return func(*args, **kwargs)


class _Operators(ThreadMode):
    def __init__(self, guarded: Guarded, arguments: Any) -> None:
        super().__init__()
        self._guarded, self._own = guarded, set(map(_memory, _tensors(arguments)))
        # Positions that a tie left open, by their memory. They matter only if they are used.
        self.tied: dict[int, tuple[str, Any]] = {}
        self._formats = iter(guarded.reinterpreted) if is_widening() else None
        if self._formats is None:
            guarded.reinterpreted.clear()

    def note_use(self, values: Any) -> None:
        for tensor in _tensors(values) if self.tied else ():
            if _memory(tensor) in self.tied:
                self._guarded.doubt = f"{self.tied[_memory(tensor)][0]} met a tie"

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, guarded = func.overloadpacket.__name__.rstrip("_"), self._guarded
        given = dict(zip(_parameters(func), args, strict=False)) | kwargs
        if torch.Tag.nondeterministic_seeded in func.tags and draws(name, given):
            raise Unchecked("random")
        for target in _tensors([given.get(written) for written in _written(func)]):
            if _memory(target) not in self._own:
                raise Unchecked("writes to the program's state")
        if given.get("dtype") in _HALVES:
            guarded.narrow(dtypes.canonical(given["dtype"]))
        if name == "convolution" and _convolves_in_tf32():
            guarded.narrow("tf32")
        if name in _PRODUCTS and _product_size(given) > _LARGEST_PRODUCT:
            raise Unchecked(checks.TOO_LARGE)
        self.note_use((args, kwargs))
        if func is torch.ops.aten.view.dtype and (bits := self._reinterpret(*args)) is not None:
            return bits
        is_tied = name in _RANKING and _meets_a_tie(name, given)
        try:
            result = func(*args, **kwargs) if func.namespace in _OWN else self._inside(func, args, kwargs)
        except NotImplementedError as error:
            raise Unchecked(f"{func.overloadpacket.__name__} has no float64 twin") from error
        guarded.multiplies = guarded.multiplies or _multiplies(func, name, args, result)
        guarded.doubt = guarded.doubt or _doubt(name, given, result)
        if is_tied and isinstance(result, tuple):
            self.tied[_memory(result[1])] = name, result[1]
            if "indices" in given:  # Written to the caller's own tensor.
                self.note_use(result)
        if name in _UNINITIALISED and result.is_floating_point():
            guarded.is_strict = False
            result.fill_(torch.nan)  # What is never written is then never judged.
        elif name in _UNINITIALISED and func.namespace == "aten":
            result.zero_()
        if name == "lift_fresh" or not (func.is_view or func._schema.is_mutable):
            seen = set(map(_memory, _tensors((args, kwargs)))) if name != "lift_fresh" else set()
            self._own |= set(map(_memory, _tensors(result))) - seen
        return result

    def _reinterpret(self, tensor: Any, target: Any) -> Any:
        """In float64 a view of a float's bits has to be a copy, so neither side may be written to afterwards."""
        if self._formats is None:
            self._guarded.reinterpreted.append((tensor.dtype, target))
            return None
        source, wanted = next(self._formats, (None, None))
        if source is None or wanted != target or not (source.is_floating_point or target.is_floating_point):
            return None
        self._own.discard(_memory(tensor))
        if target in _HALVES:
            self._guarded.narrow(dtypes.canonical(target))
        with torch._C._DisableTorchDispatch():
            bits = tensor.to(source, copy=True).view(target)
            return bits.double() if target in (*_HALVES, torch.float32) else bits

    def _inside(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A custom operator's own steps are guarded and widened too: it may write to the program's cache."""
        if is_collective(func.namespace, func.overloadpacket.__name__):
            raise Unchecked("talks to other processes")  # One rank's extra collective would hang them all.
        if any(isinstance(value, str) for value in (*args, *kwargs.values())):
            raise Unchecked(f"{func.overloadpacket.__name__} may look up state by name")
        args, kwargs = copied((args, kwargs))  # Its body may be native code.
        with self:
            return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


def is_collective(namespace: str, name: str) -> bool:
    """An engine's own may take its group as a number, and is then known only by its name."""
    return "c10d" in namespace or namespace == "symm_mem" or bool(_COLLECTIVE.search(name))


def _multiplies(func: Any, name: str, args: Any, result: Any) -> bool:
    """A product may also be spelt as the sum of an outer one."""
    if name == "mul":
        return all(result.numel() > each.numel() for each in _tensors(args))
    return func.namespace not in _OWN or _names_a_product(name)


@functools.cache
def _names_a_product(name: str) -> bool:
    return any(word in name for word in PRODUCTS)


def _product_size(given: Mapping[str, Any]) -> int:
    left = given.get("mat1", given.get("batch1", given["self"]))
    return int(left.shape[:-1].numel() * given.get("mat2", given.get("batch2")).shape[-1:].numel())


def draws(name: str, given: Mapping[str, Any]) -> bool:
    if "rrelu" in name:
        return bool(given.get("training"))
    if "attention" in name:
        return bool(given.get("dropout_p"))
    return not ("dropout" in name and (given.get("train") is False or given.get("p") == 0))


def _doubt(name: str, given: Mapping[str, Any], result: Any) -> str | None:
    if name == "as_strided" and given.get("storage_offset") is not None:
        return "the reference depends on where its inputs lie in memory"
    if name == "as_strided" and not given["self"].is_contiguous():
        return "the reference depends on its inputs' strides"
    if name == "_to_copy" and torch.is_tensor(given["self"]) and _overflows(given["self"], result.dtype):
        return "a cast to an integer is out of range, and each device has its own answer"
    is_ordered = not (given.get("accumulate") or given.get("reduce") or "value" in given)
    if name in _SCATTERING and is_ordered and _overwrites(name, given, result):
        return f"{name} names a place twice"
    return None


def _overflows(values: Any, target: Any) -> bool:
    if (
        not values.is_floating_point()
        or target.is_floating_point
        or target.is_complex
        or target == torch.bool
    ):
        return False
    limits, values = torch.iinfo(target), values.double()
    return not bool(((values > limits.min - 1.0) & (values < limits.max + 1.0)).all())


def _meets_a_tie(name: str, given: Mapping[str, Any]) -> bool:
    if given.get("stable") or not given["self"].dim():
        return False
    axis = given.get("dim", -1)
    ordered = given["self"].sort(dim=axis, descending=given.get("largest", True)).values
    count = min(ordered.shape[axis], given["k"] + 1) if name == "topk" else ordered.shape[axis]
    if count < 2:
        return False
    one, next_one = ordered.narrow(axis, 0, count - 1), ordered.narrow(axis, 1, count - 1)
    return bool(((one == next_one) | (one.isnan() & next_one.isnan())).any())


def _overwrites(name: str, given: Mapping[str, Any], result: Any) -> bool:
    """Whether one of the values is gone, since another was written to its place."""
    if name == "index_put":
        found, values = torch.ops.aten.index(result, given["indices"]), given["values"]
    elif name == "scatter":
        index = torch.atleast_1d(given["index"])
        found = torch.atleast_1d(result).gather(given["dim"], index)
        values = torch.atleast_1d(given["src"])[tuple(map(slice, index.shape))]
    else:
        found, values = result.index_select(given["dim"], given["index"]), given["source"]
    found, values = found.double(), values.double()
    return bool(((found != values) & ~(found.isnan() & values.isnan())).any())


def _convolves_in_tf32() -> bool:
    return bool(torch.cuda.is_initialized() and torch.backends.cudnn.conv.fp32_precision == "tf32")


@functools.cache
def _parameters(func: Any) -> list[str]:
    return [argument.name for argument in func._schema.arguments]


@functools.cache
def _written(func: Any) -> list[str]:
    return [a.name for a in func._schema.arguments if a.alias_info is not None and a.alias_info.is_write]


def _tensors(value: Any) -> list[Any]:
    """Torch's own walk would take a third of the time of a small check."""
    found = []
    for part in (
        value.values() if isinstance(value, dict) else value if isinstance(value, _LISTS) else [value]
    ):
        if isinstance(part, torch.Tensor):
            found += [part] * (part.layout == torch.strided)
        elif isinstance(part, _CONTAINERS) and part:
            found += _tensors(part)
    return found


def _memory(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)
