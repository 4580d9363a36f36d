"""Making a call of a layer again from flat inputs: by its reference, or by its own code."""

from __future__ import annotations

import functools
import re
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gpuemu_core.sdk.kernels import Function, Unchecked
from gpuemu_torch.layers.attention import Attend
from gpuemu_torch.layers.calls import CACHE, Call, is_cache, leaves, mapped
from gpuemu_torch.layers.known import Kind
from gpuemu_torch.layers.site import MISFIT, ROWS
from gpuemu_torch.layers.stand_ins import Blueprint

_SETTINGS = (int, float, str, type(None), torch.dtype, torch.Size, torch.device, slice)
_REFUSALS = (AttributeError, TypeError, LookupError, AssertionError, ValueError, RuntimeError)


@dataclass(frozen=True)
class Spot:
    name: str


class Unseen:
    """An object of the program's, which a reference on another thread must not touch."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __getattr__(self, name: str) -> Any:
        raise Unchecked(f"it reads a {self._kind}")


class Cache(Unseen):
    def __init__(self, update: Function | None = None) -> None:
        super().__init__("cache")
        self.update = update


def placed(value: Any, name: str, tensors: dict[str, Any]) -> Any:
    """A template of the value. Its tensors are added to `tensors`."""
    if isinstance(value, torch.Tensor):
        name = identifier(name)
        while name in tensors:
            name += "_"
        tensors[name] = value
        return Spot(name)
    if type(value) in (tuple, list):
        return type(value)(placed(part, f"{name}_{at}", tensors) for at, part in enumerate(value))
    if type(value) is dict:
        return {key: placed(part, f"{name}_{key}", tensors) for key, part in value.items()}
    if is_cache(value):
        return Cache()
    return value if isinstance(value, _SETTINGS) else Unseen(type(value).__name__)


def identifier(name: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", name)


@dataclass(frozen=True)
class Recipe:
    kind: Kind
    arguments: Mapping[str, Any]  # templates
    ordered: Sequence[str]  # those that were passed in order
    answers: Mapping[str, Sequence[Any]]  # templates of what the cache and foreign children gave
    outputs: Mapping[str, int]  # with their ranks

    def by_reference(
        self,
        function: Function,
        blueprint: Blueprint,
        attend: Callable[[Any], Attend] | None,
        /,
        **tensors: Any,
    ) -> dict[str, Any]:
        """`function` takes the module first. `attend` is given the rows that were kept."""

        def run(args: Sequence[Any], kwargs: Mapping[str, Any], stand_ins: Mapping[str, Function]) -> Any:
            module = blueprint.build(tensors, stand_ins)
            if attend is not None:
                vars(module)["gpuemu_attend"] = attend(tensors.get(ROWS))
            return function(module, *args, **kwargs)

        try:
            return self._results(run, tensors)
        except _REFUSALS as error:
            raise Unchecked(MISFIT) from error

    def by_kernel(self, module: Any, function: Function | None, /, **tensors: Any) -> dict[str, Any]:
        """With the module's own weights, whatever `tensors` holds."""

        def run(args: Sequence[Any], kwargs: Mapping[str, Any], stand_ins: Mapping[str, Function]) -> Any:
            if function is not None:
                return function(*[module] * (self.kind is Kind.ATTENTION), *args, **kwargs)
            children = {path: each for path, each in stand_ins.items() if path != CACHE}
            return with_children(module, children)._call_impl(*args, **kwargs)

        return self._results(run, tensors)

    def by_steps(self, steps: Callable[[Mapping[str, Any]], Any], /, **tensors: Any) -> dict[str, Any]:
        """`steps` takes the arguments by name."""

        def run(args: Sequence[Any], kwargs: Mapping[str, Any], stand_ins: Mapping[str, Function]) -> Any:
            return steps({**dict(zip(self.ordered, args, strict=True)), **kwargs})

        return self._results(run, tensors)

    def _results(self, run: Function, tensors: Mapping[str, Any]) -> dict[str, Any]:
        passed: dict[str, list[Any]] = {path: [] for path in self.answers}

        def answer(path: str, *args: Any, **kwargs: Any) -> Any:
            if len(passed[path]) >= len(self.answers[path]):
                raise Unchecked("it bypasses an adapter or a quantised layer")
            passed[path].append(mapped(torch.clone, Call(args, kwargs).passed(path)))
            return mapped(
                lambda spot: tensors[spot.name].clone(), self.answers[path][len(passed[path]) - 1], Spot
            )

        def filled(value: Any) -> Any:
            return tensors[value.name] if isinstance(value, Spot) else Cache(stand_ins[CACHE])

        stand_ins = {path: functools.partial(answer, path) for path in self.answers}
        kwargs = mapped(filled, dict(self.arguments), (Spot, Cache))
        args = [kwargs.pop(name) for name in self.ordered]
        results = [*judged_results(self.kind, run(args, kwargs, stand_ins)), *leaves(passed)]
        ranks, wanted = [each.dim() for each in results], list(self.outputs.values())
        # A replacement may hand its children their inputs in pieces, or flattened.
        if len(ranks) != len(wanted) or (passed and ranks != wanted):
            raise Unchecked("the original takes other steps")
        return dict(zip(self.outputs, results, strict=True))


def judged_results(kind: Kind, result: Any) -> list[Any]:
    """Most kernels give no attention weights."""
    results = leaves(result)
    if kind is Kind.ATTENTION:  # as the queries lie
        return [each.transpose(1, 2) for each in results[:1] if each.dim() == 4]
    return results[:1] if kind is Kind.ATTENTION_BLOCK else results


def with_children(module: Any, children: Mapping[str, Function]) -> Any:
    if not children:
        return module
    copied = object.__new__(type(module))
    for name, value in vars(module).items():
        is_own = isinstance(value, types.MethodType) and value.__self__ is module
        vars(copied)[name] = types.MethodType(value.__func__, copied) if is_own else value
    vars(copied)["_modules"] = {
        name: children.get(name)
        or with_children(
            child,
            {path[len(name) + 1 :]: each for path, each in children.items() if path.startswith(f"{name}.")},
        )
        for name, child in module._modules.items()
    }
    return copied
