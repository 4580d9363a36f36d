"""Running a reference on more than the oracle knows of: arrays that it does not vary, and the rest of an excerpt."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary, proxy

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.infer.excerpts import Part, agree
from gpuemu_core.plugin.adapter import Adapter, Arithmetic, FlatFunction

_SHAKEN_AT_ONCE = 2**18


class Holding:
    """An adapter that hands the reference some more arrays than the oracle knows of, through `current`.

    Where the oracle knows only a part of an input, the rest is put `around` it. `kept` are its parts of the results,
    and `gradients` those of the gradients.
    """

    def __init__(
        self,
        adapter: Adapter,
        held: Mapping[str, np.ndarray],
        around: Sequence[tuple[Part, np.ndarray] | None],
        kept: Sequence[Part | None],
        gradients: Sequence[Part | None],
    ) -> None:
        self._adapter, self._held, self._around, self._kept = adapter, held, around, kept
        self._gradients = gradients
        self._inputs: Sequence[np.ndarray] = ()
        self._results: list[np.ndarray] = []
        self._is_first = False
        self._is_separate: bool | None = None
        self._wide = [dtypes.widen(array) for array in held.values()]
        self.current: dict[str, Any] = {}
        # Some adapters trace a function once and know it again by its identity. The keys are weak, or a
        # cycle would keep a model's weights until the collector next runs.
        self._extended: WeakKeyDictionary[FlatFunction, FlatFunction] = WeakKeyDictionary()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._adapter, name)

    def remember(self, inputs: Sequence[np.ndarray], results: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The oracle's first run is one that has been made already."""
        self._inputs, self._results, self._is_first = inputs, _cut(results, self._kept), True
        return self._results

    def evaluate(self, function: FlatFunction, arrays: Sequence[np.ndarray], arithmetic: Arithmetic) -> Any:
        has_upstream = len(arrays) > len(self._around)
        if self._is_first and arithmetic == Arithmetic() and not has_upstream:
            self._is_first, pairs = False, zip(map(dtypes.widen, self._inputs), arrays, strict=True)
            if all(np.array_equal(dtypes.bits(own), dtypes.bits(given)) for own, given in pairs):
                return self._results
        if not has_upstream and self._stands_alone(function):
            return self._run(function, arrays, arithmetic)
        arrays = [
            part if whole is None else _surrounded(part, whole[0], whole[1], arithmetic)
            for part, whole in itertools.zip_longest(arrays, self._around)
        ]
        return _cut(self._run(function, arrays, arithmetic), self._gradients if has_upstream else self._kept)

    def _stands_alone(self, function: FlatFunction) -> bool:
        """Whether the excerpt of the inputs gives that of the results, so that probes need not run the whole."""
        if self._is_separate is None:
            self._is_separate = False
            if any(self._around) and any(self._kept):
                with contextlib.suppress(Exception):  # Its code may have the whole's sizes written into it.
                    alone = self._run(function, list(map(dtypes.widen, self._inputs)), Arithmetic())
                    self._is_separate = all(map(agree, alone, self._results))
        return self._is_separate

    def _run(self, function: FlatFunction, arrays: Sequence[np.ndarray], arithmetic: Arithmetic) -> Any:
        held = self._wide if arithmetic.widened else list(self._held.values())
        extended = self._extended.setdefault(
            function, _extended(proxy(function), list(self._held), self.current)
        )
        return self._adapter.evaluate(extended, [*held, *arrays], arithmetic)


def _cut(results: Sequence[Any], parts: Sequence[Part | None]) -> list[Any]:
    return [x if part is None else part.of(x) for x, part in itertools.zip_longest(results, parts)]


def _surrounded(values: np.ndarray, part: Part, rest: np.ndarray, arithmetic: Arithmetic) -> np.ndarray:
    whole = rest.astype(values.dtype, order="C")
    if arithmetic.jitter is not None:  # A result may depend on rows that the oracle cannot vary.
        for some in np.array_split(whole.reshape(-1), 1 + whole.size // _SHAKEN_AT_ONCE):
            some *= arithmetic.jitter(some.shape)
    whole[part.index] = values
    return whole


def _extended(function: FlatFunction, names: Sequence[str], current: dict[str, Any]) -> FlatFunction:
    def extended(*given: Any) -> Sequence[Any]:
        current.update(zip(names, given, strict=False))
        try:
            return function(*given[len(names) :])
        finally:
            current.clear()

    return extended
