"""From an expression of the kernel's source to a `Term`, without running it. None stands for unknown."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from gpuemu_core.coverage import objects, terms
from gpuemu_core.coverage.objects import Entry, Form, Items, Known, Value
from gpuemu_core.coverage.outline import CEILING_DIVISIONS
from gpuemu_core.coverage.syntax import is_test, last_name
from gpuemu_core.coverage.terms import Term, constant, infix, joined, negation

_SYMBOLS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.LShift: "<<",
    ast.RShift: ">>",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.BitXor: "^",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}
_FUNCTIONS = {
    **dict.fromkeys(CEILING_DIVISIONS, ("cdiv", 2)),
    **dict.fromkeys(("next_power_of_2", "next_power_of_two", "next_pow2"), ("pow2", 1)),
    **{name: (name, 1) for name in ("abs", "ceil", "floor", "sqrt", "log2")},
    "gcd": ("gcd", 2),
    "minimum": ("min", 2),
    "maximum": ("max", 2),
}
# Of an array, these give one with the same shape.
_SAME_SHAPE = frozenset({"contiguous", "astype", "to", "float", "half", "detach", "clone", "copy"})


class Evaluator:
    def variable(self, name: str) -> Value:
        raise NotImplementedError

    def result_of(self, call: ast.Call) -> Value:
        """Of one of the kernel's own functions."""
        raise NotImplementedError

    def compared(self, node: ast.Compare, sides: Sequence[Value], test: Term | None) -> None:
        """Is told of each comparison, and of what became of it."""

    def value(self, node: ast.expr) -> Value:
        rule = _RULES.get(type(node))
        return rule(self, node) if rule else None

    def number(self, node: ast.expr) -> Term | None:
        value = self.value(node)
        return value if isinstance(value, Term) else None

    def test(self, node: ast.expr) -> Term | None:
        if isinstance(node, ast.BoolOp):
            word = "and" if isinstance(node.op, ast.And) else "or"
            return joined(word, [self.test(each) for each in node.values])
        return truth(self.value(node))

    def _name(self, node: ast.Name) -> Value:
        return self.variable(node.id)

    def _constant(self, node: ast.Constant) -> Value:
        return objects.wrapped(node.value, "0@literal", True)

    def attribute(self, node: ast.Attribute) -> Value:
        owner = self.value(node.value)
        if node.attr == "value" and isinstance(owner, Term):  # of a constexpr
            return owner
        return objects.attribute(owner, node.attr) if isinstance(owner, Known) else None

    def _subscript(self, node: ast.Subscript) -> Value:
        if (container := self.value(node.value)) is None:
            return None
        if not isinstance(cut := node.slice, ast.Slice):
            return objects.item(container, self.value(cut))
        ends: list[int | None] = []
        for each in (cut.lower, cut.upper, cut.step):
            end = self.number(each) if each else None
            if each and (end is None or not isinstance(end.value, int)):
                return None
            ends.append(int(end.value) if end else None)
        items = objects.items_of(container)
        return None if items is None or ends[2] == 0 else Items(tuple(items[slice(*ends)]))

    def _items(self, node: ast.Tuple | ast.List | ast.Set | ast.Dict) -> Value:
        parts = node.keys if isinstance(node, ast.Dict) else node.elts
        values: list[Value] = []
        for each in parts:
            if not isinstance(each, ast.Starred | None):
                values.append(self.value(each))
            elif each and (spread := objects.items_of(self.value(each.value))) is not None:
                values += spread
            else:
                return None
        return Items(tuple(values), isinstance(node, ast.Tuple | ast.List))

    def _binary(self, node: ast.BinOp) -> Value:
        if is_test(node):
            word = "and" if isinstance(node.op, ast.BitAnd) else "or"
            return joined(word, [self.test(node.left), self.test(node.right)])
        symbol, left = _SYMBOLS.get(type(node.op)), self.number(node.left)
        return infix(symbol, left, self.number(node.right)) if symbol and left else None

    def _unary(self, node: ast.UnaryOp) -> Value:
        if isinstance(node.op, ast.Not):
            return negation(self.test(node.operand))
        term = self.number(node.operand)
        if term is None or isinstance(node.op, ast.UAdd):
            return term
        opposite = terms.negative(term)
        return opposite if isinstance(node.op, ast.USub) else infix("-", opposite, constant(1))

    def _boolean(self, node: ast.BoolOp) -> Value:
        """`scale or 1.0` is one of its operands."""
        if is_test(node.values[-1]) or _is_boolean(last := self.value(node.values[-1])):
            return self.test(node)
        for each in node.values[:-1]:
            value = self.value(each)
            if (test := truth(value)) is None or not test.is_sure:
                return None
            if test.value == isinstance(node.op, ast.Or):
                return value
        return last

    def _choice(self, node: ast.IfExp) -> Value:
        test = self.test(node.test)
        if test is None or not test.is_sure:
            return None
        value = self.value(node.body if test.value else node.orelse)
        if isinstance(value, Term) and value.is_test and not value.leaves:  # `True if test else False`
            other = self.number(node.orelse if test.value else node.body)
            if other and other.is_test and not other.leaves and other.value != value.value:
                return test if test.value == value.value else negation(test)
        return value

    def _named(self, node: ast.NamedExpr) -> Value:
        return self.value(node.value)

    def _compare(self, node: ast.Compare) -> Value:
        sides = [self.value(each) for each in (node.left, *node.comparators)]
        pairs = [_relation(op, sides[at], sides[at + 1]) for at, op in enumerate(node.ops)]
        test = pairs[0] if len(pairs) == 1 else joined("and", pairs)
        self.compared(node, sides, test)
        return test

    def _call(self, node: ast.Call) -> Value:
        name, function = last_name(node.func), node.func
        owner = self.value(function.value) if isinstance(function, ast.Attribute) else None
        if isinstance(owner, Term):
            return terms.called(name, owner) if name == "bit_length" else owner if name == "to" else None
        if isinstance(owner, Known) and type(form := owner.value) is Form:
            if name in _SAME_SHAPE:
                return Known(Form(form.shape, form.dtype if name == "contiguous" else None), owner.label)
            whole = objects.method_result(owner, name)
            given = [*node.args, *(each.value for each in node.keywords)]
            return objects.item(whole, self.value(given[0])) if given else whole
        if name == "get" and len(node.args) == 1 and objects.is_mapping(owner):
            is_there = membership(self.value(node.args[0]), owner)
            return Entry(is_there) if is_there and is_there.is_sure else None
        if node.keywords or not node.args:
            return self.result_of(node)
        if name in _FUNCTIONS and len(node.args) == _FUNCTIONS[name][1]:
            numbers = _all_numbers([self.value(each) for each in node.args])
            return terms.called(_FUNCTIONS[name][0], *numbers) if numbers else None
        if name in _BUILTINS and (isinstance(function, ast.Name) or name in ("prod", "constexpr")):
            return _BUILTINS[name]([self.value(each) for each in node.args])
        return self.result_of(node)


