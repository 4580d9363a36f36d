"""A module as its library wrote it, with the settings and weights that it has now and none of its patches."""

from __future__ import annotations

import itertools
import types
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from gpuemu_core.sdk.kernels import Function, Unchecked
from gpuemu_core.sdk.live import is_checked, trees
from gpuemu_torch.layers import originals
from gpuemu_torch.layers.known import Origin, layer_of, reference_for

_MACHINERY = frozenset(vars(torch.nn.Module())) - {"training"} | {"_compiled_call_impl"}
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_LIBRARIES = (
    "torch.nn.modules.",
    "transformers.models.",
    "transformers.activations",
    "transformers.pytorch_utils",
)
_EPSILONS = ("variance_epsilon", "eps", "epsilon")
_ACTIVATIONS = ("act_fn", "activation_fn")


@dataclass
class Blueprint:
    original: type
    entry: str
    settings: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, str] = field(default_factory=dict)  # from an attribute to the name of an input
    methods: dict[str, str] = field(default_factory=dict)  # attributes that hold one of its own methods
    children: dict[str, Blueprint | str] = field(default_factory=dict)  # a path stands for a foreign module

    def build(self, tensors: Mapping[str, Any], foreign: Mapping[str, Function]) -> Any:
        module: Any = object.__new__(self.original)
        torch.nn.Module.__init__(module)
        own = vars(module)
        own |= {name: each.__get__(module) for name, each in originals.methods_of(self.original).items()}
        own |= self.settings | {name: own[method] for name, method in self.methods.items()}
        own["_buffers"] |= {name: tensors[given] for name, given in self.tensors.items()}
        for name, child in self.children.items():
            own["_modules"][name] = (
                foreign[child] if isinstance(child, str) else child.build(tensors, foreign)
            )
        if self.entry:  # torch calls this in place of the hooks and `forward`.
            own["_compiled_call_impl"] = types.MethodType(reference_for(self.original, self.entry), module)
        return module


class Survey:
    """Reads a module at the time of a call."""

    def __init__(self, module: Any, origin: Origin, only: Collection[str] | None = None) -> None:
        """With `only`, the module is a function's argument, and just those of its tensors and children are kept."""
        self.tensors: dict[str, Any] = {}
        # Children whose results no reference can give, such as adapters and quantised linears, by path.
        self.foreign: dict[str, Any] = {}
        self.doubt = None if only is not None else _intervention(module, origin)
        self.blueprint = self._read(module, origin, "", only)

    def _read(self, module: Any, origin: Origin, path: str, only: Collection[str] | None = None) -> Blueprint:
        blueprint = Blueprint(origin.original, origin.entry if only is None else "")
        methods = originals.methods_of(origin.original)
        for name, value in _attributes(module, origin).items():
            is_wanted = _is_native(name, origin.original) if only is None else name in only
            if isinstance(value, torch.Tensor | torch.nn.Module) and not is_wanted:
                continue
            if isinstance(value, torch.Tensor):
                blueprint.tensors[name] = f"{path}{name}".replace(".", "_")
                self.tensors[blueprint.tensors[name]] = value
            elif isinstance(value, torch.nn.Module):
                blueprint.children[name] = self._child(value, path + name)
            elif isinstance(value, types.MethodType) and value.__self__ is module:
                if name not in methods and value.__name__ in methods:
                    blueprint.methods[name] = value.__name__
            elif name not in methods:
                blueprint.settings[name] = value
        return blueprint

    def _child(self, child: Any, path: str) -> Blueprint | str:
        layer = layer_of(child)
        origin = layer.origin if layer else None
        if origin is None and type(child).__module__.startswith(_LIBRARIES):
            origin = Origin(None, type(child))  # type: ignore[arg-type]
        weights = [each for each in child._parameters.values() if each is not None]
        is_plain = all(type(each) in _PLAIN_TENSORS and each.dtype in _FLOATS for each in weights)
        if origin is None or not is_plain or is_checked(child) or _intervention(child, origin):
            self.foreign[path] = child
            return path
        return self._read(child, origin, f"{path}.")


def own_attributes(module: Any) -> dict[str, Any]:
    plain = {name: value for name, value in vars(module).items() if name not in _MACHINERY}
    return {**plain, **module._parameters, **module._buffers, **module._modules}


def _attributes(module: Any, origin: Origin) -> dict[str, Any]:
    found = own_attributes(module)
    if type(module) is origin.original:
        return found
    # Another class may wrap the original, or keep what it needs under other names.
    inner = _wrapped(module, origin)
    found = found | own_attributes(inner) if inner is not None else found | dict(origin.settings)
    if (eps := next((found[name] for name in _EPSILONS if found.get(name) is not None), None)) is not None:
        found = dict.fromkeys(_EPSILONS, eps) | found
    needed = originals.names_in(origin.original).intersection(_ACTIVATIONS) - found.keys()
    table = originals.source_of(origin.original).at_import.get("ACT2FN", {})
    for setting in ("hidden_activation", "hidden_act") if needed else ():
        if (name := getattr(found.get("config"), setting, None)) in table:
            return found | dict.fromkeys(needed, table[name])
    return found


def _wrapped(module: Any, origin: Origin) -> Any:
    if isinstance(module, origin.original):
        return None
    inside = [each for each in module.modules() if isinstance(each, origin.original)]
    return inside[0] if inside else None


def _is_native(name: str, kind: type) -> bool:
    """Whether the class's code may use this attribute. Some names are put together, as `{layer_type}_inv_freq` is."""
    if issubclass(kind, torch.nn.Sequential | torch.nn.ModuleList | torch.nn.ModuleDict):
        return True
    names = originals.names_in(kind)
    return name in names or any(name[at:] in names for at, letter in enumerate(name) if letter == "_")


def _intervention(module: Any, origin: Origin) -> str | None:
    """A kernel computes from a layer's weights. What brings tensors of its own means to change the result."""
    inner = _wrapped(module, origin)
    holder = module if inner is None else inner
    native = [part for name, part in own_attributes(holder).items() if _is_native(name, origin.original)]
    own = [each for part in native for each in _held(part)]
    known = set(map(id, own))
    # A kernel may keep the matrices in another layout, or several of them in one.
    sizes = [each.numel() for each in own if each.dim() > 1][:8]
    repacked = {sum(some) for count in (1, 2, 3) for some in itertools.combinations(sizes, count)}

    def is_data(tensor: Any) -> bool:
        is_repacked = tensor.dim() > 1 and tensor.numel() in repacked
        return id(tensor) not in known and tensor.numel() > 1 and not is_repacked

    if any(is_data(each) for part in own_attributes(module).values() for each in _held(part)):
        return "it holds tensors that the original lacks"
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    if any(is_data(each) for hook in hooks for each in _reached(hook)):
        return "a hook brings tensors of its own"
    return None


def _held(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.nn.Module):
        for part in own_attributes(value).values():
            yield from _held(part)
    elif isinstance(value, torch.Tensor):
        yield value


def _reached(hook: Any) -> list[Any]:
    if str(getattr(hook, "__module__", "")).startswith("transformers."):  # It collects hidden states.
        return []
    tree = trees.Tree(functions=True)
    tree.adopt(hook)
    try:
        tree.add(hook, "")
    except RecursionError:
        raise Unchecked("too large") from None
    return [leaf.array for leaf in tree.leaves if isinstance(leaf.array, torch.Tensor)]
