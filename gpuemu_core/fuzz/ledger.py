"""A campaign's ration of compiled cross-checks, dealt out so that each case's share is settled before it runs."""

from __future__ import annotations

from dataclasses import replace

from gpuemu_core.model.steps import Allowance, Step
from gpuemu_core.plugin.device import Ration

_SPREAD = 16  # What is free is meant for this many cases.
_GOLDEN = 0.6180339887498949  # Its multiples cover the unit interval most evenly.


class Ledger:
    """A case knows only of those that had ended when it was settled, however many processes there are.

    A share is too small to compile anything. So a case may spend its share divided by a number between 0 and 1:
    a check that costs ten shares gets every tenth case, and what is spent follows the shares on average.
    """

    def __init__(self) -> None:
        self._credit, self._settled = Ration().credit, 0
        self._checked: tuple[str, ...] = ()
        self._put_off: tuple[str, ...] = ()
        self._open: dict[int, tuple[Step, float]] = {}

    def allow(self, step: Step) -> Step:
        if step.number not in self._open:
            share = max(self._credit, 0.0) / _SPREAD
            self._credit -= share
            self._settled += 1
            purse = share / (self._settled * _GOLDEN % 1)
            allowance = Allowance(purse, self._checked, self._put_off)
            self._open[step.number] = replace(step, allowance=allowance), share
        return self._open[step.number][0]

    def settle(self, step: Step, left: Allowance | None) -> None:
        self._credit += self._open.pop(step.number)[1]
        if left is not None:
            self._credit += left.credit - step.allowance.credit
            self._checked = tuple(dict.fromkeys([*self._checked, *left.checked]))
            self._put_off += left.put_off


def ration_of(allowance: Allowance) -> Ration:
    return Ration("some", allowance.credit, set(allowance.checked), list(allowance.put_off))


def left_of(ration: Ration, given: Allowance) -> Allowance | None:
    """The credit that a case has left, and what it has added. None if it launched nothing that counts."""
    checked = tuple(sorted(ration.checked.difference(given.checked)))
    left = Allowance(ration.credit, checked, tuple(ration.put_off[len(given.put_off) :]))
    return None if left == Allowance(given.credit) else left
