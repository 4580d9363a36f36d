"""Finds the declarations at the top level of CUDA C++, without understanding them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

_COMMENT_OR_LITERAL = re.compile(
    r"""//(?:\\\n|[^\n])* | /\*.*?\*/
    | \b(?:u8|[uUL])?R"([^\s()\\]{0,16})\(.*?\)\1"
    | "(?:\\.|[^"\\\n])*" | (?<![0-9A-Fa-f])'(?:\\.|[^'\\\n])+'""",
    re.VERBOSE | re.DOTALL,
)
DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w*)(?:\\\n|[^\n])*", re.MULTILINE)
_SCOPE = re.compile(r"(inline\s+)?namespace\b[\w\s:]*|extern\s*")  # the "C" is masked
_TYPE = re.compile(r"(typedef\s+)?(struct|class|union|enum)\b")
_ATTRIBUTE = re.compile(r"\b(__launch_bounds__|__align__|alignas|__attribute__|__maxnreg__|decltype)\s*\(")
_CLOSING = {"(": ")", "{": "}", "[": "]"}


class Unsure(Exception):
    """Only nvcc can be trusted with this source."""


@dataclass(frozen=True)
class Declaration:
    start: int
    end: int
    head: str  # up to a function's body, less a template's parameters and the attributes with arguments
    body: int | None  # where that begins
    parameters: str | None  # None for what is no function
    anonymous: bool  # in a namespace without a name


def blanked(text: str) -> str:
    """Spaces, on the same lines and in the same columns."""
    return re.sub(r"(?!\\\n)[^\n]", " ", text)


def masked(text: str) -> str:
    """The code alone, with comments and literals blanked."""
    return _COMMENT_OR_LITERAL.sub(lambda found: blanked(found[0]), text)


def closing(code: str, at: int) -> int:
    """The end of the bracketed text that begins at this index."""
    opener, depth = code[at], 0
    for found in re.compile(re.escape(opener) + "|" + re.escape(_CLOSING[opener])).finditer(code, at):
        depth += 1 if found[0] == opener else -1
        if not depth:
            return found.end()
    raise Unsure("a bracket is never closed")


def declarations(text: str) -> Iterator[Declaration]:
    code = masked(text)
    plain = DIRECTIVE.sub(lambda found: re.sub(r"[^\n]", " ", found[0]), code)
    _require_whole_branches(code, plain)
    scopes: list[bool] = []
    start = at = 0
    while found := re.compile(r"[;{}(\[]").search(plain, at):
        at, head = found.end(), plain[start : found.start()].strip()
        if found[0] == "}":
            if head or not scopes:
                raise Unsure("a brace closes no namespace")
            scopes.pop()
        elif found[0] == "{" and _SCOPE.fullmatch(head):
            scopes.append(head == "namespace")
        elif found[0] == ";":
            if head:
                yield _declaration(code, plain, start, at, None, any(scopes))
        else:
            at = closing(plain, found.start())
            if found[0] != "{" or _parameters(_simplified(head)) is None:
                continue
            yield _declaration(code, plain, start, at, found.start(), any(scopes))
        start = at
    if scopes or plain[start:].strip():
        raise Unsure("the last declaration has no end")


def _declaration(
    code: str, plain: str, start: int, end: int, body: int | None, anonymous: bool
) -> Declaration:
    start = end - len(plain[start:end].lstrip())
    head = _simplified(plain[start : body or end])
    parameters = _parameters(head)
    if parameters is not None and any(
        found[1] != "line" for found in DIRECTIVE.finditer(code, start, body or end)
    ):
        raise Unsure("a function's head has a directive in it")
    return Declaration(start, end, head, body, parameters, anonymous)


def _simplified(head: str) -> str:
    if found := re.match(r"template\s*<", head):
        depth = 1
        for bracket in re.compile(r"\([^()]*\)|[<>]").finditer(head, found.end()):
            depth += {"<": 1, ">": -1}.get(bracket[0], 0)
            if not depth:
                return _simplified(head[bracket.end() :].lstrip())
        raise Unsure("a template's parameters have no end")
    while found := _ATTRIBUTE.search(head):
        head = head[: found.start()] + head[closing(head, found.end() - 1) :]
    return head.strip()


def _parameters(head: str) -> str | None:
    at = head.find("(")
    before = head[:at].partition("operator")[0]
    if at < 0 or _TYPE.match(head) or re.search(r"[={\[]|^(typedef|using|static_assert)\b", before):
        return None
    return head[at + 1 : closing(head, at) - 1]


def _require_whole_branches(code: str, plain: str) -> None:
    """If every branch of an #if closes what it opens, it does not matter which one is taken."""
    opened: list[int] = []
    for found in DIRECTIVE.finditer(code):
        if found[1].startswith(("el", "endif")) and opened:
            branch = plain[opened.pop() : found.start()]
            if any(branch.count(opener) != branch.count(closer) for opener, closer in _CLOSING.items()):
                raise Unsure("a branch of an #if leaves a bracket open")
        if found[1].startswith(("if", "el")):
            opened.append(found.end())
