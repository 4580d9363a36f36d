"""Reading the text of GPUEMU_WATCH."""

from __future__ import annotations

import re
from collections.abc import Iterator

ON = ("auto", "1", "true", "yes", "on")
OFF = ("off", "0", "false", "no", "none")

# What editors, chat programs and spreadsheets put in place of what was typed.
_PLAIN = str.maketrans("\u2018\u2019\u201c\u201d\r", "''\"\"\n", "\ufeff\u200b")
_COMMENT = r"(?m)(?:^|(?<=\s))#.*"
_STEP = r"""\.[\w*?]+|\[\s*(?:"[^"]*"|'[^']*'|[^\[\]'"]+)\s*\]"""
_ENTRY = rf"([\w*?./\\-]+)\s*::?\s*([\w*?]+(?:{_STEP})*)\s*(?:=\s*(\S.*))?"


class Entry:
    """`module:path=op`. Not a dataclass, which would take longer to import than Python takes to start."""

    def __init__(self, module: str, path: str, op: str | None) -> None:
        self.module, self.path, self.op = module, path, op
        self.has_wildcard = has_wildcard(module + path)

    def __str__(self) -> str:
        return f"{self.module}:{self.path}"

    @property
    def steps(self) -> list[tuple[bool, str]]:
        """Each part of the path, and whether it is a table's key."""
        parts = re.findall(_STEP, f".{self.path}")
        return [(True, _unquoted(part[1:-1])) if part[0] == "[" else (False, part[1:]) for part in parts]

    @property
    def source(self) -> tuple[str, str] | None:
        """The module and name of the op, unless it is a built-in or a signature."""
        head = (self.op or "").partition("(")[0]
        match = re.fullmatch(r"([\w./\\-]+)\s*::?\s*([\w.]+)\s*", head)
        return match and (_module_name(match[1]), match[2])


class Wanted:
    def __init__(self) -> None:
        self.auto = False
        self.entries: list[Entry] = []
        self.problems: list[str] = []


def parse(text: str) -> Wanted:
    wanted = Wanted()
    for item in _items(text):
        if item.lower() in ON:
            wanted.auto = True
        elif item and item.lower() not in OFF:
            match = re.fullmatch(_ENTRY, item)
            if (
                match is None
                or _depths(item)[-1]
                or not (module := _module_name(match[1]))
                or _runs_on(match[3])
            ):
                wanted.problems.append(f"cannot read {item[:200]!r}; {_advice(item)}")
            else:
                _add(wanted, Entry(module, match[2], match[3] and _unquoted(match[3])))
    return wanted


def has_wildcard(text: str) -> bool:
    return "*" in text or "?" in text


def _runs_on(op: str | None) -> bool:
    """Whether another entry follows, with only a space before it."""
    return op is not None and "->" not in op and bool(re.search(r"[\w)] [\w*]", re.sub(r"\(.*\)", "()", op)))


def _add(wanted: Wanted, entry: Entry) -> None:
    earlier = next((each for each in wanted.entries if str(each) == str(entry)), None)
    if earlier is None:
        wanted.entries.append(entry)
    elif earlier.op != entry.op:
        wanted.problems.append(f"{entry} is named twice, with different ops; the first counts")


def _items(text: str) -> Iterator[str]:
    """Split outside brackets."""
    if text.isalnum():  # as `auto` is, which then costs no regular expression
        yield text
        return
    text = re.sub(r"\\\n", " ", re.sub(_COMMENT, "", text.replace("\r\n", "\n").translate(_PLAIN)))
    text, start = _unquoted(text) + "\n", 0
    depths = _depths(text)
    for at, character in enumerate(text):
        if (character in ",;\n" and depths[at + 1] <= 0) or at == len(text) - 1:
            yield _unquoted(" ".join(text[start:at].split()))
            start = at + 1


def _depths(text: str) -> list[int]:
    """How many brackets are open before each character, and at the end."""
    depths = [0]
    for character in text:
        depths.append(depths[-1] + (character in "([") - (character in ")]"))
    return depths


def _unquoted(text: str) -> str:
    """A shell removes quotes, but Docker's env files and cmd.exe pass them on."""
    text = text.strip()
    is_quoted = len(text) > 1 and text[0] in "'\"" and text[-1] == text[0] and text.count(text[0]) == 2
    return text[1:-1].strip() if is_quoted else text


def _module_name(source: str) -> str:
    return re.sub(r"[/\\]", ".", source.removesuffix(".py")).strip(".")


def _advice(item: str) -> str:
    if _depths(item)[-1]:
        return "its brackets do not match"
    if dotted := re.fullmatch(r"([\w*?.]+)\.([\w*?]+)\s*(=.*)?", item):
        return f"put a colon after the module, as in {dotted[1]}:{dotted[2]}{dotted[3] or ''}"
    return "write auto or module:function=op, with commas between entries"
