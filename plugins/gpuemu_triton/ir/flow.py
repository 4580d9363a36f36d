"""Where values come from and go to, across loops, branches and calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from gpuemu_triton.ir.model import Op, Value

# Ops that only rearrange their operands' elements.
MOVES = frozenset(
    f"tt.{name}"
    for name in ("splat", "unsplat", "broadcast", "expand_dims", "reshape", "trans", "join", "split", "cat")
)
LOADS = frozenset({"tt.load", "tt.atomic_load", "tt.atomic_poll"})
ATOMIC_WRITES = frozenset({"tt.atomic_rmw", "tt.atomic_cas", "tt.atomic_store"})
ACCESSES = LOADS | ATOMIC_WRITES | {"tt.store"}
LOOPS = frozenset({"scf.for", "scf.while"})
# A wrapped operand makes these wrong too. A remainder or a bit mask does not: hashes wrap on purpose.
_OFFSET_ARITHMETIC = frozenset(
    {"tt.addptr", *(f"arith.{name}" for name in ("addi", "subi", "muli", "shli", "extsi", "trunci"))}
)


def closure(start: Iterable[Value], step: Callable[[Value], Iterable[Value]]) -> set[Value]:
    seen = set(start)
    pending = list(seen)
    while pending:
        for value in step(pending.pop()):
            if value not in seen:
                seen.add(value)
                pending.append(value)
    return seen


def moved_operands(op: Op) -> Sequence[Value]:
    """The operands whose elements appear unchanged in the op's results."""
    if op.name in MOVES:
        return op.operands
    return {"arith.select": op.operands[1:], "tt.gather": op.operands[:1]}.get(op.name, ())


def mask_of(access: Op) -> Value | None:
    if access.name in ("tt.atomic_cas", "tt.atomic_poll"):
        return None
    return next(iter(access.operands[1 if access.name in LOADS else 2 :]), None)


def acquires(op: Op) -> bool:
    """Whether a program can learn through this op that another has got somewhere."""
    if op.name in LOADS:
        return op.name != "tt.load" or bool(op.attributes.get("isVolatile"))
    return op.name in ATOMIC_WRITES and any(result.users for result in op.results)


class Flow:
    def __init__(self, entry: Op, functions: Mapping[str, Op]) -> None:
        self.entry = entry
        self.functions = functions
        self.ops = list(self._reachable(entry, set()))
        self.positions = {op: index for index, op in enumerate(self.ops)}
        # Edges along which elements travel unchanged.
        self.sources: dict[Value, list[Value]] = defaultdict(list)
        self.targets: dict[Value, list[Value]] = defaultdict(list)
        for op in self.ops:
            for sources, targets in self._edges(op):
                for source, target in zip(sources, targets, strict=True):
                    self.sources[target].append(source)
                    self.targets[source].append(target)

    @cached_property
    def roots(self) -> dict[Op, frozenset[int | None]]:
        """For each access, the kernel arguments it may go through; None stands for a raw address."""
        arguments = {value: index for index, value in enumerate(self.entry.body().arguments)}

        def earlier(value: Value) -> Sequence[Value]:
            op = value.producer
            return op.operands[:1] if op and op.name in ("tt.addptr", "tt.bitcast") else self.sources[value]

        def roots(op: Op) -> frozenset[int | None]:
            values = closure(op.operands[:1], earlier)
            return frozenset(arguments.get(value) for value in values if not earlier(value))

        return {op: roots(op) for op in self.ops if op.name in ACCESSES}

    @cached_property
    def offsets(self) -> set[Value]:
        """The values that are summed and scaled into addresses."""

        def earlier(value: Value) -> Sequence[Value]:
            op = value.producer
            if op and (op.name in _OFFSET_ARITHMETIC or (op.name == "tt.bitcast" and value.type.is_pointer)):
                return op.operands
            return self.sources[value]

        return closure((op.operands[0] for op in self.ops if op.name in ACCESSES), earlier)

    def _reachable(self, function: Op, seen: set[Op]) -> Iterator[Op]:
        seen.add(function)
        for op in function.walk():
            yield op
            if op.name == "tt.call" and (callee := self.functions[op.attributes["callee"]]) not in seen:
                yield from self._reachable(callee, seen)

    def _edges(self, op: Op) -> Iterator[tuple[Sequence[Value], Sequence[Value]]]:
        for operand in moved_operands(op):
            yield [operand] * len(op.results), op.results
        if op.name == "scf.for":
            for sources in (op.operands[3:], op.body().ops[-1].operands):
                yield sources, op.body().arguments[1:]
                yield sources, op.results
        elif op.name == "scf.while":
            yield op.operands, op.body().arguments
            yield op.body(1).ops[-1].operands, op.body().arguments
            yield op.body().ops[-1].operands[1:], op.body(1).arguments
            yield op.body().ops[-1].operands[1:], op.results
        elif op.name == "scf.if":
            yield from ((region[0].ops[-1].operands, op.results) for region in op.regions if region)
        elif op.name == "cf.br":
            yield op.operands, op.successors[0].arguments
        elif op.name == "cf.cond_br":
            yield from zip(op.segments()[1:], (block.arguments for block in op.successors), strict=True)
        elif op.name == "tt.call":
            callee = self.functions[op.attributes["callee"]]
            yield op.operands, callee.body().arguments
            yield from ((inner.operands, op.results) for inner in callee.walk() if inner.name == "tt.return")
