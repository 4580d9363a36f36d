"""The layers of vLLM and SGLang, each of which has a `forward_native` beside its kernels."""

from __future__ import annotations

import re
import types
from typing import Any

import torch

from gpuemu_core.sdk.live import is_checked
from gpuemu_torch.layers import eager, known, originals
from gpuemu_torch.layers.known import Kind, Layer, Origin

_BASES = ("CustomOp", "BaseFusedOp", "MultiPlatformOp")
# The others route, quantise or attend, and read or write state that no argument shows.
_NAMES = (
    (re.compile(r"(RMS|Layer)Norm(Gated|1P)?$"), Kind.NORM),
    (re.compile(r"(?i)(AndMul|MulAnd)|(GELU(Tanh)?|ReLU2|ReLUSquaredActivation|XIELU)$"), Kind.ACTIVATION),
    (re.compile(r"RotaryEmb(edding)?$"), Kind.ROTARY),
)


def watch_base(module: types.ModuleType) -> None:
    for name in _BASES:
        if isinstance(base := vars(module).get(name), type) and issubclass(base, torch.nn.Module):
            known.ADOPTERS[base] = _adopt
            eager.intercept(base)


def _adopt(module: Any, root: Any) -> None:
    """Names it, and all its like, by their paths."""
    for path, each in root.named_modules():
        if any(known.ADOPTERS.get(base) is _adopt for base in type(each).__mro__) and not known.layer_of(
            each
        ):
            origin, name = _origin(type(each)), path.replace("_orig_mod.", "") or type(each).__name__
            known.register(each, None if origin is None or is_checked(each) else Layer(name, origin))


def _origin(kind: type) -> Origin | None:
    names = [base.__name__ for base in kind.__mro__]
    found = next((found for name in names for pattern, found in _NAMES if pattern.search(name)), None)
    defines = next((base for base in kind.__mro__ if "forward_native" in vars(base)), None)
    if found is None or defines is None or defines.__name__ in _BASES:
        return None
    for base in kind.__mro__:
        if base.__module__.startswith("vllm."):
            scope = originals.source_of(base).scope
            if isinstance(scope.get("ir"), types.ModuleType):
                scope["ir"] = types.SimpleNamespace(ops=_NativeOps(scope["ir"].ops))
    return Origin(found, kind, "forward_native")


class _NativeOps:
    """vLLM's `forward_native` calls `ir.ops`, which chooses a kernel again."""

    def __init__(self, ops: Any) -> None:
        self._ops = ops

    def __getattr__(self, name: str) -> Any:
        implementation = getattr(self._ops, name).impls["native"].impl_fn

        def native(*args: Any, **kwargs: Any) -> Any:
            return implementation(*args, **kwargs)

        vars(native)["maybe_inplace"] = implementation
        return native
