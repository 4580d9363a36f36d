"""What a campaign's verdict covers: what was judged, what was only ever refused, and what is missing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.signature import LEADING

DTYPE = "<dtype>"  # its key in Header.asked, beside the names of dimensions
LONG = 4096
_SIZE_KINDS = ("1", "powers of two", "other multiples of 16", "other even", "odd", f"over {LONG}")
_TOPICS = ("dtypes", "ranks", "layouts", "sizes", "values")
_MOST_SHOWN = 6

# What a case is an example of: a topic, and a value of it. Each dimension is a topic of "sizes".
Feature = tuple[str, str, Any]


@dataclass(frozen=True)
class Scope:
    """`judged` and `refused` have `dtypes`, `ranks`, `layouts` and `values`, and `sizes` by dimension."""

    judged: Mapping[str, Any]
    refused: Mapping[str, Any]  # never judged, and not merely beside something else that was refused
    missing: Sequence[str]  # why this is no pass, though nothing failed

    @classmethod
    def of(cls, header: Header, cases: Sequence[CaseResult]) -> Scope:
        judged = {feature for case in cases if case.is_judged for feature in _features(case)}
        new: dict[str, list[set[Feature]]] = {}
        for case in cases:
            if case.status == "rejected":
                new.setdefault(case.reason, []).append(set(_features(case)) - judged)
        refused = {("ranks", "", rank) for rank in header.refused_ranks}.union(*map(_blamed, new.values()))
        missing = [
            f"{'' if name == DTYPE else f'{name}='}{value} was never judged"
            for name, value in gaps(header, cases)
            if _is_taken(value, cases)
            or (value in header.asked.get(name, ()) and not _is_zero(name, value, cases))
        ]
        if unchecked := sum("unchecked" in case.verdict.details for case in cases):
            missing.append(f"some of its code could not be checked, in {unchecked} of the cases")
        missing += header.unchecked if not unchecked else []
        missing += [
            f"{kernel} failed to launch, and its caller gave up on it" for kernel in _abandoned(header, cases)
        ]
        return cls(_grouped(judged), _grouped(refused), missing)

    def __str__(self) -> str:
        lines = {"Judged": _described(self.judged), "Refused": _described(self.refused)}
        return "\n".join(f"{label}: {text}" for label, text in lines.items() if text)

    @property
    def shortfall(self) -> str:
        more = [f"and {len(self.missing) - _MOST_SHOWN} more"] * (len(self.missing) > _MOST_SHOWN)
        return ", ".join([*self.missing[:_MOST_SHOWN], *more])


def gaps(header: Header, cases: Sequence[CaseResult]) -> list[tuple[str, Any]]:
    """The op's dtypes and the listed sizes that no judged case has."""
    # An empty output has nothing to judge, so it is enough that such a case ran.
    ran = [c for c in cases if c.is_judged or (c.status == "inconclusive" and 0 in c.sizes.values())]
    seen: set[tuple[str, Any]] = {(DTYPE, case.dtype) for case in ran if case.is_judged}
    seen |= {(name, size) for case in ran for name, size in case.sizes.items() if case.is_judged or not size}
    wanted = {**header.asked, DTYPE: header.dtypes}
    return [(name, value) for name, values in wanted.items() for value in values if (name, value) not in seen]


def _abandoned(header: Header, cases: Sequence[CaseResult]) -> list[str]:
    """Kernels that passing cases did without, ever since a launch failed."""
    since = dict.fromkeys(header.never_ran, 0)
    for at, case in enumerate(cases):
        if kernel := case.verdict.details.get("never_ran"):
            since.setdefault(kernel, at)
    later = {kernel: [case for case in cases[at:] if case.status == "pass"] for kernel, at in since.items()}
    return [k for k, passes in later.items() if passes and not any(k in case.launched for case in passes)]


def _is_zero(name: str, size: object, cases: Sequence[CaseResult]) -> bool:
    """Whether the kernel matched a right answer of zeros there, as a norm over one element has."""
    rules = [case.verdict.rules for case in cases if case.sizes.get(name) == size]
    return any("zeros_would_pass" in each for each in rules)


def _is_taken(dtype: object, cases: Sequence[CaseResult]) -> bool:
    return any(case.dtype == dtype and case.status != "rejected" for case in cases)


def _blamed(new: Sequence[set[Feature]]) -> set[Feature]:
    """`new` has what was never judged, for each case that one line refused. The commonest topic explains most."""
    counts = Counter(topic for features in new for topic in {feature[:2] for feature in features})
    if not counts:
        return set()
    topic = min(counts, key=lambda each: (-counts[each], _TOPICS.index(each[0]), each[1]))
    blamed = {feature for features in new for feature in features if feature[:2] == topic}
    rest = [{f for f in features if f[0] != "values"} for features in new if not features & blamed]
    # One case with something new in it may be chance.
    return blamed | (_blamed(rest) if sum(map(bool, rest)) > max(1, len(rest) // 2) else set())


def _features(case: CaseResult) -> Iterator[Feature]:
    yield "dtypes", "", case.dtype
    for shape in list(case.shapes.values())[:1]:
        yield "ranks", "", len(shape)
    for name, size in case.sizes.items():
        yield "sizes", f"axis {name.removeprefix(LEADING)}" if name.startswith(LEADING) else name, _kind(size)
    for name in {**case.shapes, **case.layouts}:
        yield "layouts", "", case.layouts.get(name, "contiguous")
    for family in case.values.values():
        yield "values", "", family


def _kind(size: int) -> str:
    holds = (size == 1, size & (size - 1) == 0, size % 16 == 0, size % 2 == 0, True)
    return _SIZE_KINDS[-1 if size > LONG else holds.index(True)]


def _grouped(features: set[Feature]) -> dict[str, Any]:
    found: dict[str, Any] = {"dtypes": [], "ranks": [], "sizes": {}, "layouts": [], "values": []}
    for topic, name, value in sorted(
        features, key=lambda f: (*f[:2], _SIZE_KINDS.index(f[2]) if f[1] else f[2])
    ):
        (found[topic].setdefault(name, []) if name else found[topic]).append(value)
    return found


def _described(part: Mapping[str, Any]) -> str:
    alike: dict[str, list[str]] = {}
    for name, kinds in part["sizes"].items():
        alike.setdefault(
            "every kind of size" if len(kinds) == len(_SIZE_KINDS) else ", ".join(kinds), []
        ).append(name)
    phrases = [", ".join(part["dtypes"]), "rank " * bool(part["ranks"]) + ", ".join(map(str, part["ranks"]))]
    phrases += [f"{' and '.join(names)}: {kinds}" for kinds, names in alike.items()]
    for topic, noun in (("layouts", "layouts"), ("values", "kinds of values")):
        listed = part[topic]
        phrases.append(
            f"{len(listed)} {noun}"
            if len(listed) > _MOST_SHOWN
            else f"{topic} " * bool(listed) + ", ".join(listed)
        )
    return "; ".join(filter(None, phrases))
