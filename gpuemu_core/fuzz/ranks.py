"""A built-in's other ranks: dealing them, and finding out which of them a kernel is not written for."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from gpuemu_core.base.rng import Rng
from gpuemu_core.inputs.case import Case, plain_case
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.op import MAX_RANK
from gpuemu_core.model.seeds import parse_seed
from gpuemu_core.model.signature import LEADING, leading_rank
from gpuemu_core.model.verdict import inconclusive
from gpuemu_core.run.calls import call_kernel
from gpuemu_core.run.subject import Subject
from gpuemu_core.run.trial import Trial

_USUAL_CARDS = 8
# Times that a rank is refused, and the same case taken at the usual one, before it is dealt no more.
_REFUSALS = 2


def ranks_of(subject: Subject) -> tuple[int, ...]:
    """How many leading axes a built-in's cases may have, the usual number first. A user's op deals its own."""
    op = subject.op
    is_open = LEADING not in (subject.options.dims or {}) and any(param.leading for param in op.inputs)
    if not (op.builtin and is_open):
        return ()
    usual = op.ranks[0]
    return usual, *range(usual + 1, MAX_RANK + 1), *reversed(range(usual))


class RankDeck:
    def __init__(self, header: Header) -> None:
        self._key = parse_seed(header.options["seed"])
        others = header.ranks[1:]
        self._cards = [*[None] * _USUAL_CARDS, *others, *others[:1]]
        self._taken: set[int] = set()
        self._refusals: Counter[int] = Counter()

    def deal(self, number: int) -> int | None:
        """None for the usual rank."""
        lap, place = divmod(number, len(self._cards))
        rank = Rng(self._key, "rank", lap).shuffled(self._cards)[place]
        return (
            None if rank is None or (self._refusals[rank] >= _REFUSALS and rank not in self._taken) else rank
        )

    def note_taken(self, case: CaseResult) -> None:
        self._taken.add(leading_rank(case.sizes))

    def note_refused(self, rank: int) -> None:
        self._refusals[rank] += 1

    @property
    def refused(self) -> list[int]:
        return sorted(self._refusals.keys() - self._taken)


def at_other_rank(subject: Subject, case: Case, trial: Trial) -> Trial:
    """A kernel that plainly cannot take this rank has refused it. One that misreads it has failed."""
    op, rank = subject.op, leading_rank(case.sizes)
    if trial.verdict.status != "fail" or rank not in ranks_of(subject)[1:]:
        return trial
    forward = replace(subject, options=replace(subject.options, grad=False), records_coverage=False)
    plain = plain_case(op.changed(ranks=(rank,)), dtype=case.dtype)
    call = call_kernel(forward, plain)
    seen = call.observation
    # Few products and lookups take a batch, and a result that lacks its axes misleads nobody.
    lacks_the_batch = op.ranks == (0,) and any(
        values.ndim == len(param.axes(0)) for param, values in zip(op.outputs, seen.outputs, strict=False)
    )
    if seen.device.findings or (call.raised is None and not lacks_the_batch):
        return trial
    reason = call.raised.text if call.raised else "its result has no batch axes"
    return replace(trial, verdict=inconclusive(reason).noting(refused=True))
