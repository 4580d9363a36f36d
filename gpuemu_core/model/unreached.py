"""What no case of a campaign reached, by source line. It never changes a verdict."""

from __future__ import annotations

import functools
import linecache
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpuemu_core.base.files import project_root
from gpuemu_core.model.coverage import OUTCOMES, Coverage, SiteKind, Visit

_SHOWN = 5
_LONGEST_SOURCE = 70
_INSTALLED = ("site-packages", "dist-packages")
_GENERATED = re.compile(
    r"\bc[a-z2-7]{51}\.py$"
)  # Inductor names its files by their hash. Nobody can edit them.
_NEVER_RAN, _NEVER_LAUNCHED = "never reached", "the kernel was never launched"
# In a condition's text. A test of a size is more telling than one of a mode that the kernel was not asked for.
_ABOUT_A_SIZE = re.compile(r"[<>%]|_shape_|\b\d\d")

# In the order in which a reader should meet them: a kind of site, outcomes of which it had none, and what
# that means. A site is told by its first row. Other gaps are normal, such as a mask that is never all off.
_GAPS: Sequence[tuple[SiteKind, set[str], str]] = (
    ("branch", {"true"}, "never true"),
    ("branch", {"false"}, "never false"),
    ("loop", {"one trip", "two trips", "more trips"}, "the loop's body never ran"),
    ("loop", {"two trips", "more trips"}, "the loop never made a second trip"),
    ("mask", {"all on", "partly off"}, "the mask was never on"),
    ("select", {"true"}, "never true for any element"),
    ("select", {"false"}, "never false for any element"),
    ("mask", {"partly off", "all off"}, "the mask was never off"),
)
_ORDER = [_NEVER_LAUNCHED, *(words for _, _, words in _GAPS), _NEVER_RAN]


@dataclass(frozen=True)
class Unreached:
    file: str  # from the project's root, or from the folder that it is imported from
    line: int
    kind: SiteKind
    what: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.what}"


def unreached(coverage: Coverage) -> dict[Unreached, str]:
    """Each with the file that it is in here. The project's own code comes first."""
    portable = _portable_paths()
    found = {
        Unreached(portable(visit.site.file), visit.site.line, visit.site.kind, what): visit.site.file
        for visit in _joined(coverage.visits)
        if visit.site.line > 0 and not _GENERATED.search(visit.site.file) and (what := _gap(visit))
    }

    sized = {(each.file, each.line) for each in coverage.conditions if _ABOUT_A_SIZE.search(each.text)}

    in_python = {each.site[:2] for each in coverage.visits if each.site.number < 0}

    def order(each: Unreached) -> tuple[object, ...]:
        is_installed = any(part in _INSTALLED for part in Path(found[each]).parts)
        is_a_mode = (place := (found[each], each.line)) in in_python and place not in sized
        topic = (each.what == _NEVER_RAN, is_installed, is_a_mode, _ORDER.index(each.what))
        return *topic, each.file, each.line, each.kind

    # A line that never ran is one gap, however many sites it has.
    lines = {(each.file, each.line, each.what): each for each in sorted(found, key=order, reverse=True)}
    return {each: found[each] for each in sorted(lines.values(), key=order)}


def has_gaps(coverage: Coverage) -> bool:
    return any(visit.site.line > 0 and _gap(visit) for visit in _joined(coverage.visits))


def described(
    gaps: Sequence[Unreached], source: Callable[[Unreached], str] = lambda gap: ""
) -> Iterator[str]:
    if gaps:
        yield "Not reached by any case:"
    for gap in gaps[:_SHOWN]:
        yield f"  {gap}{f': {text}' if (text := source(gap)) else ''}"
    if gaps[_SHOWN:]:
        yield f"  ... and {len(gaps) - _SHOWN} more, listed as `unreached` in the JSON"


def source_line(file: str, line: int) -> str:
    text = "".join(c if c.isprintable() else " " for c in linecache.getline(file, line)).strip()
    return text if len(text) <= _LONGEST_SOURCE else f"{text[: _LONGEST_SOURCE - 3]}..."


def sites_json(coverage: Coverage) -> list[dict[str, Any]]:
    """Every site, with the gaps that are normal too."""
    portable = _portable_paths()
    return [
        {
            "file": portable(site.file),
            "line": site.line,
            "kind": site.kind,
            "seen": sorted(visit.outcomes),
            "missing": [each for each in OUTCOMES[site.kind] if each not in visit.outcomes | visit.excused],
        }
        for visit in sorted(
            _joined(coverage.visits), key=lambda each: (portable(each.site.file), *each.site[1:])
        )
        for site in [visit.site]
    ]


def _joined(visits: Sequence[Visit]) -> list[Visit]:
    """Triton folds `if n == 1` only where n is 1, so its source shows one outcome and its IR the other."""
    folded: dict[tuple[str, int], frozenset[str]] = {}
    for each in visits:
        if each.site.number < 0 and each.site.kind == "branch":
            folded[each.site[:2]] = each.outcomes | folded.get(each.site[:2], frozenset())
    compiled = [each for each in visits if each.site.number >= 0 and each.site.kind in ("branch", "select")]
    shared = {each.site[:2] for each in compiled} & folded.keys()
    joined = {
        each.site: replace(each, outcomes=each.outcomes | folded[each.site[:2]])
        for each in compiled
        if each.site[:2] in shared
    }
    kept = [each for each in visits if each.site.number >= 0 or each.site[:2] not in shared]
    return [joined.get(each.site, each) for each in kept]


def _gap(visit: Visit) -> str | None:
    kind = visit.site.kind
    if kind == "variant":
        return None if visit.outcomes else _NEVER_LAUNCHED
    if not visit.outcomes:
        # A guard that was not reached is no gap of its own.
        return None if visit.excused & {"true", "false", "one trip"} else _NEVER_RAN
    covered = visit.outcomes | visit.excused
    return next((words for each, wanted, words in _GAPS if each == kind and not wanted & covered), None)


def _portable_paths() -> Callable[[str], str]:
    root = project_root().resolve()

    @functools.cache
    def portable(file: str) -> str:
        path = Path(file).resolve()
        parts = Path(file).parts
        if installed := [at for at, part in enumerate(parts) if part in _INSTALLED]:
            return "/".join(parts[installed[-1] + 1 :])
        if path.is_relative_to(root):
            return path.relative_to(root).as_posix()
        # Elsewhere, only its packages are the same on another machine.
        top = path.parent
        while top != top.parent and (top / "__init__.py").is_file():
            top = top.parent
        return path.relative_to(top).as_posix()

    return portable
