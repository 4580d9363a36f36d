"""Code that runs or not by what earlier calls left behind, as round a cache.

It is read, not followed: a case has to give the same coverage in whichever process it runs.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence

from gpuemu_core.coverage.syntax import Function, blocks_of, dotted, header_of, own_nodes

_WRITERS = frozenset({"setdefault", "update", "add", "append", "extend", "pop", "popitem", "clear"})
_CONSTRUCTORS = ("__init__", "__post_init__", "__new__", "setup", "build")


def remembered_names(functions: Iterable[Function]) -> frozenset[str]:
    """Names such as `_CACHE` and `self.plan`, which some function of the file both reads and changes."""
    found: set[str] = set()
    for function in functions:
        if isinstance(function, ast.Lambda) or function.name in _CONSTRUCTORS:
            continue
        written: list[str | None] = []
        read: list[str | None] = []
        aliases: dict[str | None, str] = {}
        local = {each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)} - {"self", "cls"}
        for node in (each for statement in function.body for each in own_nodes(statement)):
            match node:
                case ast.Global(names=names) | ast.Nonlocal(names=names):
                    found.update(names)
                case ast.Assign(targets=[ast.Name(id=name)], value=source) if whole := _container_of(source):
                    aliases[name] = whole
                case ast.Name(id=name, ctx=ast.Store()):
                    local.add(name)
                case ast.Subscript(value=owner, ctx=ast.Store() | ast.Del()):
                    written.append(dotted(owner))
                case ast.Call(func=ast.Attribute(value=owner, attr=method)) if method in _WRITERS:
                    written.append(dotted(owner))
                case ast.Attribute(ctx=ast.Store()):
                    written.append(dotted(node))
                    read.append(dotted(node))
                case ast.Name() | ast.Attribute():
                    read.append(dotted(node))
        parts = [aliases[name] for name in written if name in aliases]
        found.update(name for name in parts if name.partition(".")[0] not in local)
        # Each write to a container also loads it once.
        found.update(
            name
            for name in written
            if name
            and name.partition(".")[0] not in local
            and (read.count(name) > written.count(name) or "." in name)
        )
    return frozenset(found)


def _container_of(node: ast.expr) -> str | None:
    """`self.caches` for `self.caches[device]`, and for `self.caches.setdefault(device, {})`."""
    match node:
        case (
            ast.Subscript(value=whole) | ast.Call(func=ast.Attribute(value=whole, attr="get" | "setdefault"))
        ):
            return _container_of(whole)
    return dotted(node)


class Memory:
    """Which statements of one function depend on remembered names."""

    def __init__(self, body: Sequence[ast.stmt], remembered: frozenset[str], local: frozenset[str]) -> None:
        self.names = set(remembered - local)
        self._muted: set[ast.stmt] = set()
        self.outermost: list[ast.stmt] = []  # of those that are muted
        self._is_past_a_return = False
        if self.names:
            self._scan(body, is_muted=False)

    def mutes(self, statement: ast.stmt) -> bool:
        return statement in self._muted

    def _scan(self, block: Sequence[ast.stmt], is_muted: bool) -> None:
        for node in block:
            parts = node.body if isinstance(node, ast.Try) and node.handlers else header_of(node)
            nodes = [each for part in parts for each in own_nodes(part)]
            reads = any(self._is_read(each) for each in nodes)
            if reads and isinstance(node, ast.Assign | ast.AnnAssign | ast.If):
                stored = [each for each in nodes if isinstance(each, ast.Name)]
                self.names.update(each.id for each in stored if isinstance(each.ctx, ast.Store))
            if is_muted or reads or self._is_past_a_return:
                self._muted.add(node)
                self.outermost += [node] * (not is_muted)
            self._is_past_a_return |= is_muted and isinstance(node, ast.Return)
            for inner in blocks_of(node):
                self._scan(inner, node in self._muted)

    def _is_read(self, node: ast.AST) -> bool:
        match node:
            case ast.Call(
                func=ast.Name(id="hasattr" | "getattr"), args=[owner, ast.Constant(value=name), *_]
            ):
                return f"{dotted(owner)}.{name!s}" in self.names
            case ast.Name(ctx=ast.Load()) | ast.Attribute(ctx=ast.Load()):
                return dotted(node) in self.names
        return False
