"""A call of a layer, and the tensors inside it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from gpuemu_torch import snapshots

CACHE = "cache"


@dataclass
class Call:
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Any = None
    # Calls made on the way whose results the reference takes as given: the cache's, and foreign children's.
    given: dict[str, list[Call]] = field(default_factory=dict)

    def passed(self, path: str) -> list[Any]:
        """The tensors that matter among its arguments. A cache is also passed what it may not need."""
        return leaves([list(self.args), dict(self.kwargs)])[: 2 if path == CACHE else None]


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


def kept(value: Any) -> Any:
    """With copies of its tensors: a kernel may write to its arguments."""
    with snapshots.unobserved():
        return mapped(lambda tensor: tensor.detach().clone(), value)


def is_cache(value: Any) -> bool:
    return any(base.__name__ == "Cache" for base in type(value).__mro__)
