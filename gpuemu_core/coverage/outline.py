"""What is to be watched in one function, by its source: its statements, their tests, and its branches."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType

from gpuemu_core.coverage.history import Memory, remembered_names
from gpuemu_core.coverage.syntax import (
    COMPREHENSIONS,
    Function,
    Span,
    blocks_of,
    contains,
    header_of,
    is_about_types,
    is_test,
    last_name,
    only_raises,
    own_nodes,
    span_of,
)
from gpuemu_core.model.coverage import OUTCOMES, Site, SiteKind

_MOST_OUTLINES = 4096
_SEE_LOCALS = ("locals", "vars", "eval", "exec")
_DIVISIONS = (ast.FloorDiv, ast.Mod)
CEILING_DIVISIONS = frozenset({"cdiv", "ceil_div", "ceildiv", "div_ceil", "div_up", "divup"})
_TESTING_CALLS = CEILING_DIVISIONS | {"min", "max", "divmod", "get", "ceil", "range", "static_range"}


@dataclass(eq=False)
class Branch:
    """An `if`, a conditional expression, a `case`, or a loop."""

    site: Site
    whole: Span
    test: Span  # of a `for`, its target
    arm: Span
    excused: frozenset[str]  # outcomes that only lead to a `raise`


@dataclass(eq=False)
class Statement:
    """A simple statement, or the head of a compound one."""

    node: ast.stmt
    header: Sequence[ast.AST]
    in_loop: bool
    is_muted: bool  # Whether it runs depends on earlier calls.
    blocks: Sequence[Sequence[ast.stmt]] = ()
    stores: list[str] = field(default_factory=list)
    all_stores: set[str] = field(default_factory=set)  # with those of its blocks
    choices: list[ast.IfExp] = field(default_factory=list)
    tests: list[ast.expr] = field(default_factory=list)  # whole boolean expressions
    uses: list[ast.expr] = field(default_factory=list)  # divisions, lookups and the like, which imply a test
    calls: list[ast.Call] = field(default_factory=list)
    comprehensions: list[tuple[list[ast.comprehension], Statement]] = field(default_factory=list)


class Outline:
    def __init__(self, code: CodeType, function: Function, remembered: frozenset[str]) -> None:
        self.code, self.file, self.function = code, code.co_filename, function
        self.locals = frozenset((*code.co_varnames, *code.co_cellvars, *code.co_freevars))
        self.statements: dict[ast.stmt, Statement] = {}
        self.branches: dict[ast.AST, Branch] = {}
        self.calls: dict[tuple[int | None, int | None], ast.Call] = {}  # by where they end
        self.body: list[ast.stmt] = (
            [ast.copy_location(ast.Return(function.body), function.body)]
            if isinstance(function, ast.Lambda)
            else function.body
        )
        decorators = [getattr(each, "func", each) for each in getattr(function, "decorator_list", ())]
        self.is_memoised = any("cache" in last_name(each) for each in decorators)
        self.memory = Memory(self.body, remembered, self.locals - set(code.co_freevars))
        self._guards: list[Span] = []  # blocks that end in a `raise`
        self._add_block(self.body, in_loop=False)
        self.sees_locals = any(getattr(each.func, "id", "") in _SEE_LOCALS for each in self.calls.values())

    def _add_block(self, block: Sequence[ast.stmt], in_loop: bool) -> None:
        for node in block:
            statement = Statement(node, header_of(node), in_loop, self.memory.mutes(node), blocks_of(node))
            self.statements[node] = statement
            if isinstance(node, ast.If | ast.While | ast.Assert):
                statement.tests.append(node.test)
            for part in statement.header:
                self._add_parts(statement, part)
            statement.tests = [each for each in statement.tests if not is_about_types(each)]
            if not statement.is_muted:
                self._add_branches(statement)
            statement.all_stores.update(statement.stores)
            for inner in statement.blocks:
                self._guards += [span_of(*inner)] * only_raises(inner)
                self._add_block(inner, in_loop or isinstance(node, ast.For | ast.While))
                statement.all_stores.update(*(self.statements[each].all_stores for each in inner))

    def _add_parts(self, statement: Statement, node: ast.AST, in_test: bool = False) -> None:
        match node:
            case ast.Lambda() | ast.JoinedStr():
                return
            case ast.Name(id=name, ctx=ast.Store() | ast.Del()) | ast.MatchAs(name=str(name)):
                statement.stores.append(name)
            case ast.IfExp(test=test):
                statement.tests.append(test)
                statement.choices.append(node)
            case ast.BinOp(op=op) | ast.AugAssign(op=op) if isinstance(op, _DIVISIONS):
                statement.uses.append(node if isinstance(node, ast.BinOp) else _spelt_out(node))
            case ast.Subscript(ctx=ast.Load(), value=ast.Name() | ast.Attribute() | ast.Dict(), slice=key):
                if not isinstance(key, ast.Constant | ast.Slice | ast.UnaryOp):
                    statement.uses.append(node)
            case ast.Call():
                statement.calls.append(node)
                self.calls.setdefault((node.end_lineno, node.end_col_offset), node)
                if last_name(node.func) in _TESTING_CALLS:
                    statement.uses.append(node)
        if isinstance(node, COMPREHENSIONS):
            inner = Statement(statement.node, (), True, statement.is_muted)
            inner.tests += [test for each in node.generators for test in each.ifs]
            statement.comprehensions.append((node.generators, inner))
            statement = inner
        is_part = is_test(node)
        if is_part and not in_test and node not in statement.tests:
            statement.tests.append(node)  # type: ignore[arg-type]
        joins = is_part and not isinstance(node, ast.Compare)
        for child in ast.iter_child_nodes(node):
            self._add_parts(statement, child, joins)
        if isinstance(node, ast.Compare) and isinstance(getattr(node.left, "op", None), ast.Mod):
            statement.uses.remove(node.left)  # The test says which remainder counts.

    def _add_branches(self, statement: Statement) -> None:
        match node := statement.node:
            case ast.If(test=test, body=body, orelse=other):
                self._add_branch(node, "branch", [test], body, only_raises(body), only_raises(other))
            case ast.While(test=test, body=body):
                self._add_branch(node, "branch", [test], body, False, _leaves_early(body))
            case ast.For(target=target, body=body):
                self._add_branch(node, "loop", [target], body, False, False)
            case ast.Match(cases=cases):
                for case, following in itertools.zip_longest(cases, cases[1:]):
                    if not _takes_anything(case):
                        is_last = following is None or (
                            _takes_anything(following) and only_raises(following.body)
                        )
                        tested = [case.pattern, *filter(None, [case.guard])]
                        self._add_branch(case, "branch", tested, case.body, only_raises(case.body), is_last)
        if not isinstance(node, ast.Raise | ast.Assert):
            for part in statement.header:
                for each in own_nodes(part, comprehensions=False):
                    if isinstance(each, ast.IfExp):
                        self._add_branch(each, "branch", [each.test], [each.body], False, False)

    def _add_branch(
        self,
        node: ast.AST,
        kind: SiteKind,
        test: Sequence[ast.AST],
        arm: Sequence[ast.AST],
        *excuses: bool,
    ) -> None:
        tested = span_of(*test)
        if isinstance(test[0], ast.Constant) or any(contains(guard, tested) for guard in self._guards):
            return
        place = (tested[0][0], kind)
        # It counts down, since the engines number the sites of a Triton kernel's line from 0 up.
        number = -1 - sum((each.site.line, each.site.kind) == place for each in self.branches.values())
        excused = frozenset(itertools.compress(OUTCOMES["branch"], excuses))
        whole = tested if isinstance(node, ast.match_case) else span_of(node)
        self.branches[node] = Branch(Site(self.file, *place, number), whole, tested, span_of(*arm), excused)


_outlines: dict[
    int, tuple[Outline | None, CodeType]
] = {}  # It holds each code, so that no other takes its id.


def outline_of(code: CodeType) -> Outline | None:
    """None without source, and for a comprehension, which is watched from the function round it."""
    if (known := _outlines.get(id(code))) is None:
        if len(_outlines) > _MOST_OUTLINES:
            _outlines.clear()
        known = _outlines[id(code)] = _outline(code, code.co_filename), code
    return known[0]


def _outline(code: CodeType, file: str) -> Outline | None:
    functions, remembered = _module("".join(linecache.getlines(file)))
    named = [each for each in functions.get(code.co_firstlineno, ()) if _name(each) == code.co_name]
    if len(named) > 1:  # lambdas on one line
        spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if a and b and c is not None and d]
        named.sort(key=lambda each: -sum(contains(span_of(each.body), span) for span in spans))
    return Outline(code, named[0], remembered) if named else None


@functools.lru_cache(32)
def _module(source: str) -> tuple[dict[int, list[Function]], frozenset[str]]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # The file has changed since it was imported.
        return {}, frozenset()
    functions: dict[int, list[Function]] = {}
    found = list(_functions(tree))
    for node in found:
        first = [*getattr(node, "decorator_list", ()), node][0]
        functions.setdefault(first.lineno, []).insert(0, node)
    return functions, remembered_names(found)


def _functions(tree: ast.AST) -> Iterator[Function]:
    return (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda))


def _name(function: Function) -> str:
    return getattr(function, "name", "<lambda>")


def _spelt_out(node: ast.AugAssign) -> ast.expr:
    return ast.copy_location(ast.BinOp(node.target, node.op, node.value), node)


def _takes_anything(case: ast.match_case) -> bool:
    return isinstance(case.pattern, ast.MatchAs) and case.pattern.pattern is None and case.guard is None


def _leaves_early(body: Sequence[ast.stmt]) -> bool:
    return any(isinstance(each, ast.Break | ast.Return) for node in body for each in own_nodes(node))