def truth(value: Value) -> Term | None:
    if isinstance(value, Term):
        return terms.as_test(value)
    if isinstance(value, Entry):
        return value.is_there
    if not isinstance(value, Known):
        return None
    if value.value is None or type(value.value) in (str, tuple, list, dict):
        return _flag(value, "", bool(value.value))
    return None


def equality(left: Value, right: Value) -> Term | None:
    if left is None or right is None:
        return None
    if isinstance(left, Term) and isinstance(right, Term):
        return infix("==", left, right)
    if isinstance(left, Known) and left.is_fixed and not (isinstance(right, Known) and right.is_fixed):
        left, right = right, left
    if isinstance(right, Known) and right.value is None:
        if isinstance(left, Known):
            return _flag(left, "_is_None", left.value is None)
        if isinstance(left, Entry):
            return negation(left.is_there)
        if isinstance(left, Term) and left.text in left.leaves:
            return terms.flag(f"{left.text}_is_None", False)
        return constant(False)
    if isinstance(left, Known) and isinstance(right, Known):
        words = objects.token(left.value), objects.token(right.value)
        if words[0] is not None and words[1] is not None:
            other = words[1] if right.is_fixed else right.label.partition("@")[2]
            return _flag(left, "_is_" + re.sub(r"\W", "_", other[:40], flags=re.ASCII), words[0] == words[1])
    lefts, rights = objects.items_of(left), objects.items_of(right)
    if lefts is None or rights is None:
        return None
    if len(lefts) != len(rights):
        return equality(objects.length(left), objects.length(right))
    return joined("and", [equality(*pair) for pair in zip(lefts, rights, strict=True)])


