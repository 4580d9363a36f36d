"""Built-in ops and those that plugins add, by name."""

from __future__ import annotations

import functools
import importlib
import re

from gpuemu_core.base.errors import UsageError, unknown
from gpuemu_core.model.op import Op
from gpuemu_core.model.registration import registration_of
from gpuemu_core.model.signature import Scalar, parse_literal, split_commas
from gpuemu_core.plugin.hooks import hook

_MODULES = (
    "activations",
    "normalisations",
    "reductions",
    "attention",
    "serving_attention",
    "rotary",
    "layers",
    "quantised",
    "selection",
    "sampling",
)
_SPELLING = re.compile(r"\s*([^\s()]+)\s*(?:\((.*)\))?\s*")


def all_ops() -> dict[str, Op]:
    """A plugin cannot replace a built-in: stored failures name their op."""
    offered = {op.name: op for ops in hook().gpuemu_ops() for op in ops}
    return {**_builtins(), **{name: op for name, op in offered.items() if name not in _builtins()}}


def find_op(name: str) -> Op | None:
    """Case, hyphens and underscores do not matter: `LayerNorm` and `layer_norm` are `layernorm`."""
    ops = all_ops()
    return ops.get(name) or next((op for known, op in ops.items() if _folded(known) == _folded(name)), None)


def resolve_op(given: object) -> Op:
    """An Op, a name, a name with conventions such as `rmsnorm(eps=1e-5)`, or a decorated kernel."""
    if isinstance(given, Op):
        return given
    if (registration := registration_of(given)) is not None:
        return registration.op()
    if not isinstance(given, str):
        raise UsageError(f"expected a gpuemu.Op or the name of one, not {type(given).__name__}")
    match = _SPELLING.fullmatch(given)
    op = find_op(match[1]) if match else None
    if match is None or op is None:
        raise unknown("op", match[1] if match else given, all_ops())
    conventions: dict[str, Scalar] = {}
    for item in split_commas(match[2] or ""):
        name, equals, value = item.partition("=")
        if not equals:
            raise UsageError(f"write the conventions of {op.name} as name=value, not {item!r}")
        conventions[name.strip()] = parse_literal(value)
    return op.with_conventions(conventions) if conventions else op


@functools.cache
def _builtins() -> dict[str, Op]:
    modules = (importlib.import_module(f"{__name__}.{module}") for module in _MODULES)
    return {op.name: op for module in modules for op in module.OPS}


def _folded(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")
