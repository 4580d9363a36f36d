"""One allowance of the oracle. rules.py lists them all."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

Function = TypeVar("Function", bound=Callable[..., object], covariant=True)
Decorated = TypeVar("Decorated", bound=Callable[..., object])


@dataclass(frozen=True)
class Rule(Generic[Function]):
    name: str  # as `Verdict.rules` gives it
    why: str
    apply: Function


def rule(why: str) -> Callable[[Decorated], Rule[Decorated]]:
    return lambda function: Rule(function.__name__, why, function)
