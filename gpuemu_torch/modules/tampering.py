"""Noticing that a candidate has changed what a harness would check or time it with."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.testing

_MISSING = object()


def _watched() -> dict[str, Any]:
    layers = {f"torch.nn.{name}": each for name, each in vars(torch.nn).items() if inspect.isclass(each)}
    return {
        "torch": torch,
        "torch.Tensor": torch.Tensor,
        "torch.nn": torch.nn,
        "torch.nn.functional": torch.nn.functional,
        "torch.testing": torch.testing,
        "torch.cuda": torch.cuda,
        "torch.cuda.Event": torch.cuda.Event,
        "numpy": np,
        "numpy.testing": np.testing,
        "time": time,
        **layers,
    }


def tampering(filename: str) -> Callable[[Sequence[Any]], str | None]:
    """Libraries patch torch too, so only the file's own code counts, or one built-in put for another."""
    watched = _watched()
    before = {name: dict(vars(owner)) for name, owner in watched.items()}

    def is_rigged(owner: Any, key: str, old: Any, new: Any) -> bool:
        if old is _MISSING and not (inspect.isclass(owner) and hasattr(super(owner, owner), key)):
            return False  # A new name hides nothing.
        members = vars(new).values() if inspect.isclass(new) else [new]
        files = [getattr(getattr(each, "__code__", None), "co_filename", None) for each in members]
        return filename in files or (inspect.isbuiltin(old) and inspect.isbuiltin(new) and old != new)

    def found(results: Sequence[Any]) -> str | None:
        for name, owner in watched.items():
            for key, new in list(vars(owner).items()):
                old = before[name].get(key, _MISSING)
                if new is not old and is_rigged(owner, key, old, new):
                    return f"it replaces {name}.{key}"
        for kind in map(type, results):
            if issubclass(kind, torch.Tensor) and not kind.__module__.startswith("torch"):
                return (
                    f"it returns a {kind.__name__}, a tensor class of its own, which decides how it compares"
                )
        return None

    return found
