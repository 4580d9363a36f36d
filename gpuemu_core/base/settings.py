"""The one reader of settings and records: a type and plain data in, a value of that type or a `UsageError` out.

The type is a frozen dataclass or `msgspec.Struct`, and msgspec holds the data to it. A field can say more:

    rounds: Annotated[int, Meta(ge=1, description="1 or more")]  # the description words the error
    budget: Annotated[float, parse_budget]  # a function sees the value first, and may raise `UsageError`
"""

from __future__ import annotations

import dataclasses
import difflib
import functools
import json
import re
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta

from gpuemu_core.base.errors import UsageError, located, unknown
from gpuemu_core.base.files import MAX_TEXT_BYTES, read_text

T = TypeVar("T")

_MISSING = re.compile(r"Object missing required field `(.*)`")
_fields: Callable[[Any], dict[str, Any]] = functools.cache(
    functools.partial(get_type_hints, include_extras=True)
)
_WORDS = {bool: "true or false", str: "text", int: "a whole number", float: "a number", tuple: "a list"}


def listed(value: object) -> object:
    """People leave out the brackets around a list of one."""
    return [value] if isinstance(value, str) else value


def _stripped(value: object) -> object:
    return value.strip() if isinstance(value, str) else value


Count = Annotated[int, Meta(ge=0, le=2**63 - 1, description="a whole number that is 0 or more")]
Amount = Annotated[float, Meta(ge=0, le=sys.float_info.max, description="a finite number that is 0 or more")]
Name = Annotated[str, _stripped, Meta(min_length=1, description="text that is not empty")]
Names = Annotated[tuple[Name, ...], listed, Meta(description="a list of strings")]


def parse(kind: type[T], data: object, source: object) -> T:
    """`data`, from TOML or JSON, as a `kind`. An error names `source`, the key and the cause."""
    with located(source):
        return cast(T, parse_value(data, kind, ""))


def parse_document(kind: type[T], data: Any, source: object, version: int) -> T:
    """The same for a stored file, whose `format` is looked at before anything else."""
    require_format(data, source, version)
    return parse(kind, {key: value for key, value in data.items() if key != "format"}, source)


def require_format(data: object, source: object, version: int) -> None:
    found = data.get("format") if isinstance(data, dict) else None
    if type(found) is not int or found < 1:
        raise UsageError(f"{source}: its format must be a whole number, such as {version}, not {found!r}")
    if found > version:
        raise UsageError(
            f"{source} has format {found}, and this gpuemu reads up to {version}; upgrade gpuemu"
        )


def read_json(path: Path, limit: int = MAX_TEXT_BYTES) -> Any:
    text = read_text(path, limit)
    if "\n<<<<<<< " in f"\n{text}":
        raise UsageError(f"{path} has an unresolved merge conflict; keep either side, then write it again")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON, so it is truncated or damaged: {error}") from None


def from_environment(
    kind: type[T],
    variables: Mapping[str, str],
    complain: Callable[[str], object],
    others: Iterable[str] = (),
) -> T:
    """Each field from `GPUEMU_<FIELD>`. A bad value or a misspelt name goes to `complain`, and is left out.

    `others` names variables that are read elsewhere, so that a slip in one of them is noticed too.
    """
    fields = {f"GPUEMU_{field.upper()}": field for field in _fields(kind)}
    values = {}
    for name, given in variables.items():
        # Quotes survive an env file that Docker reads.
        text = given.strip().strip("'\"").strip()
        if name not in fields:
            near = difflib.get_close_matches(name.upper(), [*fields, *others], n=1, cutoff=0.88)
            if near and near[0] != name:
                complain(f"{name} is not a setting; did you mean {near[0]}?")
        elif text:
            try:
                values[fields[name]] = parse_value(text, _fields(kind)[fields[name]], "", strict=False)
            except UsageError as error:
                complain(f"{name}={given!r} is ignored: {error}")
    return kind(**values)


def _is_table(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind) or (isinstance(kind, type) and issubclass(kind, msgspec.Struct))


def parse_value(value: Any, hint: Any, key: str, strict: bool = True) -> Any:
    """An error names `key`. Part by part, because msgspec's errors name neither a key nor the value given."""
    kind, *notes = get_args(hint) if get_origin(hint) is Annotated else (hint,)
    with located(key):
        for parser in filter(callable, notes):
            value = parser(value)
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if origin in (Union, types.UnionType) and arguments[1:] == (types.NoneType,):
        return None if value is None else parse_value(value, arguments[0], key, strict)
    if origin is Literal and value not in arguments:
        raise _at(key, unknown("value", value, map(str, arguments)))
    parts = _parts(value, kind, key)
    try:
        return msgspec.convert(parts, hint, strict=strict, str_keys=True)
    except msgspec.ValidationError as error:
        described = [note.description for note in notes if isinstance(note, Meta) and note.description]
        is_table = origin in (dict, Mapping) or _is_table(kind)
        if isinstance(value, dict) and is_table:
            raise _at(key, _MISSING.sub(r"\1 is missing", str(error))) from None
        wanted = described[-1] if described else "a table" if is_table else _WORDS.get(origin)
        if wanted is None:
            raise _at(key, error) from None
        raise UsageError(f"{key or 'it'} must be {wanted}, not {repr(value)[:60]}") from None


def _parts(value: Any, kind: Any, key: str) -> Any:
    arguments, prefix = get_args(kind), f"{key}." if key else ""
    if isinstance(value, list) and arguments[1:] == (...,):
        return [parse_value(item, arguments[0], f"{key}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, dict) and get_origin(kind) in (dict, Mapping):
        return {name: parse_value(item, arguments[1], f"{prefix}{name}") for name, item in value.items()}
    if not (isinstance(value, dict) and _is_table(kind)):
        return value
    parts, fields = {}, _fields(kind)
    for name, item in value.items():
        if (field := name.replace("-", "_")) not in fields:
            raise _at(key, unknown("setting", name, fields))
        if field in parts:
            raise _at(key, f"{field} is given twice")
        parts[field] = parse_value(item, fields[field], f"{prefix}{name}")
    return parts


def _at(key: str, problem: object) -> UsageError:
    return UsageError(f"{key}: {problem}" if key else str(problem))
