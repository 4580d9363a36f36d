"""A failed launch as data: its kernel by name, its grid, its arguments, and how they lay in memory."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.jit import JITFunction, KernelInterface

from gpuemu_core.sdk.basics import KernelFault, UsageError, dtypes
from gpuemu_core.sdk.kernels import DeviceRecord, Form, Layout, Saver, Verdict
from gpuemu_core.sdk.live import SITES, LiveSite, Request, judge_stopped
from gpuemu_core.sdk.saving import (
    Describer,
    Describes,
    Made,
    OpMade,
    Own,
    Saving,
    Slot,
    Unsaved,
    data,
    described_reference,
    is_defined_on_import,
    obstacle_in,
    saving,
    source_of,
)
from gpuemu_triton.live.capture import Capture, Described, Launched, Path, Place
from gpuemu_triton.live.judging import judge_launch

_OPTIONS = ("num_warps", "num_stages", "num_ctas")


@dataclass(frozen=True)
class _Built:
    kernel: Any
    launch: data.Launch


class TritonSaver(Saver):
    def described(self, value: Any, describer: Describes, path: str) -> data.Value:
        if isinstance(value, tl.constexpr):
            return describer.describe(value.value, path)
        return data.Constant("triton", _DTYPES[value.name]) if _is_dtype(value) else None

    def admits(self, value: Any) -> bool:
        return isinstance(value, KernelInterface) and isinstance(_innermost(value), JITFunction)

    def built(self, value: Own, build: Callable[[data.Value], Any], device: str) -> Any:
        if isinstance(value, data.Constant) and value.name in _DTYPES.values():
            return getattr(tl, value.name)
        if isinstance(value, data.Launch) and self.admits(kernel := build(value.kernel)):
            return _Built(kernel, value)
        raise UsageError("the record names something that is not a Triton kernel or dtype")

    def judged_launch(
        self, launch: Any, args: Sequence[Any], kwargs: Mapping[str, Any], request: Request
    ) -> Verdict:
        function, names, begun = _innermost(launch.kernel), launch.launch.names, []
        if launch.launch.is_decorated:
            sites = [site for site in list(SITES.values()) if _innermost(site.kernel) is function]
            if not sites:
                raise UsageError("its decorator is gone or switched off, and with it its reference")
            request = sites[-1].request

        def capturing(bound: dict[str, Any]) -> Any:
            begun.append(Capture(bound, launch.launch.grid, unlimited=True, lends=False))
            return launch.launch.grid

        try:
            compiled = type(function).run(function, *args, grid=capturing, warmup=False, **kwargs)
        except KernelFault as fault:
            return judge_stopped(DeviceRecord(findings=[fault]))
        launched = begun[-1].finish(compiled).renamed({own: name for name, own in names.items()})
        return judge_launch(replace(request, sources={}), set(), launched)

    def source(self, value: Own, spell: Callable[[data.Value], str], define: Callable[[str], str]) -> str:
        if isinstance(value, data.Launch):  # The arguments hold the config that an autotuner chose.
            own = define(
                "def NAME(kernel):\n    return NAME(kernel.fn) if hasattr(kernel.fn, 'arg_names') else kernel"
            )
            return f"{own}({spell(value.kernel)})"
        assert isinstance(value, data.Constant)
        define("import triton.language as tl")
        return f"tl.{value.name}"


def save_launch(site: LiveSite, launched: Launched) -> Saving:
    """Raises Unsaved."""
    compiled, request = launched.compiled, site.request
    function = _innermost(site.kernel) if isinstance(site.kernel, KernelInterface) else compiled.src.fn
    describer = Describer(keeps_values=bool(site.config.snapshots))
    describer.name_of(function.fn)  # Its file's string literals may be kept.
    tensors = _tensors(launched, describer)

    def argument(value: Any, path: Path) -> data.Value:
        if isinstance(value, Described):
            raise Unsaved("it takes a tensor descriptor")
        if isinstance(value, tuple):
            return data.Items("tuple", [argument(each, (*path, at)) for at, each in enumerate(value)])
        return tensors[path] if path in tensors else describer.describe(value)

    given = {name: argument(value, (at,)) for at, (name, value) in enumerate(launched.arguments.items())}
    options = {name: getattr(getattr(compiled, "metadata", None), name, None) for name in _OPTIONS}
    given = {name: value for name, value in options.items() if type(value) is int} | given
    reference, kernel = _reference(request, describer), _named(function)
    is_decorated = not request.is_bare and reference is None
    if is_decorated and request.target is not None:
        raise Unsaved("its reference is not at the top level of a file")
    names = {name: source.text for name, source in request.sources.items()}
    call = data.Call(data.Launch("triton", kernel, launched.grid, is_decorated, names), [], given)
    if obstacle := obstacle_in(call):
        raise Unsaved(f"it needs {obstacle}")
    way = data.Way(f"today's {kernel.target}", call, reference)
    return saving(describer, [way], "torch", is_twin=False, request=request)


def _reference(request: Request, describer: Describer) -> data.Call | data.OpCall | None:
    if request.is_bare:
        return None
    try:
        made = Made(request.reference) if request.op is None else OpMade(request.op, {})
        found = described_reference(describer, made)
    except (Unsaved, KeyError):  # an op that has no name
        return None
    return None if obstacle_in(found) else found


def _named(function: Any) -> data.Named:
    module = sys.modules.get(function.fn.__module__)
    source = source_of(module)
    for name, member in list(vars(module).items()) if source else ():
        is_it = isinstance(member, KernelInterface) and _innermost(member).fn.__code__ == function.fn.__code__
        if is_it and is_defined_on_import(module, name):  # type: ignore[arg-type]
            return data.Named(f"{source}:{name}")
    raise Unsaved(f"{function.fn.__qualname__} is not at the top level of a file")


def _tensors(launched: Launched, describer: Describer) -> dict[Path, data.Value]:
    """A kernel may reach whatever its arguments' allocations hold, so those are the inputs."""
    found: dict[Path, data.Value] = {}
    for memory, held in enumerate(launched.before):
        places = {path: at for path, at in launched.places.items() if at.memory == memory}
        first = next(iter(places.values()))
        if any(at.dtype != first.dtype for at in places.values()):
            raise Unsaved("arguments of different dtypes share memory")
        count = held.nbytes // dtypes.to_numpy(first.dtype).itemsize
        is_whole = all(_fills(at, count) and at.shape == first.shape for at in places.values())
        is_whole = is_whole and len({at.strides for at in places.values()}) == 1
        whole = first if is_whole else replace(first, offset=0, shape=(count,), strides=(1,))
        fetch = None if memory in launched.lent else functools.partial(_copy, whole, launched)
        slot = Slot(Form(whole.shape, whole.dtype, whole.strides, "cuda"), fetch=fetch)
        array = data.Array(describer.index_of(slot, first.name))
        for path, at in places.items():
            found[path] = array if is_whole else data.View("torch", array, at.shape, at.strides, at.offset)
    return found


def _copy(place: Place, launched: Launched) -> np.ndarray:
    return np.array(place.over(launched.before))


def _fills(place: Place, count: int) -> bool:
    return math.prod(place.shape) == count == Layout(place.shape, place.strides, place.offset).extent


def _innermost(kernel: Any) -> Any:
    while isinstance(getattr(kernel, "fn", None), KernelInterface):
        kernel = kernel.fn
    return kernel


def _is_dtype(value: Any) -> bool:
    return type(value) is tl.dtype and value.name in _DTYPES


_DTYPES = {each.name: name for name, each in vars(tl).items() if type(each) is tl.dtype}
