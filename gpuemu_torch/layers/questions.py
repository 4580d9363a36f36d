"""From a call that was seen to flat inputs, flat results, and a reference between the two."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from gpuemu_core.sdk.kernels import Function, Unchecked
from gpuemu_core.sdk.live import Lineage
from gpuemu_torch.layers import attention, originals
from gpuemu_torch.layers.calls import CACHE, Call, is_cache, leaves
from gpuemu_torch.layers.known import EAGER_ATTENTION, Kind, Layer, implementation_of, reference_for
from gpuemu_torch.layers.recipes import Recipe, identifier, judged_results, placed
from gpuemu_torch.layers.saving import save_layer
from gpuemu_torch.layers.site import MISFIT, ROWS, Question
from gpuemu_torch.layers.stand_ins import Survey

_ATTENTION_ARGUMENTS = ("module", "query", "key", "value", "attention_mask")
_ATTENDING = (Kind.ATTENTION, Kind.ATTENTION_BLOCK)
# Floats of these names must be consistent, as a sine and its cosine are. They are never generated or varied.
_STRUCTURAL = ("cos", "sin", "mask", "position", "freq", "rotary", "rope", "bias", "aux", "weight", "scale")
# Elements of the keys beyond which hidden ones are left out, and then all heads but one.
_FEW_KEYS, _MANY_KEYS = 2**15, 2**18


def is_structural(name: str) -> bool:
    return any(word in name for word in _STRUCTURAL)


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


def question_for(
    layer: Layer,
    module: Any,
    survey: Survey,
    call: Call,
    steps: Callable[[Mapping[str, Any]], Any] | None = None,
) -> Question:
    """`steps` is the layer as a compiler traced it, at the shapes of this call."""
    arguments, given, results = named(layer, call), call.given, judged_results(layer.kind, call.result)
    ordered, shapes = list(arguments)[: len(call.args)], [each.shape for each in leaves(arguments)]
    if not results or any(each.element_size() == 1 for each in results):
        raise Unchecked("its result is quantised, or is no tensor")
    if layer.kind in _ATTENDING:
        attention.refuse_packed(implementation_of(module), arguments.get("attention_mask"), arguments)
    if layer.kind is Kind.ATTENTION:
        del arguments[ordered.pop(0)]
        arguments, results = _fewer_keys(module, survey, arguments, results)
    elif any(map(is_cache, arguments.values())):
        arguments, given = _fewer_cached(module, arguments, given)
    elif layer.function is not None:  # A replacement may have more options than the original.
        arguments = {name: value for name, value in arguments.items() if name in _parameters(layer)[1]}

    inputs = dict(survey.tensors)
    templates = {name: placed(value, name, inputs) for name, value in arguments.items()}
    outputs = {"result" if len(results) == 1 else f"result_{at}": each for at, each in enumerate(results)}
    answers = {}
    for path in sorted({*survey.foreign, *given}):
        made = given.get(path, [])
        answers[path] = [placed(each.result, f"{path}_result", inputs) for each in made]
        passed = leaves([each.passed(path) for each in made])
        outputs |= {identifier(f"{path}_input_{at}"): each for at, each in enumerate(passed)}
    recipe = Recipe(
        layer.kind, templates, ordered, answers, {name: each.dim() for name, each in outputs.items()}
    )
    queries = _queries(layer, arguments, CACHE in given)
    function = layer.current(module) if layer.function else None
    if steps is not None and not answers and shapes == [each.shape for each in leaves(arguments)]:
        kernel = functools.partial(recipe.by_steps, steps)
    else:
        kernel = functools.partial(recipe.by_kernel, module, function)
    keys = ("key", "value") if layer.kind is Kind.ATTENTION else ()
    inner, doubt = layer.inner_layers(module), survey.doubt
    return Question(
        inputs | ({ROWS: torch.arange(queries, device="cpu")} if queries else {}),
        outputs,
        functools.partial(
            recipe.by_reference, _taking_module(layer), survey.blueprint, _attend(layer, module, queries)
        ),
        kernel,
        functools.partial(save_layer, recipe, module, function),
        weights=set(survey.tensors),
        exact=set(filter(is_structural, inputs)),
        tokens=queries if layer.kind in _ATTENDING else None,
        whole={
            name
            for name, tensor in inputs.items()
            if name in keys or name.startswith(f"{CACHE}_result") or ("mask" in name and tensor.dim() == 2)
        },
        lineage=_lineage(layer.origin.original, layer.function, tuple(inputs)),
        excuse=lambda: "holds a wrong layer" if any(each.site.has_failed for each in inner) else doubt,
    )


@functools.lru_cache(maxsize=256)
def _lineage(original: type, function: str | None, inputs: tuple[str, ...]) -> Lineage:
    return Lineage()


def _taking_module(layer: Layer) -> Function:
    reference = reference_of(layer)
    if layer.kind is Kind.ATTENTION:
        return attention.Everywhere()
    return reference if layer.function is None else lambda _, *args, **kwargs: reference(*args, **kwargs)


def _attend(layer: Layer, module: Any, queries: int) -> Callable[[Any], attention.Attend] | None:
    if layer.kind not in _ATTENDING:
        return None
    eager = reference_for(layer.origin.original, EAGER_ATTENTION, is_method=False)
    return functools.partial(attention.Attend, implementation_of(module), eager, queries)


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
    if count < key.shape[2] and mask is not None:
        return count, {**arguments, "attention_mask": mask[..., :count]}
    return count, dict(arguments)


def _fewer_keys(
    module: Any, survey: Survey, arguments: dict[str, Any], results: list[Any]
) -> tuple[dict[str, Any], list[Any]]:
    query, key, value = (arguments.get(name) for name in ("query", "key", "value"))
    if arguments.get("cache") is not None:
        raise Unchecked("paged or packed attention")
    if not all(isinstance(each, torch.Tensor) and each.dim() == 4 for each in (query, key, value)):
        raise Unchecked(MISFIT)
    assert query is not None and key is not None and value is not None
    count, arguments = _in_use(module, arguments, query.shape[2], key)
    kept = {"query": query, "key": key[:, :, :count], "value": value[:, :, :count]}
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
