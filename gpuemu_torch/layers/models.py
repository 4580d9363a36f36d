"""Finding the known layers of a transformers model, and what stood in the place of those that were swapped."""

from __future__ import annotations

import functools
import re
import types
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from gpuemu_core.sdk.live import LOG, described, is_checked
from gpuemu_torch.layers import attention, eager, known, originals
from gpuemu_torch.layers.formulas import FORMULAS
from gpuemu_torch.layers.known import EAGER_ATTENTION, Kind, Layer, Origin
from gpuemu_torch.layers.rest import Rest
from gpuemu_torch.layers.stand_ins import own_attributes

_NAMES = (
    (re.compile(r"(RMS|Layer|L2)Norm(Gated)?$"), Kind.NORM),
    (re.compile(r"MLP$"), Kind.MLP),
    (re.compile(r"RotaryEmbedding$"), Kind.ROTARY),
)
_ROTATES = re.compile(r"apply_\w*(rotary|rope)\w*")
_TORCH = {
    **dict.fromkeys((torch.nn.LayerNorm, torch.nn.RMSNorm), Kind.NORM),
    **dict.fromkeys((torch.nn.SiLU, torch.nn.GELU, torch.nn.ReLU), Kind.ACTIVATION),
}


@dataclass
class _Model:
    root: weakref.ref[Any]
    outer: _Model | None = None
    # For each known layer: its parent, its name there, and its id.
    places: list[tuple[weakref.ref[Any], str, int]] = field(default_factory=list)
    is_scanned: bool = False
    rest: Rest = field(default_factory=Rest)


_models: dict[int, _Model] = {}
# What each parent was built with, and what the parents of each class were: None if they differ.
_built: weakref.WeakKeyDictionary[Any, dict[str, Origin]] = weakref.WeakKeyDictionary()
_usual: dict[tuple[type, str], Origin | None] = {}


def watch_models(module: types.ModuleType) -> None:
    """Every model ends its `__init__` with `post_init`, and a copy gets `__setstate__`."""
    base = module.PreTrainedModel
    for name in ("post_init", "__setstate__"):
        setattr(base, name, _noting(getattr(base, name), is_copy=name == "__setstate__"))
    base._compiled_call_impl = _call


def watch_file(module: types.ModuleType) -> None:
    """Its layers may also be used outside any model of transformers."""
    for kind in originals.remember(module).members:
        is_candidate = kind.__name__.endswith("Attention") or any(p.search(kind.__name__) for p, _ in _NAMES)
        if issubclass(kind, torch.nn.Module) and is_candidate:
            known.ADOPTERS[kind] = _adopt
            eager.intercept(kind)


def _adopt(module: Any, root: Any) -> None:
    refresh_all()  # It may be part of a model that has not been called.
    if known.layer_of(module) is None and (origin := _own_origin(module, None)) is not None:
        model = _Model(weakref.ref(root))
        if root is module:
            _watch(model, module, type(module).__name__, origin)
        _scan(model, root, f"{type(module).__name__}." * (root is module), set())


def refresh_all() -> None:
    for model in list(_models.values()):
        _refresh(_outermost(model))


