"""A kernel as a graph of values. Calls are unfolded, since `-G` makes a call of every cast."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from gpuemu_ptx.syntax.model import Address, Function, Group, Instruction, Operand, Place, Register, Symbol

_MAX_UNFOLDED = 200_000  # instructions; later calls are left as they are
_MAX_CALL_DEPTH = 64
_WITHOUT_RESULT = frozenset({"bra", "brx", "bar", "barrier", "call", "nanosleep"})
_LEAVES = frozenset({"bra", "brx", "ret", "exit", "trap"})


@dataclass(eq=False, slots=True)
class Block:
    before: list[Block] = field(default_factory=list)
    writes: dict[Hashable, list[Step]] = field(default_factory=dict)  # by register or slot of memory
    joins: dict[Hashable, Step] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Frame:
    """One call of a function."""

    function: Function
    callers: tuple[Place, ...] = ()
    arguments: dict[str, Hashable] = field(default_factory=dict)  # the caller's variable for each parameter
    detached: bool = False  # its callers are not known

    def variable(self, name: str) -> Hashable:
        if name in self.arguments:
            return self.arguments[name]
        own = name in self.function.variables and self.function.variables[name].space != "shared"
        return (self, name) if own else name


@dataclass(eq=False, slots=True)
class Step:
    """An instruction in one call, or, without one, a place where values meet."""

    instruction: Instruction | None = None
    frame: Frame | None = None
    block: Block | None = None
    position: int = -1
    inputs: list[list[Step]] = field(default_factory=list)  # for each of `operands`, or all that meet
    name: str = ""

    @property
    def places(self) -> tuple[Place, ...]:
        return self.instruction.places + self.frame.callers if self.instruction and self.frame else ()

    @property
    def modifiers(self) -> tuple[str, ...]:
        return self.instruction.modifiers if self.instruction else ()

    @property
    def operands(self) -> tuple[Operand, ...]:
        """Those that it reads. A `wgmma` adds to its result, which comes third as in an `mma`."""
        if self.instruction and "mma_async" in self.modifiers:
            return (*self.instruction.operands[1:3], self.instruction.operands[0])
        return self.instruction.operands[has_result(self.instruction) :] if self.instruction else ()


def has_result(instruction: Instruction) -> bool:
    operands = instruction.operands
    return bool(operands) and instruction.name not in _WITHOUT_RESULT and not isinstance(operands[0], Address)


def leaves(operand: Operand) -> Iterator[Operand]:
    if isinstance(operand, Group):
        for member in operand.members:
            yield from leaves(member)
    else:
        yield operand.base if isinstance(operand, Address) and operand.base else operand


class Program:
    def __init__(self, functions: Sequence[Function]) -> None:
        self.steps: list[Step] = []
        self.joins: list[Step] = []
        self.blocks: list[Block] = []
        self._functions = {function.name: function for function in functions if function.body}
        self._active: list[Function] = []
        self._unfolded: set[Function] = set()
        self._left_out: dict[Function, None] = {}
        self._unfold(Frame(functions[0]), self._block())
        self._add_detached()
        self._link()

    def reaching(
        self, variable: Hashable, reader: Step, ends: Callable[[Block], Iterable[Step]] = lambda _: ()
    ) -> list[Step]:
        """The writes that a step may read. Nothing is known of the variable before one of the `ends`."""
        unfinished: list[tuple[Step, Block]] = []

        def within(block: Block, position: float) -> list[Step]:
            found = []
            start = max((end.position for end in ends(block) if end.position < position), default=None)
            for write in reversed(block.writes.get(variable, ())):
                if write.position < position and (start is None or write.position > start):
                    found.append(write)
                    if not (write.instruction and write.instruction.guard):
                        return found
            if start is None:
                if variable not in block.joins:
                    block.joins[variable] = join = self.join([], block)
                    unfinished.append((join, block))
                found.append(block.joins[variable])
            return found

        assert reader.block
        result = within(reader.block, reader.position)
        while unfinished:
            join, block = unfinished.pop()
            join.inputs[0].extend(step for earlier in block.before for step in within(earlier, float("inf")))
        return result

    def join(self, sources: list[Step], block: Block | None = None) -> Step:
        self.joins.append(Step(block=block, inputs=[sources]))
        return self.joins[-1]

    def _block(self, *before: Block) -> Block:
        self.blocks.append(Block(list(before)))
        return self.blocks[-1]

    def _unfold(self, frame: Frame, block: Block) -> Block:
        """Returns the block that follows the call."""
        function, end = frame.function, self._block()
        self._active.append(function)
        self._unfolded.add(function)
        starts: defaultdict[int, Block] = defaultdict(self._block)
        targets = {
            index: [
                function.labels[label] for label in _labels(function, instruction) if label in function.labels
            ]
            for index, instruction in enumerate(function.body or ())
            if instruction.name in _LEAVES
        }
        entered = {index for indices in targets.values() for index in indices}
        for index, instruction in enumerate(function.body or ()):
            if index in entered:
                starts[index].before.append(block)
                block = starts[index]
            if instruction.name in _LEAVES:
                for target in targets[index]:
                    starts[target].before.append(block)
                if instruction.name == "ret":
                    end.before.append(block)
                block = self._block(block) if instruction.guard else self._block()
            elif instruction.name == "call" and (callee := self._frame_for(frame, instruction)):
                block = self._unfold(callee, block)
            else:
                self.steps.append(Step(instruction, frame, block, len(self.steps), name=instruction.name))
        self._active.pop()
        end.before.append(block)
        return end

    def _frame_for(self, caller: Frame, call: Instruction) -> Frame | None:
        name = next((operand.name for operand in call.operands[:2] if isinstance(operand, Symbol)), "")
        callee = self._functions.get(name)
        if callee is None:
            return None
        passed = [leaf for operand in call.operands if isinstance(operand, Group) for leaf in operand.members]
        names = [each.name for each in passed if isinstance(each, Symbol)]
        formal = callee.results + callee.parameters
        if (
            callee in self._active
            or len(names) != len(formal)
            or len(self._active) > _MAX_CALL_DEPTH
            or len(self.steps) + len(self.blocks) > _MAX_UNFOLDED
        ):
            self._left_out[callee] = None
            return None
        arguments = {own.name: caller.variable(given) for own, given in zip(formal, names, strict=True)}
        return Frame(callee, call.places + caller.callers, arguments, caller.detached)

    def _add_detached(self) -> None:
        """Recursive functions, and those that are called through a pointer."""
        waiting = dict.fromkeys(each for each in self._functions.values() if each not in self._unfolded)
        done: set[Function] = set()
        while waiting := {each: None for each in waiting | self._left_out if each not in done}:
            done.update(waiting)
            for function in waiting:
                self._unfold(Frame(function, detached=True), self._block())

    def _link(self) -> None:
        only: dict[Hashable, Step] = {}
        counts: Counter[Hashable] = Counter()
        for step in self.steps:
            assert step.instruction and step.block
            if has_result(step.instruction):
                for register in _registers(step, step.instruction.operands[0]):
                    step.block.writes.setdefault(register, []).append(step)
                    only[register] = step
                    counts[register] += 1

        def writes_of(register: Hashable, reader: Step) -> list[Step]:
            return [only[register]] if counts[register] == 1 else self.reaching(register, reader)

        for step in self.steps:
            step.inputs = [
                [
                    write
                    for each in _registers(step, operand)
                    if each in only
                    for write in writes_of(each, step)
                ]
                for operand in step.operands
            ]


def _registers(step: Step, operand: Operand) -> list[Hashable]:
    """Predicates are left out, since they carry no number."""
    return [
        (step.frame, leaf.name)
        for leaf in leaves(operand)
        if isinstance(leaf, Register) and leaf.type != "pred"
    ]


def _labels(function: Function, branch: Instruction) -> Sequence[str]:
    name = next((operand.name for operand in branch.operands if isinstance(operand, Symbol)), "")
    return function.branch_targets.get(name, (name,))
