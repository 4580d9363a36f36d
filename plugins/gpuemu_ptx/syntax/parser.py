"""PTX text to a Module, in linear time. Whether its instructions make sense is for their reader to say."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from gpuemu_ptx.syntax import constants, declarations
from gpuemu_ptx.syntax.bodies import Body
from gpuemu_ptx.syntax.model import Function, Instruction, Malformed, Module, Variable
from gpuemu_ptx.syntax.tokens import NAME, STRING, Tokens, without_comments

MAX_CHARACTERS = 1 << 29

_PRAGMA = rf"\.pragma\b(?:\s*+{STRING}\s*+,?)++;"
_DIRECTIVE = re.compile(
    rf"""\s*+(?:
      (?P<end>\Z)
    | (?P<version>\.version\s++(?P<major>\d{{1,9}})\.(?P<minor>\d{{1,9}}))
    | (?P<target>\.target\s++\w++(?:\s*+,\s*+\w++)*+)
    | (?P<file>\.file\s++(?P<index>\d{{1,9}})\s++(?P<path>{STRING})(?:[ \t]*+{STRING})?(?:\s*+,\s*+\w++)*+)
    | (?P<nothing>;|\.address_size\s++\d++|{_PRAGMA}|\.section\b[^{{]*+\{{[^}}]*+\}}|@@DWARF[^\n]*+)
    | (?P<alias>\.alias\s++(?P<new>{NAME})\s*+,\s*+(?P<old>{NAME})\s*+;)
    | (?P<function>(?:\.(?:visible|extern|weak)\s*+)*+\.(?P<kind>entry|func)\b
        (?P<header>(?:{_PRAGMA}|[^{{;])*+)(?P<opening>[{{;]))
    | (?P<declaration>\.[^;]*+);
    | (?P<code>[{{}}]|[@a-z][^;]*+;)
    )""",
    re.VERBOSE | re.ASCII,
)
_NEXT_BRACE = re.compile(rf'(?:[^{{}}"]++|{STRING}|\{{[^{{}}"]*+\}})*+([{{}}])')
_ARCHITECTURE = re.compile(r"sm_[1-9]\d\d?[af]?\b")
_ESCAPE = re.compile(rb"\\([0-3][0-7][0-7]|.)")
_FROM_BODY = ("body", "labels", "branch_targets", "variables", "place")


def parse(text: str) -> Module:
    """A function's body is read at its first use, which raises Malformed if the fault lies there."""
    if len(text) > MAX_CHARACTERS:
        raise Malformed(f"the PTX has {len(text):,} characters, over the limit of {MAX_CHARACTERS:,}")
    bare = without_comments(text)
    if not bare.lstrip().startswith(".version"):
        raise Malformed("it is not PTX, which starts with a .version directive")
    reader = _Reader(bare)
    try:
        reader.read()
    except Malformed as problem:
        raise Malformed(f"line {reader.line}: {problem}") from None
    if not reader.target:
        raise Malformed("the PTX has no .target directive that names an architecture")
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
    return Module(reader.version, reader.target, reader.functions, reader.variables, digest, reader.debug)


def parse_statements(text: str) -> tuple[Instruction, ...]:
    """Inline assembly: the inside of a function. Its `$0` and the like are symbols."""
    body = Body(without_comments(text) + ";", 1, (), {})
    return tuple(body.instructions)


class _Deferred(Function):
    """A library's module has hundreds of kernels, of which a program launches a few."""

    def __init__(self, read: Callable[[], Body], **header: Any) -> None:
        vars(self).update(header, _read=read)

    def __getattr__(self, name: str) -> Any:
        if name not in _FROM_BODY:
            raise AttributeError(name)
        body = self._read()
        parts = (tuple(body.instructions), body.labels, body.branch_targets, body.variables, body.place)
        for field, value in zip(_FROM_BODY, parts, strict=True):
            vars(self).setdefault(field, value)  # instructions have identity, so the first reading stays
        return vars(self)[name]


class _Reader:
    def __init__(self, text: str) -> None:
        self.version, self.target, self.line = (0, 0), "", 1
        self.functions: dict[str, Function] = {}
        self.variables: dict[str, Variable] = {}
        self._text, self._offset, self._counted = text, 0, 0
        self._files: dict[int, str] = {}
        self.debug = False
        self._aliases: dict[str, str] = {}

    def read(self) -> None:
        while found := _DIRECTIVE.match(self._text, self._offset):
            kind = found.lastgroup or ""
            self._move_to(found.start(kind))
            self._offset = found.end()
            if kind == "end":
                return self._resolve_aliases()
            self._take(kind, found)
        self._move_to(len(self._text) - len(self._text[self._offset :].lstrip()))
        raise Malformed("the PTX is truncated or damaged")

    def _move_to(self, offset: int) -> None:
        self.line += self._text.count("\n", self._counted, offset)
        self._counted = offset

    def _take(self, kind: str, found: re.Match[str]) -> None:
        if kind == "function":
            self._function(found)
        elif kind == "declaration":
            for declared in declarations.declaration(found[kind]):
                for variable in declared.variables():
                    if variable.linkage != "extern" or variable.name not in self.variables:
                        self.variables[variable.name] = variable
        elif kind == "file":
            self._files[int(found["index"])] = _unescape(found["path"][1:-1])
        elif kind == "version":
            self.version = int(found["major"]), int(found["minor"])
        elif kind == "target" and (architecture := _ARCHITECTURE.search(found[kind])):
            self.target, self.debug = architecture[0], "debug" in found[kind]
        elif kind == "alias":
            self._aliases[found["new"]] = found["old"]
        elif kind == "code":
            raise Malformed("this is code outside any function")

    def _function(self, found: re.Match[str]) -> None:
        tokens = Tokens(found["header"])
        if tokens.skip(".attribute"):
            declarations.attributes(tokens)
        results = declarations.parameters(tokens)
        name = tokens.name()
        parameters = declarations.parameters(tokens)
        header: dict[str, Any] = {
            "name": name,
            "is_kernel": found["kind"] == "entry",
            "parameters": tuple(each.variable for each in parameters),
            "results": tuple(each.variable for each in results),
            "directives": _directives(tokens),
            "line": self.line,
        }
        if found["opening"] == ";":
            declared = Function(body=None, labels={}, branch_targets={}, variables={}, place=None, **header)
            self.functions.setdefault(name, declared)
            return
        self._move_to(self._offset)
        read = partial(Body, self._body_text(name), self.line, results + parameters, self._files, self.debug)
        self.functions[name] = _Deferred(read, **header)

    def _body_text(self, name: str) -> str:
        start, depth = self._offset, 1
        while depth:
            brace = _NEXT_BRACE.match(self._text, self._offset)
            if brace is None:
                raise Malformed(f"the PTX is truncated or damaged inside {name}")
            depth += 1 if brace[1] == "{" else -1
            self._offset = brace.end()
        return self._text[start : self._offset - 1]

    def _resolve_aliases(self) -> None:
        for new, old in self._aliases.items():
            if old not in self.functions:
                raise Malformed(f"{new} is an alias of {old}, which is not a function")
            self.functions[new] = self.functions[old]


def _directives(tokens: Tokens) -> Mapping[str, tuple[int, ...]]:
    directives = {}
    while tokens.next.startswith("."):
        name, values = tokens.take()[1:], []
        if name == "pragma":
            while tokens.take() != ";":
                pass
            continue
        while tokens.next[:1].isdigit():
            values.append(constants.count(tokens))
            tokens.skip(",")
        directives[name] = tuple(values)
    tokens.finish()
    return directives


def _unescape(path: str) -> str:
    raw = path.encode(errors="replace")
    return _ESCAPE.sub(lambda m: bytes([int(m[1], 8)]) if len(m[1]) == 3 else m[1], raw).decode(
        errors="replace"
    )
