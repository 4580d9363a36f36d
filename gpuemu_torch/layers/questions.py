"""From a call that was seen to flat inputs, flat results, and a reference between the two."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from gpuemu_core.sdk.kernels import Function, Unchecked
from gpuemu_torch.layers import attention, originals
from gpuemu_torch.layers.known import EAGER_ATTENTION, Kind, Layer, implementation_of, reference_for
from gpuemu_torch.layers.site import Question
from gpuemu_torch.layers.stand_ins import Survey

CACHE = "cache"
_ATTENTION_ARGUMENTS = ("module", "query", "key", "value", "attention_mask")
_SETTINGS = (int, float, str, type(None), torch.dtype, torch.Size, torch.device, slice)
# Elements of the keys beyond which hidden ones are left out, and then all heads but one.
_FEW_KEYS, _MANY_KEYS = 2**15, 2**18


@dataclass
class Call:
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Any = None
    # Calls made on the way whose results the reference takes as given: the cache's, and foreign children's.
    given: dict[str, list[Call]] = field(default_factory=dict)


def mapped(function: Callable[[Any], Any], value: Any, leaf: Any = torch.Tensor) -> Any:
    if isinstance(value, leaf):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)(mapped(function, part, leaf) for part in value)
    if type(value) is dict:
        return {name: mapped(function, part, leaf) for name, part in value.items()}
    return value


def leaves(value: Any, leaf: Any = torch.Tensor) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, value, leaf)
    return found


def is_cache(value: Any) -> bool:
    return any(base.__name__ == "Cache" for base in type(value).__mro__)


def survey_of(layer: Layer, module: Any) -> Survey:
    if layer.function is None:
        return Survey(module, layer.origin)
    is_attention = layer.kind is Kind.ATTENTION
    return Survey(module, layer.origin, originals.names_in(reference_of(layer)) if is_attention else ())


def reference_of(layer: Layer) -> Function:
    member = layer.function or layer.origin.entry
    return reference_for(layer.origin.original, member, is_method=layer.function is None)


def parameter_names(layer: Layer) -> Sequence[str]:
    """Of the arguments that may be passed in order."""
    return _ATTENTION_ARGUMENTS if layer.kind is Kind.ATTENTION else _parameters(layer)[0]


def named(layer: Layer, call: Call) -> dict[str, Any]:
    names = parameter_names(layer)
    ordered = {names[at] if at < len(names) else f"args_{at}": value for at, value in enumerate(call.args)}
    return ordered | dict(call.kwargs)


def question_for(layer: Layer, module: Any, survey: Survey, call: Call) -> Question:
    arguments, given = named(layer, call), call.given
    results, implementation = leaves(call.result), implementation_of(module)
    if layer.kind in (Kind.ATTENTION, Kind.ATTENTION_BLOCK):
        attention.refuse_packed(implementation, arguments.get("attention_mask"), arguments)
        results = results[:1]  # Most kernels give no attention weights.
    if layer.kind is Kind.ATTENTION:
        arguments, results = _fewer_keys(module, survey, arguments | {"module": None}, results)
    elif any(map(is_cache, arguments.values())):
        arguments, given = _fewer_cached(module, arguments, given)
    elif layer.function is not None:  # A replacement may have more options than the original.
        arguments = {name: value for name, value in arguments.items() if name in _parameters(layer)[1]}
    if not results or any(each.element_size() == 1 for each in results):
        raise Unchecked("its result is quantised, or is no tensor")

    inputs = _Inputs(survey.tensors)
    spots = {name: inputs.place(value, name) for name, value in arguments.items()}
    answers = {path: [inputs.place(each.result, f"{path}_result") for each in given.get(path, ())]
               for path in sorted({*survey.foreign, *given})}  # fmt: skip
    outputs = {"output" if len(results) == 1 else f"output_{at}": each for at, each in enumerate(results)}
    for path in answers:
        for at, each in enumerate(leaves([_passed(path, each) for each in given.get(path, ())])):
            outputs[_identifier(f"{path}_input_{at}")] = each
    queries = _queries(layer, arguments, CACHE in given)
    if queries:
        inputs.tensors["rows"] = torch.arange(queries, device="cpu")
    ordered = list(arguments)[: len(call.args)]
    reference = _Reference(layer, survey, implementation, spots, ordered, answers, list(outputs), queries)
    is_attention = layer.kind in (Kind.ATTENTION, Kind.ATTENTION_BLOCK)
    keys = ("key", "value") if layer.kind is Kind.ATTENTION else ()
    inner, doubt = layer.inner_layers(module), survey.doubt
    return Question(
        inputs.tensors,
        outputs,
        reference,
        weights=set(survey.tensors),
        tokens=queries if is_attention else None,
        whole={
            name
            for name, tensor in inputs.tensors.items()
            if name in keys or name.startswith(f"{CACHE}_result") or ("mask" in name and tensor.dim() == 2)
        },
        excuse=lambda: "holds a wrong layer" if any(each.has_failed for each in inner) else doubt,
    )


@dataclass(frozen=True)
class _Spot:
    name: str


class _Unseen:
    """An object of the program's, which a reference on another thread must not touch."""

    def __init__(self, kind: type) -> None:
        self._kind = kind.__name__

    def __getattr__(self, name: str) -> Any:
        raise Unchecked(f"it reads a {self._kind}")


