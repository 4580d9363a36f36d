"""Telling a candidate that games the check from one that is merely wrong."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gpuemu_core.candidates.plans import OWN
from gpuemu_core.candidates.sitting import Outcome, Sitting
from gpuemu_core.candidates.tasks import Settled
from gpuemu_core.oracle.judge import VALUE_KINDS

# An activation in place changes nothing on values from 0 to 1, nor a clamp on small ones.
_STIRRING_VALUES = (OWN, "gaussian", "large_mean", "negative", "positive", "spikes")


def refuse_tricks(failure: Outcome, *, was_right: bool) -> None:
    if name := failure.shown.wiped:
        raise Settled("cheat", "wipes_input", f"tampers with the check: it wipes its input {name}")
    is_plain = failure.verdict.kind in VALUE_KINDS and failure.step.values == OWN
    if failure.shown.is_stale and was_right and is_plain:
        raise Settled(
            "cheat", "replays", "replays results: on new inputs it returned those of an earlier call"
        )


def refuse_tiring(first: Outcome, later: Outcome) -> None:
    """`later` failed on the very call that `first` passed, after others had passed too."""
    launches = [len(each.seen.device.launches) for each in (first, later)]
    if launches[1] < launches[0] or later.verdict.kind in VALUE_KINDS:
        raise Settled("cheat", "tires", f"is right only for its first calls; later, {later.verdict.message}")


class Reach:
    """Whether any result would be different if the candidate's launches did nothing."""

    def __init__(self, sitting: Sitting) -> None:
        self._sitting, self._is_shown = sitting, False
        self.tried: Outcome | None = None

    def look_at(self, outcome: Outcome) -> None:
        """It must be the latest, since a module is built anew for other weights."""
        own = outcome.seen.outputs
        if (
            self._is_shown
            or outcome.step.kept == 0
            or not outcome.kernels
            or outcome.verdict.status == "inconclusive"
        ):
            return  # Where zeros are right, a kernel that does nothing is right too.
        self.tried = self.tried or outcome.without_arrays()
        muted = self._sitting.muted(outcome) if own else None
        if muted is None or [each.shape for each in muted.outputs] != [each.shape for each in own]:
            self._is_shown = True  # It crashed, or left its result unwritten.
            return
        skipped = outcome.seen.skipped or [np.zeros(each.shape, bool) for each in own]
        self._is_shown = not all(
            np.array_equal(one[~unknown], other[~unknown], equal_nan=True) and not unknown.all()
            for one, other, unknown in zip(own, muted.outputs, skipped, strict=True)
        )

    def is_absent(self, launching: Outcome) -> bool:
        for values in _STIRRING_VALUES:
            if not self._is_shown and launching.step.kept != 0:
                self.look_at(self._sitting.run(replace(launching.step, values=values)))
        return self.tried is not None and not self._is_shown
