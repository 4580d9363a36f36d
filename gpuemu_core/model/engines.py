"""Which engine ran how many launches of each kernel."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from gpuemu_core.model.observation import EngineRun

Tally = Mapping[str, Mapping[str, int]]  # by kernel, then by engine
_MOST_NAMED = 4


def tally(runs: Iterable[EngineRun]) -> dict[str, dict[str, int]]:
    return summed({run.kernel: {run.engine: 1}} for run in runs)


def summed(tallies: Iterable[Tally]) -> dict[str, dict[str, int]]:
    total: dict[str, Counter[str]] = defaultdict(Counter)
    for each in tallies:
        for kernel, counts in each.items():
            total[kernel].update(counts)
    return {kernel: dict(counts) for kernel, counts in total.items()}


def described(counts: Tally) -> str:
    """Such as `ttir ran 120 launches; ptx ran 9 launches, none of scale`."""
    phrases = []
    for engine in sorted({engine for each in counts.values() for engine in each}, reverse=True):
        total = sum(each.get(engine, 0) for each in counts.values())
        absent = [kernel for kernel, each in counts.items() if engine not in each]
        named = ", ".join(absent[:_MOST_NAMED] + ["…"] * (len(absent) > _MOST_NAMED))
        phrases.append(
            f"{engine} ran {total} launch{'es' * (total > 1)}" + f", none of {named}" * bool(absent)
        )
    return "; ".join(phrases)
