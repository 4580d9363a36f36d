"""Turning torch's dropout off, in a module that is otherwise training."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_DROPOUTS = frozenset(
    "dropout dropout1d dropout2d dropout3d alpha_dropout feature_dropout feature_alpha_dropout".split()  # noqa: SIM905
)
_RATES = {
    torch.nn.modules.dropout._DropoutNd: "p",
    torch.nn.RNNBase: "dropout",
    torch.nn.MultiheadAttention: "dropout",
}
_ATTENTION_RATE = 4  # its place among the arguments


class _NoDropout(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").rstrip("_"), kwargs or {}
        if name in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        if name == "scaled_dot_product_attention":
            args = [0.0 if at == _ATTENTION_RATE else each for at, each in enumerate(args)]
            kwargs = {key: each for key, each in kwargs.items() if key != "dropout_p"}
        return func(*args, **kwargs)


@contextlib.contextmanager
def without_dropout(module: Any) -> Iterator[None]:
    """The rates are zeroed too, for a kernel that reads one and drops by itself."""
    rates = [
        (part, name, getattr(part, name))
        for part in module.modules()
        for kind, name in _RATES.items()
        if isinstance(part, kind)
    ]
    rates += [
        (part, name, rate)
        for part in module.modules()
        for name, rate in vars(part).items()
        if "drop" in name and type(rate) is float
    ]
    try:
        for part, name, _ in rates:
            setattr(part, name, 0.0)
        with _NoDropout():
            yield
    finally:
        for part, name, rate in rates:
            setattr(part, name, rate)