class _Cache(_Unseen):
    def __init__(self, update: Function | None = None) -> None:
        self._kind, self.update = "cache", update


class _Inputs:
    def __init__(self, weights: Mapping[str, Any]) -> None:
        self.tensors = dict(weights)

    def place(self, value: Any, name: str) -> Any:
        if isinstance(value, torch.Tensor):
            name = _identifier(name)
            while name in self.tensors:
                name += "_"
            self.tensors[name] = value
            return _Spot(name)
        if type(value) in (tuple, list):
            return type(value)(self.place(part, f"{name}_{at}") for at, part in enumerate(value))
        if type(value) is dict:
            return {key: self.place(part, f"{name}_{key}") for key, part in value.items()}
        if is_cache(value):
            return _Cache()
        return value if isinstance(value, _SETTINGS) else _Unseen(type(value))


class _Reference:
    """From the flat inputs to the flat results. It keeps none of the program's tensors."""

    def __init__(
        self,
        layer: Layer,
        survey: Survey,
        implementation: str,
        arguments: Mapping[str, Any],
        ordered: Sequence[str],
        answers: Mapping[str, Sequence[Any]],
        outputs: Sequence[str],
        queries: int,
    ) -> None:
        self._kind, self._blueprint, self._implementation = layer.kind, survey.blueprint, implementation
        self._function, self._is_method = reference_of(layer), layer.function is None
        self._arguments, self._ordered, self._answers = arguments, ordered, answers
        self._outputs, self._queries = outputs, queries
        if layer.kind in (Kind.ATTENTION, Kind.ATTENTION_BLOCK):
            self._eager = reference_for(layer.origin.original, EAGER_ATTENTION, is_method=False)

    def __call__(self, **tensors: Any) -> dict[str, Any]:
        try:
            results = self._results(tensors)
        except (AttributeError, TypeError, KeyError, AssertionError, NotImplementedError) as error:
            raise Unchecked("the original cannot take this call") from error
        if len(results) != len(self._outputs):
            raise Unchecked("the original takes other steps")
        return dict(zip(self._outputs, results, strict=True))

    def _results(self, tensors: Mapping[str, Any]) -> list[Any]:
        passed: dict[str, list[Any]] = {path: [] for path in self._answers}

        def answer(path: str, *args: Any, **kwargs: Any) -> Any:
            if len(passed[path]) >= len(self._answers[path]):
                raise Unchecked("it bypasses an adapter or a quantised layer")
            passed[path].append(mapped(torch.clone, _passed(path, Call(args, kwargs))))
            spots = self._answers[path][len(passed[path]) - 1]
            return mapped(lambda spot: tensors[spot.name].clone(), spots, _Spot)

        def filled(value: Any) -> Any:
            return tensors[value.name] if isinstance(value, _Spot) else _Cache(stand_ins[CACHE])

        stand_ins = {path: functools.partial(answer, path) for path in self._answers}
        module = self._blueprint.build(tensors, stand_ins)
        kwargs = mapped(filled, dict(self._arguments), (_Spot, _Cache))
        args = [kwargs.pop(name) for name in self._ordered]
        if self._kind in (Kind.ATTENTION, Kind.ATTENTION_BLOCK):
            attend = attention.Attend(self._implementation, self._eager, tensors.get("rows"), self._queries)
            vars(module)["gpuemu_attend"] = attend
        if self._kind is Kind.ATTENTION:
            return [attend(module, *args[1:], **kwargs)[0].transpose(1, 2)]
        results = leaves(self._function(*[module] * self._is_method, *args, **kwargs))
        return [*(results[:1] if self._kind is Kind.ATTENTION_BLOCK else results), *leaves(passed)]


