"""The whole numbers in an extension's host code, which chooses kernels where no engine sees it."""

from __future__ import annotations

import bisect
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from gpuemu_core.sdk.kernels import Constant
from gpuemu_cuda.extensions.lines import line_directive
from gpuemu_cuda.extensions.model import Extension, Source
from gpuemu_cuda.extensions.scanning import DIRECTIVE, Unsure, blanked, closing, masked
from gpuemu_ptx.syntax.names import is_library

_MOST_FILES, _LARGEST_FILE, _MOST_CONSTANTS = 64, 1 << 20, 256
_LARGEST_SIZE = (1 << 31) - 2
_LINE = re.compile(r'^#line (\d+) "(.*)"$', re.MULTILINE)
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"\n]+)"', re.MULTILINE)
_DEVICE_HEAD = re.compile(r"(?<!__host__ )\b__(?:global|device)__\b(?!\s*__host__)[^;{}#]*\{")
# Subscripts, axes and ranks.
_NOT_SIZES = re.compile(
    r"\[\s*\d+\s*\]|\.(?:size|stride|squeeze|unsqueeze|transpose|permute|sum|flatten)\([-\d\s,{}]*\)"
    r"|\b(?:dim|ndimension)\(\)\s*[<>=!]=?\s*\d+|accessor\w*<[^<>]*>",
)
_STATEMENT = re.compile(r"^[ \t]*#(?:\\\n|[^\n;{}])*|[^;{}\s][^;{}#]*", re.MULTILINE)
_DEFINITION = re.compile(
    r"(?:#\s*define\s+(\w+)\s|[^=(]*\b(?:constexpr|const)\b[^=(]*?(\w+)\s*=)(.*)", re.DOTALL
)
_LITERAL = re.compile(r"(?<![\w.])(0[xX][\da-fA-F']+|\d[\d']*)[uUlL]*(?![\w.])")
_NUMBER = r"(?<![\w.])(\d{1,20})(?![\w.])"
# Each where its neighbours cannot bind more tightly.
_FOLDS: tuple[tuple[re.Pattern[str], Callable[..., int]], ...] = (
    (re.compile(rf"(?<![\w>])\({_NUMBER}\)"), int),
    (re.compile(rf"(?<![/%]){_NUMBER}\*{_NUMBER}"), operator.mul),
    (re.compile(rf"(?<![*/%]){_NUMBER}/{_NUMBER}"), lambda a, b: a // max(b, 1)),
    (re.compile(rf"(?<![-+*/%]){_NUMBER}\+{_NUMBER}(?![*/%])"), operator.add),
    (re.compile(rf"(?<![-+*/%]){_NUMBER}-{_NUMBER}(?![*/%])"), lambda a, b: max(a - b, 0)),
    (re.compile(rf"(?<![-+*/%]){_NUMBER}<<{_NUMBER}(?![-+*/%])"), lambda a, b: a << min(b, 40)),
)
_DIVIDING = re.compile(r"(?:[/%]=?|(?i:div|round|align)\w*\([^;]*,)$")


def host_constants(extension: Extension) -> tuple[Constant, ...]:
    """A statement's are all on its first line."""
    flags = (*extension.cxx_flags, *extension.nvcc_flags)
    names = {found[1]: found[2] for flag in flags if (found := re.fullmatch(r"-D(\w+)=(\d+)", flag))}
    folders = [extension.folder / flag[2:] for flag in flags if flag.startswith("-I")]
    seen: set[Path] = set()
    files = [each for source in extension.sources for each in _with_headers(source, folders, seen)]
    numbers = {source: list(_constants(source.text, names)) for source in files}
    # A header from elsewhere that launches nothing is a library's, such as CUTLASS, and only lends its names.
    homes = {source.path.parent for source in extension.sources}
    headers = [source for source in files if source.path.parent in homes or "<<<" in source.text]
    kept = (constant for source in (*extension.sources, *headers) for constant in numbers[source])
    return tuple(dict.fromkeys(kept))[:_MOST_CONSTANTS]


def _with_headers(source: Source, folders: list[Path], seen: set[Path]) -> Iterator[Source]:
    """Each after those that it includes."""
    for name in _INCLUDE.findall(source.text):
        with suppress(OSError, ValueError, StopIteration):
            path = next(
                path for folder in (source.path.parent, *folders) if (path := folder / name).is_file()
            )
            is_new = path.resolve() not in seen and len(seen) < _MOST_FILES
            if is_new and not is_library(str(path)) and path.stat().st_size <= _LARGEST_FILE:
                seen.add(path.resolve())
                text = line_directive(path, 1) + path.read_text(errors="replace")
                yield from _with_headers(Source(path, text), folders, seen)
    yield source


def _constants(text: str, names: dict[str, str]) -> Iterator[Constant]:
    directives = list(_LINE.finditer(text))
    starts = [found.end() for found in directives]
    for statement in _STATEMENT.finditer(_host_code(text)):
        definition = _DEFINITION.fullmatch(statement[0].strip())
        value = _folded(definition[3] if definition else statement[0], names)
        if definition and value.isdigit():
            names[definition[1] or definition[2]] = value
            continue
        if definition:
            names.pop(definition[1] or definition[2], None)
        divisors, sizes = _numbers(value)
        if not any(each > 1 for each in (*divisors, *sizes)):
            continue
        directive = directives[bisect.bisect_left(starts, statement.start()) - 1]
        file = re.sub(r"\\(.)", r"\1", directive[2])
        line = int(directive[1]) + text.count("\n", directive.end(), statement.start()) - 1
        yield from (Constant(file, line, each, "divisor") for each in divisors if 1 < each < _LARGEST_SIZE)
        yield from (Constant(file, line, each, "size") for each in sizes if 1 < each < _LARGEST_SIZE)


def _host_code(text: str) -> str:
    """Of the same length. The PTX speaks for the device's code."""
    code = DIRECTIVE.sub(lambda found: found[0] if found[1] == "define" else blanked(found[0]), masked(text))
    for head in list(_DEVICE_HEAD.finditer(code)):
        with suppress(Unsure):
            if code[head.end() - 1] == "{":
                end = closing(code, head.end() - 1)
                code = f"{code[: head.start()]}{blanked(code[head.start() : end - 1])};{code[end:]}"
    return _NOT_SIZES.sub(lambda found: blanked(found[0]), re.sub("<<<|>>>", ";;;", code))


def _folded(code: str, names: dict[str, str]) -> str:
    code = _LITERAL.sub(lambda found: _decimal(found[1].replace("'", "")), code)
    code = re.sub(r"(?<![\w.])[A-Za-z_]\w*", lambda found: names.get(found[0], found[0]), code)
    code, before = re.sub(r"[\s\\]*([^\w\s\\])[\s\\]*", r"\1", code).strip(), None
    while code != before:
        before = code
        for pattern, fold in _FOLDS:
            if found := pattern.search(code):
                code = f"{code[: found.start()]}{fold(*map(int, found.groups()))}{code[found.end() :]}"
                break
    return code


def _decimal(literal: str) -> str:
    return str(int(literal, 16 if literal[:2].lower() == "0x" else 10)) if len(literal) < 20 else ""


def _numbers(code: str) -> tuple[list[int], list[int]]:
    """The divisors, and the other numbers."""
    divisors: list[int] = []
    sizes: list[int] = []
    addends: list[int] = []
    for found in re.finditer(_NUMBER, code):
        number, before = int(found[1]), code[max(0, found.start() - 80) : found.start()]
        if _DIVIDING.search(before):
            divisors.append(number)
        elif re.search(r"(?<!&)&~?$", before) and not number & (number + 1):
            divisors.append(number + 1)
        elif before.endswith(">>") and number < 31:
            divisors.append(1 << number)
        else:
            (addends if before.endswith("+") else sizes).append(number)
    # As in (n + 255) / 256.
    return divisors, sizes + [each for each in addends if each not in divisors and each + 1 not in divisors]
