"""Saying which of a kernel's arguments is which of its op's, as in `q=query, causal=module.is_causal`.

The text looks like Python, but is only parsed: a source is a path from one parameter, and nothing else.
"""

from __future__ import annotations

import ast
import inspect
import operator
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpuemu_core.base.errors import UsageError, unknown
from gpuemu_core.live.checks import Check, Entry, Misfit, is_array
from gpuemu_core.model.op import Op
from gpuemu_core.model.parameters import VARIADIC, parameters_of
from gpuemu_core.model.signature import parse_literal, split_commas
from gpuemu_core.plugin.live import Function

RESULT = "result"
# The methods that a path may call, by the name that torch, NumPy and JAX agree on.
_VIEWS = {"transpose": "swapaxes", "swapaxes": "swapaxes", "reshape": "reshape", "squeeze": "squeeze"}
_CALL = re.compile(r"\s*([^()]+?)\s*\((.*)\)\s*", re.DOTALL)
_Parameter = inspect.Parameter


@dataclass(frozen=True)
class Source:
    text: str
    root: str | None  # a parameter's name; None for a constant
    steps: tuple[Callable[[Any], Any], ...] = ()
    attribute: str | None = None  # the first step, if it is one

    def read(self, given: Mapping[str, Any]) -> Any:
        if self.root is None:
            return parse_literal(self.text)
        value = given[self.root]
        try:
            for step in self.steps:
                if value is not None:
                    value = step(value)
        except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
            raise Misfit(f"{self.text} cannot be read ({type(error).__name__})") from None
        return value


class _Keywords(dict[str, Any]):
    """A kernel's `**kwargs`. One that was not passed is None."""

    def __missing__(self, name: str) -> None:
        return None

    def __getattr__(self, name: str) -> Any:
        return self[name]


@dataclass(frozen=True)
class MappedEntry(Entry):
    """The kernel as if it took what the map names. Its other parameters stay, and become optional."""

    own: Entry
    sources: Mapping[str, Source]

    @classmethod
    def over(cls, own: Entry, sources: Mapping[str, Source]) -> MappedEntry:
        targets = [name for name in sources if name != RESULT]
        used = {*targets, *(source.root for source in sources.values())}
        rest = [p for p in own.signature.parameters.values() if p.name not in used and p.kind not in VARIADIC]
        parameters = [p.replace(default=None) if p.default is p.empty else p for p in rest]
        parameters += [_Parameter(name, _Parameter.KEYWORD_ONLY, default=None) for name in targets]
        if not targets:
            return cls(own.signature, own.takes_receiver, own.receiver, own, sources)
        return cls(inspect.Signature(parameters), own.takes_receiver, own.receiver, own, sources)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, inspect.BoundArguments]:
        receiver, bound = self.own.bind(args, kwargs)
        given = {"self": receiver, **bound.arguments}
        for p in self.own.signature.parameters.values():
            given |= {p.name: _Keywords(given[p.name])} if p.kind is p.VAR_KEYWORD else {}
        mapped = self.signature.bind_partial()
        for name in self.signature.parameters:
            is_mapped = name in self.sources and name != RESULT
            mapped.arguments[name] = self.sources[name].read(given) if is_mapped else bound.arguments[name]
        return receiver, mapped

    def unexplained(self, arguments: Mapping[str, Any]) -> list[str]:
        """Whoever wrote the map has taken from an object such as `module` all that matters."""
        values = {
            n: v
            for n, v in arguments.items()
            if is_array(v) or isinstance(v, int | float | str | tuple | list)
        }
        return super().unexplained(values)

    def attributes_of_first(self) -> tuple[str, ...] | None:
        """What the map reads of `self`, or of a first argument that is an object like it."""
        first = "self" if self.takes_receiver else next(iter(self.own.signature.parameters), None)
        read = [source.attribute for source in self.sources.values() if source.root == first]
        if not self.takes_receiver and first not in ("module", "layer"):
            return None
        return tuple(filter(None, read))


def split_call(text: str) -> tuple[str, str]:
    """`name(items)` as its name and its items."""
    match = _CALL.fullmatch(text)
    return (match[1], match[2]) if match else (text, "")


