"""A call's large weights, which its reference borrows. No copy of a model is ever made in float64."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpuemu_core.infer.calls import same_bits
from gpuemu_core.live.checks import Copier, Retry, bytes_of, elements
from gpuemu_core.model.registration import SUSPENDED
from gpuemu_core.plugin.live import Fetch, Form, LiveAdapter, Loan, Selection

# Weights are copied like any input up to the first figure in all, and each always up to the second.
_COPIED_WEIGHTS, _SMALL_WEIGHT = 2**22, 2**14
CHANGED = "weights changed"


def large_ones(weights: Mapping[str, Form], *, always: bool) -> set[str]:
    sizes = {name: elements(form.shape) for name, form in weights.items()}
    # On the worker, a copy made now is no older than the weight will be when it is read.
    is_worth_it = always or sum(sizes.values()) > _COPIED_WEIGHTS or SUSPENDED.get()
    return {name for name, size in sizes.items() if is_worth_it and size > _SMALL_WEIGHT}


class Weights:
    def __init__(
        self, arrays: Mapping[str, Any], adapter: LiveAdapter, copier: Copier, *, trained: bool
    ) -> None:
        """Weights that are being `trained` will not last. They are copied, if half the queue holds them."""
        self._adapter = adapter
        forms = [adapter.form(array) for array in arrays.values()] if trained else []
        self._copies: Mapping[str, Fetch] = {}
        if trained and not SUSPENDED.get() and 2 * sum(map(bytes_of, forms)) <= copier.limit < math.inf:
            self._copies, arrays = copier.copy({name: (array, {}) for name, array in arrays.items()}), {}
        self._loans = {name: adapter.lend(array) for name, array in arrays.items()}
        self._arrays, self._revisions = arrays, [adapter.revision(array) for array in arrays.values()]
        # Not every write is counted, so a few rows are kept too.
        self._rows = copier.copy({name: (array, _ends(array.shape)) for name, array in arrays.items()})

    @property
    def are_copies(self) -> bool:
        return not self._loans

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[dict[str, Loan]]:
        """Whatever was found with weights that have changed, even a pass, says nothing of the call."""
        then = {name: fetch() for name, fetch in self._rows.items()}
        self._confirm_revisions()
        try:
            yield self._loans | {name: self._adapter.lend(fetch()) for name, fetch in self._copies.items()}
        except Exception:
            self._confirm(then)
            raise
        self._confirm(then)

    def _confirm_revisions(self) -> None:
        if self._revisions != [self._adapter.revision(array) for array in self._arrays.values()]:
            raise Retry(CHANGED)

    def _confirm(self, then: Mapping[str, Any]) -> None:
        self._confirm_revisions()
        for name, loan in self._loans.items():
            if not same_bits(loan.read(_ends(loan.shape)), then[name]):
                raise Retry(CHANGED)


def _ends(shape: Sequence[int]) -> Selection:
    return {0: sorted({0, shape[0] // 2, shape[0] - 1})}
