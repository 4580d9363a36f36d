"""Reads from a program what it compares, divides and narrows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from gpuemu_device.coverage import terms
from gpuemu_device.coverage.clues import Clues, Survey, surveyed
from gpuemu_device.coverage.sums import Sum, calculate, identifier, index, named
from gpuemu_device.coverage.terms import Comparison, Element, Real, Term, Test
from gpuemu_triton.ir.constants import constant_value
from gpuemu_triton.ir.flow import ACCESSES, MOVES, closure, mask_of
from gpuemu_triton.ir.model import Block, Op, Value
from gpuemu_triton.ir.program import Program

_DEEPEST = 48  # steps back from a test
_INTEGER_TESTS = ("==", "!=", *("<", "<=", ">", ">=") * 2)
_FLOAT_TESTS = (None, *("==", ">", ">=", "<", "<=", "!=", None) * 2, None)
_OPERATIONS = {
    f"arith.{name}": operation
    for operation, names in {
        "+": "addi addf",
        "-": "subi subf",
        "*": "muli mulf",
        "/": "divf",
        "//": "divsi divui",
        "%": "remsi remui",
        "<<": "shli",
        ">>": "shrsi shrui",
        "&": "andi",
        "|": "ori",
        "^": "xori",
        "min": "minsi minui minnumf minimumf",
        "max": "maxsi maxui maxnumf maximumf",
    }.items()
    for name in names.split()
} | {"tt.precise_divf": "/", "tt.approx_divf": "/"}
_FUNCTIONS = {
    **{f"math.{name}": name for name in ("exp", "exp2", "log", "log2", "sqrt")},
    **dict.fromkeys(("math.absf", "math.absi"), "abs"),
    "tt.precise_sqrt": "sqrt",
}
_EXTERNS = {"fabs": "abs", **{name: name for name in ("abs", "exp", "exp2", "log", "log2", "sqrt")}}
_WIDENING = ("arith.extsi", "arith.extui")
_TO_FLOAT = ("arith.sitofp", "arith.uitofp")
_KEEPING = frozenset(
    {*MOVES, *_WIDENING, *_TO_FLOAT, "arith.trunci", "arith.extf", "arith.truncf", "tt.fp_to_fp", "tt.clampf"}
)
_CONNECTIVES = ("arith.andi", "arith.ori", "arith.xori")


def slot_identifiers(program: Program) -> list[str]:
    return [
        identifier(parameter.name if parameter.slots == 1 else f"{parameter.name}[{slot}]")
        for parameter in program.parameters
        for slot in range(parameter.slots)
    ]


def clues_of(program: Program, constexprs: Mapping[str, int]) -> Clues:
    key = tuple(constexprs.items())
    if key not in program.clues:
        program.clues[key] = surveyed(lambda survey: _Reader(program, constexprs).read(survey))
    found: Clues = program.clues[key]
    return found


class _Reader:
    def __init__(self, program: Program, constexprs: Mapping[str, int]) -> None:
        self._flow = flow = program.flow
        self._terms: dict[Value, Term] = {}
        for value, name in zip(flow.entry.body().arguments, slot_identifiers(program), strict=False):
            if not value.type.is_pointer:
                self._terms[value] = Real(name) if value.type.is_float else named(name)
                if value.type.element == "i1":
                    self._terms[value] = Comparison("!=", named(name), Sum())
        self._blocks = {
            argument: block
            for op in flow.ops
            for region in op.regions
            for block in region
            for argument in block.arguments
        }
        self._constexprs: dict[Term, Sum] = {
            Sum(number): named(identifier(name)) for name, number in reversed(list(constexprs.items()))
        }
        masks = filter(None, (mask_of(op) for op in flow.ops if op.name in ACCESSES))
        self._masks = closure(masks, _conjuncts)
        self._depth = 0

    def read(self, survey: Survey) -> None:
        for op in self._flow.ops:
            place, operation = (op.location.file, op.location.line), _OPERATIONS.get(op.name)
            if op.name in ("scf.if", "cf.cond_br"):
                survey.tests(place, self.term(op.operands[0]), list(self._guards(op.block)))
            elif op.name == "scf.for":
                survey.tests(
                    place, Comparison("<", self.term(op.body().arguments[0]), self.term(op.operands[1]))
                )
            elif _is_last_test(op):
                survey.tests(place, self.term(op.result), list(self._guards(op.block)))
            elif op.name in ("arith.cmpi", "arith.cmpf"):
                if not any(self.term(user.result) for user in op.result.users if user.name in _CONNECTIVES):
                    survey.tests(place, self.term(op.result))
            elif operation in ("min", "max") or op.name == "tt.clampf":
                for limit in op.operands[1:]:
                    survey.clamps(place, self.term(op.operands[0]), self.term(limit))
            elif operation in ("//", "%", ">>", "&") and op.result.type.element != "i1":
                self._division(survey, op, operation)
            elif op.name in ("arith.trunci", "arith.truncf", *_TO_FLOAT) and (whole := _narrowed(op)):
                survey.narrows(place, self.term(whole), op.result.type.element)

    def term(self, value: Value) -> Term:
        if value not in self._terms:
            unknown = self._terms[value] = Element() if value.type.is_float else None  # also ends a cycle
            if self._depth < _DEEPEST and not value.type.is_pointer:
                self._depth += 1
                found = self._produced(value, value.producer) if value.producer else self._passed(value)
                self._depth -= 1
                self._terms[value] = unknown if found is None else found
        return self._terms[value]

    def _division(self, survey: Survey, op: Op, operation: str) -> None:
        place, result = (op.location.file, op.location.line), self.term(op.result)
        survey.takes_apart(place, result)
        if not isinstance(result, Sum) and operation in ("//", "%"):
            survey.divides(place, None, self.term(op.operands[1]))

    def _guards(self, block: Block) -> Iterator[Test | None]:
        """The tests of the branches that lead to a block."""
        parent = block.parent
        if parent is None:
            return
        if parent.name == "scf.if":
            yield from self._guards(parent.block)
            test = self.term(parent.operands[0])
            yield terms.as_test(test) if block is parent.body() else terms.negated(test)
            return
        ends = [each.ops[-1] for each in parent.regions[0] if each.ops and block in each.ops[-1].successors]
        yield from self._guards(ends[0].block if len(ends) == 1 else parent.block)
        if len(ends) == 1 and ends[0].name == "cf.cond_br":
            test = self.term(ends[0].operands[0])
            yield terms.as_test(test) if block is ends[0].successors[0] else terms.negated(test)

    def _produced(self, value: Value, op: Op) -> Term:
        name, type = op.name, value.type
        if name == "arith.constant":
            number = constant_value(op)
            return (
                None
                if number.ndim
                else _shortest(float(number), number)
                if type.is_float
                else Sum(int(number))
            )
        if name in ACCESSES:
            return Element()
        if name == "tt.make_range":
            start, end = int(op.attributes["start"]), int(op.attributes["end"])
            return index(f"{start}:{end}", "lane", Sum(), Sum(end - start)) + start
        if name in ("tt.get_program_id", "tt.get_num_programs"):
            size = named(f"grid{op.attributes['axis']}")
            return index(str(size), "program", Sum(), size) if name == "tt.get_program_id" else size
        if name in ("arith.cmpi", "arith.cmpf"):
            return self._compared(op)
        if type.element == "i1" and name in (*_CONNECTIVES, "arith.select"):
            return self._connected(op)
        if name in _KEEPING:
            return self.term(op.operands[0])
        if name in _OPERATIONS:
            return terms.combined(_OPERATIONS[name], *map(self.term, op.operands), is_float=type.is_float)
        if name == "arith.negf":
            return terms.combined("*", self.term(op.operands[0]), -1.0, is_float=True)
        if function := _FUNCTIONS.get(name) or _extern(op):
            return terms.applied(function, self.term(op.operands[0]))
        if name in ("arith.fptosi", "arith.fptoui"):
            return terms.either(self.term(op.operands[0]), None)
        if (
            name == "tt.reduce" and len(op.operands) == 1
        ):  # the largest is one of them; a sum is merely like them
            return terms.either(self.term(op.operands[0]), None)
        if name == "scf.for" and (step := self._increment(op, op.results.index(value))):
            return self._after_trips(op, op.results.index(value), step, self._trips(op))
        return terms.either(*map(self.term, self._flow.sources.get(value, ())), None)

    def _passed(self, value: Value) -> Term:
        """The argument of a block."""
        block = self._blocks[value]
        loop, position = block.parent, block.arguments.index(value)
        assert loop is not None
        label = f"{self._flow.positions[loop]}.{position}"
        if loop.name == "scf.for" and position == 0:
            first, end, step = (_sum(self.term(each)) for each in loop.operands[:3])
            return index(label, "loop", first, end, step)
        if loop.name == "scf.for" and (step := self._increment(loop, position - 1)):
            trip = index(f"{self._flow.positions[loop]} trip", "loop", Sum(), self._trips(loop))
            return self._after_trips(loop, position - 1, step, trip)
        if loop.name == "scf.while" and block is loop.body() and (step := self._increment(loop, position)):
            return index(label, "loop", _sum(self.term(loop.operands[position])), None, step)
        sources = self._flow.sources.get(value, ())
        return terms.either(*map(self.term, sources)) if sources else None

    def _increment(self, loop: Op, position: int) -> Sum | None:
        """What each trip adds to a whole number that the loop carries."""
        body = loop.body(-1)
        own = loop.body().arguments[position + (loop.name == "scf.for")]
        addition = body.ops[-1].operands[position].producer
        if addition is None or addition.name != "arith.addi":
            return None
        for earlier, added in (addition.operands, addition.operands[::-1]):
            if earlier is own or (earlier in body.arguments and self._flow.sources.get(earlier) == [own]):
                step = _sum(self.term(added))
                return None if step is None or step.varies else step
        return None

    def _trips(self, loop: Op) -> Sum | None:
        first, end, step = (_sum(self.term(each)) for each in loop.operands[:3])
        return first and end and step and calculate("//", end - first + step - 1, step)

    def _after_trips(self, loop: Op, position: int, step: Sum, trips: Sum | None) -> Term:
        return terms.combined("+", self.term(loop.operands[3 + position]), terms.combined("*", trips, step))

    def _compared(self, op: Op) -> Term:
        operation = (_INTEGER_TESTS if op.name == "arith.cmpi" else _FLOAT_TESTS)[op.attributes["predicate"]]
        left, right = map(self.term, op.operands)
        if isinstance(left, Test) and right == Sum() and operation in ("==", "!="):
            return left if operation == "!=" else terms.negated(left)
        if operation == "<" and op.result in self._masks and right in self._constexprs:
            right = self._constexprs[right]  # a size that is another number in each specialisation
        return Comparison(operation, left, right) if operation else None

    def _connected(self, op: Op) -> Term:
        first, *rest = map(self.term, op.operands)
        if op.name == "arith.xori":
            return terms.negated(first) if rest == [Sum(1)] else None
        if op.name != "arith.select":
            return terms.joined("and" if op.name == "arith.andi" else "or", first, *rest)
        if rest[1] == Sum():
            return terms.joined("and", first, rest[0])
        return terms.joined("or", first, rest[1]) if rest[0] == Sum(1) else None


def _sum(term: Term) -> Sum | None:
    return term if isinstance(term, Sum) else None


def _shortest(value: float, stored: object) -> float:
    """0.1 for the float32 that is nearest to it, as the source has it."""
    return float(str(stored)) if getattr(stored, "itemsize", 0) == 4 else value


def _conjuncts(mask: Value) -> list[Value]:
    op = mask.producer
    return op.operands if op and (op.name in MOVES or op.name == "arith.andi") else []


def _is_last_test(op: Op) -> bool:
    """A comparison, or several that are joined, which no branch takes and nothing joins further."""
    is_test = op.name in ("arith.cmpi", "arith.cmpf", *_CONNECTIVES) and op.result.type.element == "i1"
    return is_test and any(
        user.name not in (*_CONNECTIVES, "scf.if", "cf.cond_br") for user in op.result.users
    )


def _narrowed(op: Op) -> Value | None:
    """The whole number that a cast may fail to hold. What was a float is being quantised."""
    value = op.operands[0]
    if op.name == "arith.truncf":
        if not (value.producer and value.producer.name in _TO_FLOAT):
            return None
        value = value.producer.operands[0]
    while value.producer and value.producer.name in (*_WIDENING, *MOVES):
        value = value.producer.operands[0]
    is_quantised = value.producer and value.producer.name in ("arith.fptosi", "arith.fptoui")
    return value if value.type.bits > max(8, op.result.type.bits - 1) and not is_quantised else None


def _extern(op: Op) -> str | None:
    symbol = op.attributes.get("symbol", "") if op.name == "tt.extern_elementwise" else ""
    return _EXTERNS.get(symbol.removeprefix("__nv_").removesuffix("f"))
