"""Reads MLIR's generic form, in which every op has the same grammar and shows all its attributes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from gpuemu_core.sdk.basics import Unsupported
from gpuemu_triton.ir.model import Block, Location, Op, Type, Value

_STRING = r'"(?:[^"\\]|\\.)*"'
_HEAD = re.compile(r'(?:(%[^=]*) = )?"([\w.]+)"\(([^)]*)\)(?:\[([^\]]*)\])?(.*)')
_TAIL = re.compile(r"(.*) : \(([^()]*)\) -> (.*?)(?: loc\((.*)\))?$")
_PIECE = re.compile(_STRING + r"|->|[<>()\[\]{},]")
_ALIAS = re.compile(r"(#loc\d*) = loc\((.*)\)$")
_PLACE = re.compile(rf"({_STRING})(?::(\d+)(?::(\d+))?)?|#loc\d*")
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
_LIBRARY = re.compile(r"[/\\]triton[/\\]language[/\\]")


def parse(text: str) -> dict[str, Op]:
    """A module's functions, by name."""
    lines = [line.strip() for line in text.split("\n")]
    aliases = {found[1]: found[2] for line in lines if (found := _ALIAS.match(line))}
    rest = iter(line for line in lines if line and not line.startswith("#"))
    module = _Parser(rest, aliases).op(next(rest), Block(None), {})
    return {op.attributes["sym_name"]: op for op in module.body().ops if op.name == "tt.func"}


class _Parser:
    def __init__(self, lines: Iterator[str], aliases: dict[str, str]) -> None:
        self.lines = lines
        self.aliases = aliases
        self.values: dict[str, Value] = {}
        self.places: dict[str, list[Location]] = {}

    def op(self, line: str, block: Block, labels: dict[str, Block]) -> Op:
        names, name, operands, targets, rest = _match(_HEAD, line)
        successors = [labels.setdefault(label, Block(block.parent)) for label in _split(targets or "")]
        op = Op(name, block, [self.values[operand] for operand in _split(operands)], {}, successors)
        for operand in op.operands:
            operand.users.append(op)
        if rest.endswith("({"):
            rest = rest[:-2] + self.regions(op)
        attributes, _, types, place = _match(_TAIL, rest)
        op.attributes = _attributes(attributes.strip())
        op.location = self.location(place or "")
        op.results = [Value(parse_type(text), op) for text in _split(types.strip("()"))]
        self.values.update(zip(_result_names(names or ""), op.results, strict=True))
        return op

    def regions(self, op: Op) -> str:
        """Read the op's regions, and return what follows them."""
        blocks: list[Block] = []
        labels: dict[str, Block] = {}
        for line in self.lines:
            if line.startswith("}"):
                op.regions.append(blocks)
                blocks, labels = [], {}
                if line.startswith("})"):
                    return line[2:]
            elif line.startswith("^"):
                label, _, arguments = line.split("  //")[0].removesuffix(":").partition("(")
                blocks.append(labels.setdefault(label, Block(op)))
                for argument in _split(arguments[:-1]):
                    name, _, text = argument.partition(": ")
                    self.values[name] = Value(parse_type(text.split(" loc(")[0]))
                    blocks[-1].arguments.append(self.values[name])
            else:
                blocks = blocks or [Block(op)]
                blocks[-1].ops.append(self.op(line, blocks[-1], labels))
        raise Unsupported(f"the emulator cannot read this TTIR: {op.name} does not end")

    def location(self, text: str) -> Location:
        """The innermost line of the call stack that is the user's and not Triton's."""
        stack = self.stack(text)
        own = [place for place in stack if not _LIBRARY.search(place.file)]
        if not own:
            return replace(stack[0] if stack else Location(), is_in_library=True)
        if len(stack) == 1:
            return own[0]
        return replace(own[0], is_in_library=own[0] is not stack[0], caller=next(iter(own[1:]), None))

    def stack(self, text: str) -> list[Location]:
        if text not in self.places:
            stack, variable = [], ""
            for found in _PLACE.finditer(text):
                if found[1] and not found[2]:  # a name, around the place that follows
                    variable = variable or _unquote(found[1])
                    continue
                inner = (
                    [Location(_unquote(found[1]), int(found[2]), int(found[3] or 0))]
                    if found[2]
                    else self.stack(self.aliases[found[0]])
                )
                stack += [replace(each, variable=variable) for each in inner] if variable else inner
                variable = ""
            self.places[text] = stack
        return self.places[text]


@lru_cache(maxsize=4096)
def parse_type(text: str) -> Type:
    found = re.fullmatch(r"tensor<((?:\d+x)*)(.*)>", text)
    if found is None:
        return Type(text)
    return Type(found[2], tuple(int(size) for size in found[1].split("x")[:-1]))


def _match(pattern: re.Pattern[str], text: str) -> tuple[Any, ...]:
    found = pattern.match(text)
    if found is None:
        raise Unsupported(f"the emulator cannot read this TTIR: {text[:200]}")
    return found.groups()


def _result_names(text: str) -> Iterator[str]:
    for group in _split(text):
        name, _, count = group.partition(":")
        yield from (f"{name}#{index}" for index in range(int(count))) if count else [name]


def _split(text: str) -> list[str]:
    """Split at the commas that are outside all brackets and strings."""
    parts, depth, start = [], 0, 0
    for found in _PIECE.finditer(text):
        piece = found[0]
        depth += (piece in "<([{") - (piece in ">)]}")
        if piece == "," and depth == 0:
            parts.append(text[start : found.start()].strip())
            start = found.end()
    return [*parts, text[start:].strip()] if text.strip() else []


def _attributes(text: str) -> dict[str, Any]:
    """Both `<{properties}>` and `{attributes}`; an entry with no value is True."""
    groups, depth, start = [], 0, 0
    for found in _PIECE.finditer(text):
        if found[0] == "{" and (depth := depth + 1) == 1:
            start = found.end()
        elif found[0] == "}" and (depth := depth - 1) == 0:
            groups.append(text[start : found.start()])
    entries = (entry.partition(" = ") for group in groups for entry in _split(group))
    return {name: text if name == "value" else _attribute(text) for name, _, text in entries}


def _attribute(text: str) -> Any:
    if text in ("", "true", "false"):
        return text != "false"
    if text.startswith(('"', "@")):
        text = text.removeprefix("@")
        return _unquote(text) if text.startswith('"') else text
    if text.startswith("array<"):
        return tuple(int(item) for item in _split(text[:-1].partition(":")[2]))
    found = re.fullmatch(r"(-?\d+) : i\d+", text)
    return int(found[1]) if found else text


def _unquote(text: str) -> str:
    def unescape(found: re.Match[bytes]) -> bytes:
        code = found[1]
        return bytes([int(code, 16)]) if len(code) == 2 else {b"n": b"\n", b"t": b"\t"}.get(code, code)

    return _ESCAPE.sub(unescape, text[1:-1].encode()).decode(errors="replace")
