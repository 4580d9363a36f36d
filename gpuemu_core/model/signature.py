"""The signature language: `x[..., H], w[H], eps: float = 1e-6 -> y[..., H], rstd[...]: float32`."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import UsageError, unknown
from gpuemu_core.model.expressions import Expression, parse_expression, variable

MAX_LENGTH = 4000
LEADING = "..."
CASE_DTYPE = "T"

Scalar = bool | int | float | str | None
SCALAR_TYPES: dict[str, type] = {"float": float, "int": int, "bool": bool, "str": str}

_ITEM = re.compile(
    r"(?P<name>[^\W\d]\w*)?\s*(?:\[(?P<dims>[^\[\]]*)\])?\s*(?::(?P<type>[^=]*))?(?:=(?P<default>.*))?"
)


@dataclass(frozen=True)
class Param:
    """An input or output. `dims` is None for a scalar argument."""

    name: str
    dims: tuple[Expression, ...] | None
    leading: bool = False
    dtypes: tuple[str, ...] = (CASE_DTYPE,)  # all are accepted; the first is generated
    scalar_type: str | None = None
    optional: bool = False
    default: Scalar = None
    keyword_only: bool = False

    @property
    def is_array(self) -> bool:
        return self.dims is not None

    def dtype(self, case_dtype: str) -> str:
        return case_dtype if self.dtypes[0] == CASE_DTYPE else self.dtypes[0]

    def axes(self, rank: int) -> tuple[Expression, ...]:
        """The size of each axis when `...` stands for `rank` of them."""
        front = tuple(map(variable, leading_names(rank))) if self.leading else ()
        return front + (self.dims or ())

    def shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(int(axis(sizes)) for axis in self.axes(leading_rank(sizes)))


@dataclass(frozen=True)
class Signature:
    text: str
    inputs: tuple[Param, ...]
    outputs: tuple[Param, ...]


def leading_names(rank: int) -> list[str]:
    return [f"{LEADING}{axis}" for axis in range(rank)]


def leading_rank(sizes: Mapping[str, int]) -> int:
    return sum(name.startswith(LEADING) for name in sizes)


def parse_signature(text: str) -> Signature:
    if not isinstance(text, str):
        raise UsageError(f"a signature is text, such as 'x[B, H] -> [B, H]', not {type(text).__name__}")
    if len(text) > MAX_LENGTH:
        raise UsageError(f"the signature is longer than {MAX_LENGTH} characters")
    clean = " ".join(text.replace("\ufeff", "").replace("→", "->").replace("…", LEADING).split())
    try:
        if clean.count("->") != 1:
            raise UsageError("it needs one '->' between inputs and outputs, as in 'x[B, H] -> [B, H]'")
        left, right = clean.split("->")
        inputs = tuple(_inputs(left))
        return Signature(clean, inputs, tuple(_outputs(right, {param.name: param for param in inputs})))
    except UsageError as error:
        raise UsageError(f"bad signature {clean!r}: {error}") from None


def parse_literal(text: str) -> Scalar:
    """A number, a quoted or bare word, true, false or None."""
    text = text.strip()
    words: dict[str, Scalar] = {"true": True, "false": False, "none": None}
    if text.lower() in words:
        return words[text.lower()]
    if text.isidentifier():
        return text
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError):
        value = ()
    if not isinstance(value, int | float | str):
        raise UsageError(f"{text!r} is not a number, a word, true, false or None")
    return value


def is_of_type(value: object, scalar_type: str | None) -> bool:
    if scalar_type == "str":  # A choice between conventions, which some libraries spell as a flag.
        return isinstance(value, str | bool)
    if isinstance(value, bool) or scalar_type == "bool":
        return isinstance(value, bool) and scalar_type == "bool"
    return isinstance(value, int | float if scalar_type == "float" else int)


def split_commas(text: str) -> list[str]:
    """Split at the commas outside brackets. A trailing comma is allowed."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in "[(") - (character in "])")
        if depth < 0:
            break
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    if depth:
        raise UsageError("its brackets do not match")
    return [part.strip() for part in (parts if parts[-1].strip() else parts[:-1])]


def _items(side: str) -> list[str]:
    side = side.strip()
    return split_commas(side[1:-1] if side.startswith("(") and side.endswith(")") else side)


def _inputs(side: str) -> Iterator[Param]:
    seen: set[str] = set()
    keyword_only = False
    for item in _items(side):
        if item == "*":
            keyword_only = True
            continue
        param = _param(item)
        if not param.name:
            raise UsageError(f"input {item!r} needs a name, as in 'x{item}'")
        if param.name in seen:
            raise UsageError(f"input {param.name!r} appears twice")
        if not param.is_array and param.scalar_type is None:
            raise UsageError(f"give {item!r} a shape, as in '{item}[N]', or a type, as in '{item}: float'")
        seen.add(param.name)
        yield replace(param, keyword_only=keyword_only)
    if not seen:
        raise UsageError("it has no inputs")


def _outputs(side: str, inputs: Mapping[str, Param]) -> Iterator[Param]:
    items = _items(side)
    if not items:
        raise UsageError("it has no outputs")
    seen: set[str] = set()
    for position, item in enumerate(items):
        param = _param(item)
        if param.name in inputs and inputs[param.name].is_array:
            param = inputs[param.name]
        elif not param.is_array:
            raise UsageError(f"output {item!r} needs a shape, such as [B, H] or [], or an array input's name")
        name = param.name or ("output" if len(items) == 1 else f"output{position}")
        if name in seen or (name in inputs and param is not inputs[name]):
            raise UsageError(f"the name {name!r} is used twice")
        seen.add(name)
        yield replace(param, name=name)


def _param(item: str) -> Param:
    match = _ITEM.fullmatch(item)
    if match is None or not item:
        raise UsageError(f"cannot read {item!r}; write name[dims], name[dims]: dtype, or name: float")
    name, annotation = match["name"] or "", (match["type"] or "").strip()
    optional = match["default"] is not None
    default = parse_literal(match["default"]) if optional else None
    if match["dims"] is None:
        if annotation and annotation not in SCALAR_TYPES:
            raise unknown("scalar type", annotation, SCALAR_TYPES)
        if default is not None and annotation and not is_of_type(default, annotation):
            raise UsageError(f"the default of {name!r} is not of type {annotation}")
        scalar_type = annotation or (None if default is None else type(default).__name__)
        return Param(name, None, scalar_type=scalar_type, optional=optional, default=default)
    if default is not None:
        raise UsageError(f"the only default for array {name!r} is None")
    axes = split_commas(match["dims"])
    leading = axes[:1] == [LEADING]
    if LEADING in axes[leading:]:
        raise UsageError(f"'...' may only come first in {item!r}")
    choices = [part.strip() for part in (annotation or CASE_DTYPE).split("|")]
    allowed = tuple(part if part == CASE_DTYPE else _dtype(part) for part in choices)
    return Param(name, tuple(map(parse_expression, axes[leading:])), leading, allowed, optional=optional)


def _dtype(text: str) -> str:
    return "int64" if text == "int" else dtypes.canonical(text)
