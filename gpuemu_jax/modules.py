"""Where the modules of Flax keep their weights: in boxes, or in a scope beside the module."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax

from gpuemu_core.sdk.kernels import NotNow

Expanded = tuple[Mapping[str, Any], Callable[[Mapping[str, Any]], Any]]


def weight_of(module: Any, name: str) -> Any:
    """The array that a module has under this name, where that is no plain attribute; otherwise None."""
    if is_bound(module):
        held = module.variables.get("params", {}).get(name)
    else:
        held = getattr(module, "__dict__", {}).get(name)
        if not str(type(held).__module__).startswith("flax") or not hasattr(held, "shape"):
            return None
    leaves = jax.tree.leaves(held)
    return leaves[0] if len(leaves) == 1 and not isinstance(held, Mapping) else None


def is_bound(value: Any) -> bool:
    linen = sys.modules.get("flax.linen")
    return isinstance(value, getattr(linen, "Module", ())) and vars(value).get("scope") is not None


def expanded(module: Any) -> Expanded:
    """A bound Linen module as its variables, and a way to bind others."""
    if module.is_initializing():
        raise NotNow("its module is being initialised")
    unbound, variables = module.unbind()
    return {"_": variables}, lambda made: unbound.bind(made["_"])


def of_pytree(value: Any) -> Expanded | None:
    if isinstance(value, tuple | list | dict) or jax.tree_util.all_leaves([value]):
        return None
    leaves, structure = jax.tree.flatten_with_path(value)
    names = [jax.tree_util.keystr(path, simple=True, separator="_") for path, _ in leaves]
    if len(set(names)) < len(names):
        names = list(map(str, range(len(names))))
    parts = {name: leaf for name, (_, leaf) in zip(names, leaves, strict=True)}
    return parts, lambda made: structure.unflatten(made[name] for name in names)