def for_op(op: Op, text: str, entry: Entry) -> tuple[Op, dict[str, Source]]:
    """An item whose value is a constant is one of the op's conventions."""
    params = {name: param for param in op.inputs for name in op.names_for(param)}
    conventions, sources = {}, {}
    for name, value in _items(text, op.name).items():
        param = params.get(name)
        source = _source(name, value, entry, takes_words=param is None or param.scalar_type == "str")
        if source.root is None:
            conventions[name] = parse_literal(value)
        elif param is None and name != RESULT:
            raise unknown(f"input of {op.name}", name, params)
        else:
            sources[param.name if param else name] = source
    return op.with_conventions(conventions) if conventions else op, sources


def for_reference(reference: Function, text: str, entry: Entry) -> dict[str, Source]:
    parameters, items = parameters_of(reference) or [], _items(text, "the reference")
    if all(p.kind is not p.VAR_KEYWORD for p in parameters):
        names = [p.name for p in parameters if p.kind not in VARIADIC]
        for name in items.keys() - {*names, RESULT}:
            raise unknown("parameter of the reference", name, names)
    return {name: _source(name, value, entry, takes_words=False) for name, value in items.items()}


def with_result(check: Check, entry: Entry) -> Check:
    """The check, given only the part of the result that the map names."""
    source = entry.sources.get(RESULT) if isinstance(entry, MappedEntry) else None
    return check if source is None else _OfPart(check, source)


class _OfPart:
    def __init__(self, check: Check, source: Source) -> None:
        self._check, self._source = check, source

    def finish(self, result: Any, current: Callable[[Any], Any]) -> None:
        self._check.finish(self._source.read({RESULT: result}), current)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._check, name)


def follow(root: Any, text: str) -> Any:
    """What a source's text names, if its parameter is `root`. Raises UsageError or Misfit."""
    source = _stored(text)
    return source.read({str(source.root): root})


def steps_of(text: str) -> str:
    """A source's text without its parameter, as Python."""
    return ast.unparse(ast.parse(text)).removeprefix(str(_stored(text).root))


def _stored(text: str) -> Source:
    try:
        return _path(ast.parse(text, mode="eval").body, text, re.findall(r"^\w+", text))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise UsageError(f"the path {text[:80]!r} cannot be read") from None


def _items(text: str, owner: str) -> dict[str, str]:
    items: dict[str, str] = {}
    for item in split_commas(text):
        name, _, value = (part.strip() for part in item.partition("="))
        if not value or not name.isidentifier():
            raise UsageError(f"write the arguments of {owner} as name=value, not {item!r}")
        if name in items:
            raise UsageError(f"{name} of {owner} is given twice")
        items[name] = value
    return items


def _source(target: str, text: str, entry: Entry, *, takes_words: bool) -> Source:
    """`takes_words`: a name that is no parameter is text, as in `approximate=tanh`."""
    has_receiver = entry.takes_receiver or entry.receiver is not None
    roots = [RESULT] if target == RESULT else [*entry.signature.parameters, *["self"] * has_receiver]
    if target != RESULT and text not in roots and _is_constant(text, takes_words):
        return Source(text, None)
    try:
        return _path(ast.parse(text, mode="eval").body, text, roots)
    except UsageError:
        raise
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise UsageError(
            f"{target}={text} cannot be read; after a parameter's name come only attributes, "
            f"constant indices and {', '.join(f'.{name}()' for name in _VIEWS)}"
        ) from None


def _is_constant(text: str, takes_words: bool) -> bool:
    try:
        return parse_literal(text) != text or takes_words
    except UsageError:
        return False


def _path(node: ast.expr, text: str, roots: Collection[str]) -> Source:
    steps: list[Callable[[Any], Any]] = []
    attribute: str | None = None
    while not isinstance(node, ast.Name):
        attribute = None
        match node:
            case ast.Attribute(value=node, attr=name) if not name.startswith("__"):
                steps.append(operator.attrgetter(attribute := name))
            case ast.Subscript(value=node, slice=index):
                steps.append(operator.itemgetter(_index(index)))
            case ast.Call(func=ast.Attribute(value=node, attr=name), args=args, keywords=[]) if (
                name in _VIEWS
            ):
                steps.append(operator.methodcaller(_VIEWS[name], *map(ast.literal_eval, args)))
            case _:
                raise SyntaxError
    if node.id not in roots:
        raise unknown("parameter of the kernel", node.id, roots)
    return Source(text, node.id, tuple(reversed(steps)), attribute)


def _index(node: ast.expr) -> Any:
    if isinstance(node, ast.Tuple):
        return tuple(map(_index, node.elts))
    if isinstance(node, ast.Slice):
        return slice(*(part and ast.literal_eval(part) for part in (node.lower, node.upper, node.step)))
    return ast.literal_eval(node)
