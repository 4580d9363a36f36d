"""A problem file, run again with other values for the whole numbers that it spells out."""

from __future__ import annotations

import ast
import contextlib
import linecache
import operator
import sys
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

from gpuemu_core.adapters import adapter_for
from gpuemu_core.base.errors import UsageError, one_line
from gpuemu_core.candidates.names import names_in
from gpuemu_core.candidates.tasks import Source
from gpuemu_core.infer.families import Family, Sizes
from gpuemu_core.plugin.modules import Modules

WEIGHTS_SEED = 42  # KernelBench's
_TABLE = "__sizes__"
_MAKERS = ("get_inputs", "get_init_inputs")


def torch_modules() -> Modules:
    modules = adapter_for("torch").modules()
    assert modules is not None
    return modules


def compiled(source: Source, tree: ast.Module | None = None) -> types.CodeType:
    """Triton reads a kernel's source back, and must get the plain text whatever the file holds."""
    filename = source.path or source.name
    linecache.cache[filename] = (len(source.text), None, f"{source.text}\n".splitlines(True), filename)
    return compile(tree or source.text, filename, "exec", dont_inherit=True)


def new_module(name: str, source: Source) -> dict[str, Any]:
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = source.path or source.name
    return vars(module)


class Problem(Family):
    """Without `model`, the class itself is left out, as it is in a candidate's process."""

    draws_inputs = True

    def __init__(self, source: Source, *, model: bool = True) -> None:
        super().__init__()
        self.adapter, self._modules, self._source = adapter_for("torch"), torch_modules(), source
        try:
            tree = ast.parse(source.text, source.name)
        except (SyntaxError, ValueError) as error:
            raise UsageError(f"the problem {source.name} is not Python: {one_line(error)}") from None
        numbers = _Numbers(_read_by_classes(tree))
        rest = [each for each in tree.body if getattr(each, "name", "") != "Model"]
        is_needed = model or "Model" in names_in(ast.unparse(ast.Module(rest, []))).lacking
        tree.body = [numbers.within(each) for each in (tree.body if is_needed else rest)]
        self.sizes, self._code = numbers.found, compiled(source, ast.fix_missing_locations(tree))

    def names(self, sizes: Sizes) -> dict[str, Any]:
        names = new_module("gpuemu_problem", self._source)
        names[_TABLE] = sizes
        exec(self._code, names)
        return names

    def construct(self, kind: Callable[..., Any], sizes: Sizes) -> Callable[[], Any]:
        """What builds a module of this kind. Seed it as the reference is seeded."""
        with self._modules.seeded(WEIGHTS_SEED):
            arguments = self.names(sizes).get("get_init_inputs", list)()
        return lambda: kind(**arguments) if isinstance(arguments, dict) else kind(*(arguments or ()))

    def reference(self, sizes: Sizes, seed: int = WEIGHTS_SEED) -> Callable[..., Any]:
        with self._modules.seeded(WEIGHTS_SEED):
            make = self.construct(self.names(sizes)["Model"], sizes)
        with self._modules.seeded(seed):
            built: Callable[..., Any] = make()
        return built

    def arguments(self, sizes: Sizes, seed: int) -> Sequence[Any]:
        with self._modules.seeded(seed):
            given = self.names(sizes)["get_inputs"]()
        return list(given) if isinstance(given, list | tuple) else [given]

    def drawn_weights(self, sizes: Sizes) -> Collection[str]:
        digests = []
        for seed in (WEIGHTS_SEED, WEIGHTS_SEED + 1):
            holder = self._modules.hold(self.reference(sizes, seed), is_reference=True)
            digests.append({(slot.name, slot.digest) for slot in holder.slots} if holder else set())
        return {name for name, _ in digests[0] - digests[1]}

    def constructor(self, sizes: Sizes) -> str:
        return repr(self.construct(lambda *given, **named: (given, named), sizes)())


def _names(node: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, use)}


def _read_by_classes(tree: ast.Module) -> set[str]:
    """A number that the model reads as a global is part of it, and so is any from which that is made."""
    fixed = {
        name
        for each in tree.body
        if isinstance(each, ast.ClassDef)
        for name in names_in(ast.unparse(each)).lacking
    }
    for statement in reversed(tree.body):
        if isinstance(statement, ast.Assign | ast.AnnAssign) and _names(statement, ast.Store) & fixed:
            fixed |= _names(statement, ast.Load)
    return fixed


class _Numbers(ast.NodeTransformer):
    """Puts a look-up in place of each whole number, or constant expression, and names it after its variable."""

    def __init__(self, fixed: Collection[str]) -> None:
        self._fixed = fixed
        self.found: dict[str, int] = {}
        self._labels: dict[ast.AST, str] = {}

    def within(self, statement: ast.stmt) -> ast.stmt:
        is_setting = isinstance(statement, ast.Assign | ast.AnnAssign) and _names(
            statement, ast.Store
        ).isdisjoint(self._fixed)
        changed: ast.stmt = (
            self.visit(statement) if is_setting or getattr(statement, "name", "") in _MAKERS else statement
        )
        return changed

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            self._label(node.targets[0] if isinstance(node, ast.Assign) else node.target, node.value)
        if not isinstance(node, ast.expr) or (value := _whole_number(node)) is None:
            return node if isinstance(node, ast.JoinedStr | ast.pattern) else self.generic_visit(node)
        label = self._labels.get(node, f"line {node.lineno}")
        name = label if label not in self.found else f"{label} ({len(self.found)})"
        self.found[name] = value
        lookup = ast.Subscript(ast.Name(_TABLE, ast.Load()), ast.Constant(name), ast.Load())
        return ast.copy_location(lookup, node)

    def _label(self, target: ast.expr, value: ast.expr) -> None:
        self._labels[value] = ast.unparse(target)
        parts = getattr(value, "elts", None) or getattr(value, "args", None)
        for at, part in enumerate(parts if isinstance(parts, list) else ()):
            if isinstance(target, ast.Tuple) and at < len(target.elts):
                self._label(target.elts[at], part)
            else:
                self._label(ast.Subscript(target, ast.Constant(at)), part)


def _whole_number(node: ast.expr) -> int | None:
    match node:
        case ast.Constant(value=value) if type(value) is int:
            return value
        case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult() | ast.Pow() | ast.LShift() | ast.FloorDiv()):
            left, right = _whole_number(node.left), _whole_number(node.right)
            if (
                left is None
                or right is None
                or (isinstance(node.op, ast.Pow | ast.LShift) and not 0 <= right < 64)
            ):
                return None
            with contextlib.suppress(ZeroDivisionError):
                return int(_OPERATORS[type(node.op)](left, right))
    return None


_OPERATORS: dict[type, Callable[[int, int], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.FloorDiv: operator.floordiv,
}