def _noting(method: Any, *, is_copy: bool) -> Any:
    @functools.wraps(method)
    def noted(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        try:
            _note(self, is_copy)
        except Exception as error:  # noqa: BLE001 - it must not stop the model from being built
            LOG.warning("gpuemu: the layers of %s go unchecked: %s", type(self).__name__, described(error))
        return result

    return noted


def _note(root: Any, is_copy: bool) -> None:
    if id(root) not in _models:
        _models[id(root)] = _Model(weakref.ref(root))
        weakref.finalize(root, _models.pop, id(root), None).atexit = False
    for parent in root.modules():
        _built[parent] = built = {}
        for name, child in parent._modules.items():
            origin, place = None if child is None else _own_origin(child, parent), (type(parent), name)
            if is_copy:
                origin = _usual.get(place) or origin  # It may have been swapped before it was copied.
            elif type(parent).__module__.startswith("transformers."):
                _usual[place] = origin if _usual.get(place, origin) == origin else None
            if origin is None:
                continue
            kept = own_attributes(child).items() if type(child) is origin.original else ()
            built[name] = replace(origin, settings={key: part for key, part in kept if _is_setting(part)})
    for inner in root.modules():
        if inner is not root and id(inner) in _models:
            _models[id(inner)].outer = _models[id(root)]


def _is_setting(value: Any) -> bool:
    """Weights of a module that was swapped out must not be kept alive."""
    if isinstance(value, torch.nn.Module):
        return not any(
            isinstance(part, torch.Tensor | torch.nn.Module) for part in own_attributes(value).values()
        )
    return isinstance(value, int | float | str | tuple | None) or hasattr(value, "model_type")


def _call(self: Any, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling() or (rest := _begin(self, args, kwargs)) is None:
        return self._call_impl(*args, **kwargs)
    try:
        return self._call_impl(*args, **kwargs)
    finally:
        rest.end()


eager.uncompiled(_call, callees=False)
eager.uncompiled(Rest.end)


@eager.uncompiled
def _begin(root: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Rest | None:
    if (model := _models.get(id(root))) is None or (model := _outermost(model)).rest.is_in_pass:
        return None
    if torch.jit.is_tracing():
        return None
    shapes = [each.shape for each in (*args, *kwargs.values()) if type(each) is torch.Tensor]
    length = eager.cached_length(0, kwargs)
    model.rest.begin((*shapes, length if type(length) is int else None))
    if not model.rest.is_on:
        _refresh(model)
    return model.rest


def _outermost(model: _Model) -> _Model:
    while model.outer is not None and model.outer.root() is not None:
        model = model.outer
    return model


def _refresh(model: _Model) -> None:
    for place, name, identity in model.places:
        if (parent := place()) is None or id(parent._modules.get(name)) != identity:
            break
    else:
        if model.is_scanned:
            return
    model.is_scanned, model.places = True, []
    try:
        if (root := model.root()) is not None:
            _scan(model, root, "", set())
    except Exception as error:  # noqa: BLE001 - it must not reach the request
        LOG.warning("gpuemu: some layers of %s go unchecked: %s", type(root).__name__, described(error))


def _scan(model: _Model, parent: Any, path: str, met: set[int]) -> None:
    for name, child in parent._modules.items():
        if child is None or id(child) in met:
            continue
        met.add(id(child))
        identity, child = id(child), child._modules.get("_orig_mod", child)  # inside torch.compile's wrapper
        origin = _origin(parent, name, child)
        if origin is not None or isinstance(parent, torch.nn.ModuleList):
            model.places.append((weakref.ref(parent), name, identity))
        _watch(model, child, path + name, origin)
        _scan(model, child, f"{path}{name}.", met)


def _watch(model: _Model, module: Any, name: str, origin: Origin | None) -> None:
    if origin is not None and known.layer_of(module) is None and not is_checked(module):
        known.register(module, layer := _layer(name, origin))
        layer.rest = model.rest
        eager.intercept(type(module))
        eager.go_round_compiled(module)


def _origin(parent: Any, name: str, child: Any) -> Origin | None:
    if isinstance(child, torch.nn.Identity):
        return None
    own = _own_origin(child, parent)
    was = _built[parent].get(name) if parent in _built else _usual.get((type(parent), name))
    if was is None or type(child) is was.original:
        return own if was is None else replace(was, settings={})
    # The library swaps layers too, as its quantisers do, and knows what it is doing.
    is_library = type(child).__module__.startswith("transformers.") and was.kind is not Kind.ACTIVATION
    return own if is_library and (own is None or own.kind is not Kind.NORM) else was


def _own_origin(module: Any, parent: Any) -> Origin | None:
    """By its class, or by the class whose name its own has taken in the parent's file."""
    kind: type = type(module)
    home = next((base for base in type(parent).__mro__ if base.__module__.startswith("transformers.")), None)
    if _kind_of(kind) is None and home is not None:
        source = originals.source_of(home)
        names = [name for name, value in source.variables.items() if value is kind]
        taken = [each for each in map(source.at_import.get, names) if isinstance(each, type)]
        kind = taken[0] if len(taken) == 1 else kind
    found = _kind_of(kind)
    return None if found is None else Origin(found, kind)


@functools.cache
def _kind_of(kind: type) -> Kind | None:
    if kind in _TORCH or kind.__module__.startswith("torch."):
        return _TORCH.get(kind)
    if kind.__module__ == "transformers.activations":
        return Kind.ACTIVATION
    # A copy of a modelling file keeps its classes' names.
    if not kind.__module__.startswith("transformers.models.") and kind.__name__ not in FORMULAS:
        return None
    if "forward" not in (methods := originals.methods_of(kind)):
        return None
    if "ALL_ATTENTION_FUNCTIONS" in originals.names_in(methods["forward"]):
        return Kind.ATTENTION_BLOCK if EAGER_ATTENTION in originals.source_of(kind).at_import else None
    if not originals.names_in(kind).isdisjoint(("router", "experts")):  # Rounding decides its routes.
        return None
    return next((found for pattern, found in _NAMES if pattern.search(kind.__name__)), None)


def _layer(name: str, origin: Origin) -> Layer:
    layer = Layer(name, origin)
    if origin.kind is Kind.ATTENTION_BLOCK:
        source = originals.source_of(origin.original)
        source.scope.update(
            dict.fromkeys(("ALL_ATTENTION_FUNCTIONS", EAGER_ATTENTION), attention.Everywhere())
        )
        mentioned = sorted(originals.names_in(origin.original))
        for function in filter(_ROTATES.fullmatch, mentioned):
            if isinstance(source.at_import.get(function), types.FunctionType):
                layer.functions.append(
                    Layer(f"{name}.{function}", replace(origin, kind=Kind.ROTARY), function)
                )
        attends = replace(origin, kind=Kind.ATTENTION)
        layer.functions.append(Layer(f"{name}.attention_interface", attends, EAGER_ATTENTION))
    return layer
