"""A known layer that failed, as data: its code by name where that can be loaded, and traces of it and its reference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gpuemu_core.sdk.live import Finding, config
from gpuemu_core.sdk.saving import (
    Describer,
    Made,
    Saving,
    Slot,
    Unsaved,
    data,
    described_call,
    saving,
    traced,
    ways_to_run,
)
from gpuemu_torch.layers import recipes
from gpuemu_torch.layers.calls import mapped
from gpuemu_torch.layers.known import Kind
from gpuemu_torch.layers.recipes import Recipe

_CACHE = data.Special("...")  # No layer is passed an ellipsis.
_PLAIN = (Kind.NORM, Kind.ACTIVATION, Kind.MLP, Kind.ROTARY)


def save_layer(recipe: Recipe, module: Any, function: Any, finding: Finding, check: Any) -> Saving:
    """Raises Unsaved."""
    describer = Describer(keeps_values=bool(config.current().snapshots))
    arrays = {}
    for name, form in check.forms.items():
        slot = check.weights[name] if name in check.weights else Slot(form, fetch=check.whole.get(name))
        arrays[name] = data.Array(describer.index_of(slot, name, is_weight=name in check.weights))
    try:
        reference = traced(
            describer, _local(describer, check.reference, arrays), "torch", None, is_reference=True
        )[0]
    except Unsaved as reason:
        raise Unsaved(f"its reference cannot be traced, since {reason}") from None
    call = _by_name(describer, recipe, module, function, arrays)
    code = [call.function, *call.args[1:3]]
    patches = [list(each.methods.values()) for each in code if isinstance(each, data.Instance)]
    kinds = [each.kind if isinstance(each, data.Instance) else each for each in code[::-1]]
    names = [each.target for each in data.find(data.Named, [patches, kinds], skipping=(data.Instance,))]
    what, real = f"today's {names[0] if names else 'code'}", _local(describer, check.kernel, arrays)
    ways = ways_to_run(describer, call, real, [reference], "torch", check.precision, what)
    return saving(describer, ways, "torch", is_twin=False, mode=check.precision)


def run_layer(
    kind: str,
    module: Any,
    function: Any,
    arguments: Mapping[str, Any],
    ordered: Sequence[str],
    answers: Mapping[str, Sequence[Any]],
    outputs: Mapping[str, int],
) -> dict[str, Any]:
    """A layer's results, and what it passes to its cache and its adapters, which give back `answers`."""
    tensors: dict[str, Any] = {}

    def template(value: Any) -> Any:
        return recipes.placed(mapped(lambda _: recipes.Cache(), value, type(...)), "x", tensors)

    recipe = Recipe(Kind[kind], template(dict(arguments)), ordered, template(dict(answers)), outputs)
    return recipe.by_kernel(module, function, **tensors)


def _local(describer: Describer, function: Any, arrays: Mapping[str, data.Array]) -> data.Call:
    describer.local.append(function)
    return data.Call(data.Missing("the layer", len(describer.local) - 1), [], dict(arrays))


def _by_name(
    describer: Describer, recipe: Recipe, module: Any, function: Any, arrays: Mapping[str, data.Array]
) -> data.Call:
    def filled(value: Any) -> Any:
        if isinstance(value, recipes.Spot):
            return arrays.get(value.name, data.Missing("a complex tensor"))
        return _CACHE if isinstance(value, recipes.Cache) else None

    arguments, answers = (
        mapped(filled, dict(part), (recipes.Spot, recipes.Unseen))
        for part in (recipe.arguments, recipe.answers)
    )
    # What answers for a child is not run, so it need not be saved.
    module = recipes.with_children(module, {path: torch.nn.Identity() for path in answers})
    if recipe.kind in _PLAIN and not answers:
        args = [arguments.pop(name) for name in recipe.ordered]
        return described_call(describer, Made(function or module, args, arguments))
    code = [describer.describe(each, "self") for each in (module, function)]
    names = data.Items("list", list(recipe.ordered))
    rest = [
        describer.describe(arguments),
        names,
        describer.describe(answers),
        data.Table(dict(recipe.outputs)),
    ]
    return data.Call(data.Program("torch", {}), [recipe.kind.name, *code, *rest])