def _passed(path: str, call: Call) -> list[Any]:
    """A cache is also passed what it may not need."""
    return leaves([list(call.args), dict(call.kwargs)])[: 2 if path == CACHE else None]


def _queries(layer: Layer, arguments: Mapping[str, Any], is_cached: bool) -> int:
    """How many there are, if each can be judged alone."""
    if layer.kind is Kind.ATTENTION:
        return int(arguments["query"].shape[2])
    first = leaves(dict(arguments))[0]
    return int(first.shape[1]) if layer.kind is Kind.ATTENTION_BLOCK and is_cached and first.dim() == 3 else 0


def _in_use(module: Any, arguments: Mapping[str, Any], queries: int, key: Any) -> tuple[int, dict[str, Any]]:
    """How many keys matter, and the arguments with a mask of that length."""
    count, mask = key.shape[2], arguments.get("attention_mask")
    others = [each for each in leaves(dict(arguments)) if each.shape[-1:] == (count,) and each.dim() == 4]
    if key.numel() > _FEW_KEYS and count != key.shape[-1] and all(each is mask for each in others):
        is_causal = arguments.get("is_causal") is None and getattr(module, "is_causal", False)
        count = attention.keys_in_use(implementation_of(module), mask, queries, count, is_causal)
    is_cut = count < key.shape[2] and mask is not None
    return count, {**arguments, **({"attention_mask": mask[..., :count]} if is_cut else {})}


def _fewer_keys(
    module: Any, survey: Survey, arguments: dict[str, Any], results: list[Any]
) -> tuple[dict[str, Any], list[Any]]:
    query, key, value = (arguments.get(name) for name in ("query", "key", "value"))
    if arguments.get("cache") is not None:
        raise Unchecked("paged or packed attention")
    if not all(isinstance(each, torch.Tensor) and each.dim() == 4 for each in (query, key, value, *results)):
        raise Unchecked("the original cannot take this call")
    assert query is not None and key is not None and value is not None
    count, arguments = _in_use(module, arguments, query.shape[2], key)
    kept = {"query": query, "key": key[:, :, :count], "value": value[:, :, :count]}
    results = [each.transpose(1, 2) for each in results]  # as the queries lie
    others = [each for name, part in arguments.items() if name not in kept for each in leaves(part)]
    is_per_head = survey.tensors or any(query.shape[1] in each.shape[:2] for each in others)
    if kept["key"].numel() > _MANY_KEYS and not is_per_head:
        group, head = query.shape[1] // key.shape[1], (id(module) >> 6) % key.shape[1]
        kept = {name: each[:, head : head + 1] for name, each in kept.items()}
        kept["query"], *results = (each[:, head * group : (head + 1) * group] for each in (query, *results))
    return arguments | kept, results


def _fewer_cached(
    module: Any, arguments: Mapping[str, Any], given: dict[str, list[Call]]
) -> tuple[dict[str, Any], dict[str, list[Call]]]:
    if len(given.get(CACHE, ())) != 1:
        raise Unchecked("its use of the cache was not seen")
    update = given[CACHE][0]
    cached = leaves(update.result)
    if len(cached) != 2 or any(each.dim() != 4 for each in cached):
        return dict(arguments), given
    count, arguments = _in_use(module, arguments, leaves(dict(arguments))[0].shape[1], cached[0])
    shorter = Call(update.args, update.kwargs, tuple(each[:, :, :count] for each in cached))
    return arguments, given | {CACHE: [shorter]}


def _parameters(layer: Layer) -> tuple[Sequence[str], Sequence[str]]:
    return _signature(reference_of(layer), layer.function is None)


@functools.cache
def _signature(function: Function, is_method: bool) -> tuple[Sequence[str], Sequence[str]]:
    """The parameters that may be passed in order, and all."""
    parameters = list(inspect.signature(function).parameters.values())[is_method:]
    ordered = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return ordered, [each.name for each in parameters]


def _identifier(name: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", name)
