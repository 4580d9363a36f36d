"""Small calls before a campaign, to learn the device and rank that a kernel is written for."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gpuemu_core.inputs.case import PLAIN_SIZES, Case, plain_case
from gpuemu_core.model.observation import DeviceRecord
from gpuemu_core.model.op import Op
from gpuemu_core.model.signature import LEADING
from gpuemu_core.run.calls import Call, call_kernel
from gpuemu_core.run.devices import relocated
from gpuemu_core.run.refusals import settled
from gpuemu_core.run.subject import Subject
from gpuemu_core.run.trial import taking

ON_FIRST_CALL = "on the kernel's first call: "


@dataclass(frozen=True)
class FirstCall:
    """The subject to fuzz, and the first call that it did not refuse: a fault may show on that one alone."""

    subject: Subject
    made: tuple[Case, Call] | None = None
    refused_ranks: tuple[int, ...] = ()

    @property
    def record(self) -> DeviceRecord:
        return self.made[1].observation.device if self.made else DeviceRecord()


def first_call(subject: Subject) -> FirstCall:
    """A built-in moves to another rank only if the kernel refuses the usual one. A crash moves nothing."""
    op, refused = subject.op, list[int]()
    others = op.builtin.fallback_ranks if op.builtin and LEADING not in (subject.options.dims or {}) else ()
    if not others and (subject.device == "cpu" or subject.adapter.name != "torch"):
        return FirstCall(subject)
    too_few = -1  # Having too few axes is no reason to try fewer.
    for ranked in (op, *(op.changed(ranks=(rank,)) for rank in others)):
        if ranked.ranks[0] <= too_few:
            continue
        candidate = replace(subject, op=ranked)
        for case in _plain_cases(ranked):
            candidate, call = _call(candidate, case)
            with contextlib.suppress(MemoryError):
                lacks_an_axis = bool(others) and call.raised is not None and call.raised.by == "axis"
                too_few = ranked.ranks[0] if lacks_an_axis else too_few
                is_refused = lacks_an_axis or settled(candidate, case, call).refusal is not None
                if not is_refused or call.observation.device.unchecked:
                    return FirstCall(candidate, (case, call), tuple(refused))
        refused.append(len(next(iter(case.shapes.values()), ())))
    return FirstCall(subject)


def first_turn(dtype: str, shapes: Mapping[str, Sequence[int]]) -> str:
    """What an audience asks for, to see the first call that has these arguments."""
    return f"first call {dtype} {sorted((name, *shape) for name, shape in shapes.items())}"


def _plain_cases(op: Op) -> Iterator[Case]:
    return (plain_case(op, size, dtype, rows) for size, rows in PLAIN_SIZES for dtype in op.dtypes)


def _call(subject: Subject, case: Case) -> tuple[Subject, Call]:
    shown = taking(subject, first_turn(case.dtype, case.shapes))
    # Code that records coverage serves the other calls too, so nothing is compiled twice.
    call = call_kernel(replace(shown, records_coverage=True), case)
    moved = relocated(subject, case, call)
    return (subject, call) if moved is None else _call(moved, case)
