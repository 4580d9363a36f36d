"""A built-in's other ranks: dealing them, and finding out which of them a kernel is not written for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from gpuemu_core.base.rng import Rng
from gpuemu_core.inputs.case import PLAIN_SIZES, Case, plain_case
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.op import MAX_RANK, Op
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
    if trial.verdict.status != "fail" or leading_rank(case.sizes) not in ranks_of(subject)[1:]:
        return trial
    forward = replace(subject, options=replace(subject.options, grad=False), records_coverage=False)
    reason = _refusal(forward, case, has_crashed=trial.verdict.kind == "crash")
    return trial if reason is None else replace(trial, verdict=inconclusive(reason).noting(refused=True))


def _refusal(subject: Subject, case: Case, has_crashed: bool) -> str | None:
    """An error on a plain input is about its rank only if the same input is taken at the usual one."""
    op, reason = subject.op, None
    ranked = op.changed(ranks=(leading_rank(case.sizes),))
    for other, usual in zip(_plain_cases(ranked, case), _plain_cases(op, case), strict=True):
        call = call_kernel(subject, other)
        if call.observation.device.findings:
            return None
        if call.raised is None:
            # Few products and lookups take a batch, and a result that lacks its axes misleads nobody.
            outputs = zip(op.outputs, call.observation.outputs, strict=False)
            lacks_the_batch = op.ranks == (0,) and any(got.ndim == len(p.axes(0)) for p, got in outputs)
            return "its result has no batch axes" if lacks_the_batch else None
        reason = call.raised.text
        if call_kernel(subject, usual).raised is None:
            return reason
    return reason if has_crashed else None


def _plain_cases(op: Op, like: Case) -> Iterator[Case]:
    """The last has the widths and scalars that got past the kernel's checks."""
    yield from (plain_case(op, size, like.dtype, rows) for size, rows in PLAIN_SIZES)
    widths = {name: size for name, size in like.sizes.items() if not name.startswith(LEADING)}
    yield Case(op, sizes={**widths, LEADING: [2] * op.ranks[0]}, dtype=like.dtype, inputs=like.free_scalars)
