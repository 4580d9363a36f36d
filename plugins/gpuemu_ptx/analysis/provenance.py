"""Which pointers an address may have been computed from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from gpuemu_ptx.analysis.flow import Flow, address_of, results_of
from gpuemu_ptx.syntax.model import BITS, Address, Instruction, Integer, Operand, Register, Symbol

# A word of a kernel's parameter, as it is loaded; a variable's own address; or None for any other pointer.
Root = Address | Symbol | None
_PASS_ON = frozenset({"mov", "cvta", "add", "sub", "and", "or", "xor", "selp", "min", "max"})
_FETCH = frozenset({"ld", "ldu", "atom", "call"})


class Provenance:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        function = flow.function
        self._parameters = {each.name for each in function.parameters if function.is_kernel}
        self._wide = [
            (register.name, index, each)
            for each in flow.instructions
            for index, register in enumerate(results_of(each))
            if BITS[register.type] == 64
        ]
        self._pointers = self._certain_pointers()
        self._roots: dict[str, set[Root]] = defaultdict(set)
        count = -1
        while count != (count := sum(map(len, self._roots.values()))):
            for name, index, instruction in self._wide:
                self._roots[name] |= self._roots_from(instruction, index)

    def roots(self, operand: Operand | None) -> set[Root]:
        """Some may be integers, which only a launch can tell."""
        if isinstance(operand, Symbol):
            return {Symbol(operand.name)}
        if not isinstance(operand, Register):
            return set()
        return self._roots[operand.name] if operand.name in self._flow.definitions else {None}

    def _roots_from(self, instruction: Instruction, index: int) -> set[Root]:
        address = address_of(instruction)
        if address and isinstance(address.base, Symbol) and address.base.name in self._parameters:
            return {Address(address.base, address.offset + 8 * index)}
        if instruction.name in _FETCH or (instruction.name == "mov" and not _carried(instruction)):
            return set() if isinstance(instruction.operands[-1], Integer) else {None}
        carried = _carried(instruction)
        pointers = [each for each in carried if self._is_pointer(each)]
        if instruction.name in ("add", "mad") and len(pointers) == 1:
            carried = pointers
        return set().union(*map(self.roots, carried))

    def _is_pointer(self, operand: Operand) -> bool:
        return isinstance(operand, Symbol) or (
            isinstance(operand, Register) and operand.name in self._pointers
        )

    def _certain_pointers(self) -> set[str]:
        """Assumes that all are, and strikes off those that may not be, so that loops do not get in the way."""
        self._pointers = {name for name, _, _ in self._wide}
        while doubtful := {
            name for name, _, each in self._wide if name in self._pointers and not self._gives_pointer(each)
        }:
            self._pointers -= doubtful
        return self._pointers

    def _gives_pointer(self, instruction: Instruction) -> bool:
        carried = [self._is_pointer(each) for each in _carried(instruction)]
        if instruction.name in ("add", "mad"):
            return any(carried)
        return instruction.name == "cvta" or (
            instruction.name in ("mov", "selp") and bool(carried) and all(carried)
        )


def _carried(instruction: Instruction) -> Sequence[Operand]:
    """The operands that may be the pointer which the result points near."""
    sources = instruction.operands[1:]
    chosen = sources[2:] if instruction.name == "mad" else sources[:2] if instruction.name in _PASS_ON else ()
    return [each for each in chosen if isinstance(each, (Register, Symbol))]