def membership(key: Value, container: Value) -> Term | None:
    if isinstance(container, Known) and type(span := container.value) is range and isinstance(key, Term):
        start, stop, step = (constant(each) for each in (span.start, span.stop, span.step))
        offset = infix("-", key, start) if span.start else key
        if span.step < 0 or offset is None or step is None:
            return None
        return joined("and", [infix(">=", key, start), infix("<", key, stop), terms.divides(offset, step)])
    if key is None or (items := objects.items_of(container)) is None:
        return None
    return joined("or", [equality(key, each) for each in items])


def _relation(op: ast.cmpop, left: Value, right: Value) -> Term | None:
    match op:
        case ast.Eq() | ast.Is():
            return equality(left, right)
        case ast.NotEq() if isinstance(left, Term) and isinstance(right, Term):
            return infix("!=", left, right)
        case ast.NotEq() | ast.IsNot():
            return negation(equality(left, right))
        case ast.In():
            return membership(left, right)
        case ast.NotIn():
            return negation(membership(left, right))
    is_numeric = isinstance(left, Term) and isinstance(right, Term)
    return infix(_SYMBOLS[type(op)], left, right) if is_numeric else None  # type: ignore[arg-type]


def _flag(about: Known, suffix: str, value: bool) -> Term | None:
    return constant(value) if about.is_fixed else terms.flag(about.label + suffix, value)


def _is_boolean(value: Value) -> bool:
    return value is None or (isinstance(value, Term) and isinstance(value.value, bool))


def _all_numbers(values: Sequence[Value] | None) -> list[Term]:
    numbers = [each for each in values or () if isinstance(each, Term)]
    return numbers if len(numbers) == len(values or ()) else []


def _folding(step: Callable[[Any, Any], Term | None]) -> Callable[[Sequence[Value]], Value]:
    def fold(arguments: Sequence[Value]) -> Value:
        numbers = _all_numbers(objects.items_of(arguments[0]) if len(arguments) == 1 else arguments)
        return functools.reduce(lambda a, b: a and step(a, b), numbers) if numbers else None  # type: ignore[arg-type,return-value]

    return fold


def _whole(arguments: Sequence[Value]) -> Value:
    if not isinstance(term := arguments[0], Term):
        return None
    return term if isinstance(term.value, int) else terms.called("floor", term) if term.value >= 0 else None


def _range(arguments: Sequence[Value]) -> Value:
    ends: list[Any] = [each.value for each in _all_numbers(arguments) if not each.leaves]
    is_fixed = len(ends) == len(arguments) and all(isinstance(each, int) for each in ends) and ends[2:] != [0]
    return Known(range(*ends), "0@range", True) if is_fixed else None


def _divmod(arguments: Sequence[Value]) -> Value:
    numbers = _all_numbers(arguments)
    return Items((infix("//", *numbers), infix("%", *numbers))) if len(numbers) == 2 else None


_BUILTINS: dict[str, Callable[[Sequence[Value]], Value]] = {
    "len": lambda arguments: objects.length(arguments[0]),
    "bool": lambda arguments: truth(arguments[0]),
    "int": _whole,
    "min": _folding(functools.partial(terms.called, "min")),
    "max": _folding(functools.partial(terms.called, "max")),
    "sum": _folding(functools.partial(infix, "+")),
    "prod": _folding(functools.partial(infix, "*")),
    "range": _range,
    "divmod": _divmod,
    "float": lambda arguments: arguments[0] if isinstance(arguments[0], Term) else None,
    **dict.fromkeys(("tuple", "list", "constexpr"), lambda arguments: arguments[0]),
}
NUMERIC_CALLS = frozenset({*_FUNCTIONS, *_BUILTINS, *objects.READERS, "is_contiguous", "bit_length", "get"})
_RULES: dict[type, Callable[[Evaluator, Any], Value]] = {
    ast.Name: Evaluator._name,
    ast.Constant: Evaluator._constant,
    ast.Attribute: lambda scope, node: scope.attribute(node),
    ast.Subscript: Evaluator._subscript,
    **dict.fromkeys((ast.Tuple, ast.List, ast.Set, ast.Dict), Evaluator._items),
    ast.BinOp: Evaluator._binary,
    ast.UnaryOp: Evaluator._unary,
    ast.BoolOp: Evaluator._boolean,
    ast.IfExp: Evaluator._choice,
    ast.NamedExpr: Evaluator._named,
    ast.Compare: Evaluator._compare,
    ast.Call: Evaluator._call,
}
