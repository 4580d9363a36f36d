"""What the bits in each register stand for. Compilers load and move floats and pairs of halves as plain bits."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

from gpuemu_ptx.analysis.flow import Flow, address_of, registers_in, results_of
from gpuemu_ptx.analysis.graphs import closure
from gpuemu_ptx.analysis.provenance import Provenance
from gpuemu_ptx.arithmetic.table import operation
from gpuemu_ptx.engine.image import Image, element_type
from gpuemu_ptx.engine.linking import bits_of
from gpuemu_ptx.engine.matrices.rules import is_product, product_of
from gpuemu_ptx.engine.operands import members
from gpuemu_ptx.engine.rules.calls import operands_of
from gpuemu_ptx.syntax.model import (
    BITS,
    Address,
    Float,
    Function,
    Instruction,
    Integer,
    Operand,
    Register,
    Symbol,
)
from gpuemu_ptx.syntax.names import demangle

POINTER = "pointer"
DTYPES = {
    **{
        f"{kind}{bits}": f"{name}{bits}"
        for kind, name in (("s", "int"), ("u", "uint"))
        for bits in (8, 16, 32, 64)
    },
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "bf16": "bfloat16",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "pred": "bool",
}
_POINTEES = {
    "f32": r"float[234]?",
    "f64": r"double[234]?",
    "f16": r"__half2?|c10::Half",
    "bf16": r"__nv_bfloat162?|c10::BFloat16",
    "s32": "int",
    "s64": "long|long long",
}
_CARRYING = {"mov": 1, "selp": 2, "shfl": 1, "prmt": 2, "movmatrix": 1}  # and how many sources are data
_ACCESSES = ("ld", "ldu", "st", "ldmatrix", "stmatrix", "wmma")
_BARE = {type for type in BITS if type[0] == "u"}  # a conversion between these may only be moving bits
_OFFSETTING = frozenset({"mov", "cvta", "cvt", "add", "sub", "mad", "selp", "and", "or", "xor"})


def element_of(type: str | None) -> str | None:
    """None for plain bits."""
    single = (type or "").removesuffix("x2").replace("tf32", "f32")
    return single if single in DTYPES else None


def is_float(type: str | None) -> bool:
    return (element_of(type) or "s")[0] not in "sup"


def literal_in(flow: Flow, operand: Operand) -> Integer | Float | None:
    """The operand's value if that is fixed. Compilers put a constant in a register far from the line that has it."""
    setter = flow.only_definition(operand.name) if isinstance(operand, Register) else None
    is_alone = setter and setter.name == "mov" and setter.operands[0] == operand
    given = setter.operands[1] if setter and is_alone else operand
    if setter and isinstance(given, Integer | Float):  # whoever reads the register takes its bits as they are
        type = element_type(setter) or "b32"
        return (
            Float(bits_of(given, type), BITS[type])
            if BITS[type] in (32, 64)
            else Integer(bits_of(given, type))
        )
    return given if isinstance(given, Integer | Float) else None


class Meanings:
    def __init__(self, image: Image) -> None:
        self._image = image
        self._types: dict[Hashable, str] = {}  # of registers, the parameters of calls, and memories
        self._links: dict[Hashable, list[Hashable]] = defaultdict(list)
        self._arrays: dict[Hashable, list[Symbol]] = defaultdict(list)  # that a register points into
        self._provenances = {function: Provenance(flow) for function, flow in image.flows.items()}
        self._pointees = dict(_pointees(image.kernel))
        accesses: list[tuple[Function, Instruction]] = []
        uses: list[tuple[Hashable, str]] = []
        for function, flow in image.flows.items():
            self._follow_arrays(flow)
            self._link(flow)
            for instruction in flow.instructions:
                made = {each.name for each in results_of(instruction)}
                for register, type in _typed(instruction):
                    if register.name in made:
                        self._types.setdefault((function, register.name), type)
                    uses.append(((function, register.name), type))
                if instruction.name in _ACCESSES and address_of(instruction):
                    accesses.append((function, instruction))
        self._spread(sorted(uses, key=lambda use: not is_float(use[1])))
        self._type_by_memory(accesses)
        self._settle_memories(accesses)
        self._type_by_memory(accesses)

    def of(self, function: Function, register: Register) -> str | None:
        """The type of its elements, or POINTER."""
        key = (function, register.name)
        return POINTER if key in self._arrays else self._types.get(key)

    def behind(self, function: Function, address: Operand | None) -> str | None:
        """The type of the elements of the memory, where all that it may be agree."""
        types = {self._types.get(memory) for memory in self._memories(function, address)}
        return types.pop() if len(types) == 1 else None

    def arrays(self, function: Function, address: Operand | None) -> Sequence[Symbol]:
        """The shared or local arrays that it is known to come from."""
        base = address.base if isinstance(address, Address) else None
        if isinstance(base, Register):
            return self._arrays.get((function, base.name), ())
        return [Symbol(base.name)] if base and self._is_array(function, base) else []

    def _is_array(self, function: Function, symbol: Symbol) -> bool:
        variable = self._image.variable(function, symbol.name)
        return variable is not None and variable.space in ("shared", "local")

    def _follow_arrays(self, flow: Flow) -> None:
        def offset_from(instruction: Instruction) -> Iterator[Instruction]:
            users = (use for each in results_of(instruction) for use in flow.uses.get(each.name, ()))
            return (use for use in users if use.name in _OFFSETTING)

        naming: dict[Symbol, list[Instruction]] = defaultdict(list)
        for instruction in (each for each in flow.instructions if each.name in _OFFSETTING):
            for operand in instruction.operands:
                if isinstance(operand, Symbol) and self._is_array(flow.function, operand):
                    naming[Symbol(operand.name)].append(instruction)
        for array, starts in naming.items():
            for register in (each for step in closure(starts, offset_from) for each in results_of(step)):
                self._arrays[flow.function, register.name].append(array)

    def _link(self, flow: Flow) -> None:
        """Joins what has the same bits."""
        function = flow.function

        def nodes(operands: Iterable[Operand]) -> list[Hashable]:
            return [(function, each.name) for each in registers_in(operands) if not literal_in(flow, each)]

        # A parameter is the same for a caller and its callee.
        parameters = {
            each.name: (function, at) for at, each in enumerate(function.results + function.parameters)
        }
        for call, callee in self._image.calls[function]:
            operands = enumerate(itertools.chain(*operands_of(call)))
            parameters |= {
                each.name: (callee, at) for at, each in operands if isinstance(each, Symbol | Register)
            }
        pairs: list[tuple[Hashable, Hashable]] = [
            ((function, name), (at, 0, 0)) for name, at in parameters.items()
        ]
        for instruction in flow.instructions:
            address = address_of(instruction)
            if count := _CARRYING.get(instruction.name):
                made = nodes(each for each in results_of(instruction) if each.type != "pred")
                pairs += itertools.product(made, nodes(instruction.operands[1 : 1 + count]))
            elif address and isinstance(address.base, Symbol) and address.base.name in parameters:
                place = parameters[address.base.name], address.offset
                pairs += [(each, (*place, at)) for at, each in enumerate(nodes(_data_of(instruction)))]
        for one, other in pairs:
            self._links[one].append(other)
            self._links[other].append(one)

    def _spread(self, claims: Iterable[tuple[Hashable, str]]) -> None:
        """The first claim on each stands, and passes to whatever has the same bits and no claim of its own."""
        for node, type in claims:
            self._types.setdefault(node, type)
        waiting = list(self._types)
        for node in waiting:
            for other in self._links.get(node, ()):
                if other not in self._types:
                    self._types[other] = self._types[node]
                    waiting.append(other)

    def _memories(self, function: Function, address: Operand | None) -> Sequence[Hashable]:
        if arrays := self.arrays(function, address):
            return arrays
        roots = self._provenances[function].roots(address.base) if isinstance(address, Address) else ()
        parameters = [each.base for each in roots if isinstance(each, Address) and each.base]
        declared = [each for each in parameters if each.name in self._pointees]
        for each in declared:
            self._types[each] = self._pointees[each.name]
        return declared

    def _type_by_memory(self, accesses: Sequence[tuple[Function, Instruction]]) -> None:
        self._spread(
            ((function, register.name), type)
            for function, access in accesses
            if (type := self.behind(function, address_of(access)))
            for register in registers_in(_data_of(access))
        )

    def _settle_memories(self, accesses: Sequence[tuple[Function, Instruction]]) -> None:
        """An array has a type if all that is known to go in or out agrees."""
        seen: dict[Symbol, set[str]] = defaultdict(set)
        for function, access in accesses:
            types = {self.of(function, each) for each in registers_in(_data_of(access))}
            for array in self.arrays(function, address_of(access)):
                seen[array].update(filter(None, types))
        self._types |= {array: types.pop() for array, types in seen.items() if len(types) == 1}


def _data_of(access: Instruction) -> Sequence[Operand]:
    return access.operands[1:2] if isinstance(access.operands[0], Address) else access.operands[:1]


def _typed(instruction: Instruction) -> Iterator[tuple[Register, str]]:
    """The registers whose type the instruction gives away. An integer type on a mere move gives none."""
    name, operands, type = instruction.name, instruction.operands, element_type(instruction)
    pairs: Iterable[tuple[Operand, str | None]] = ()
    if name in ("mov", "selp", "ld", "ldu", "st"):
        data = operands[: 1 + _CARRYING[name]] if name in _CARRYING else _data_of(instruction)
        type = next(
            (f"f{each.width}" for each in data if isinstance(each, Float) and type == f"b{each.width}"), type
        )
        pairs = [(each, type) for each in data if is_float(type)]
    elif is_product(instruction):
        product, sources = product_of(instruction)
        pairs = zip(
            (operands[0], *sources), (each.type for each in (product.d, *product.sources)), strict=False
        )
    elif name == "wgmma":
        pairs = zip(operands[:1], filter(element_of, instruction.modifiers), strict=False)
    elif name in ("atom", "red", "wmma"):
        pairs = [(each, type) for each in operands if not isinstance(each, Address)][: 1 + (name == "atom")]
    elif (found := operation(instruction)) and not (
        name == "cvt" and {*found.sources, *found.results} <= _BARE
    ):
        pairs = [
            *zip(members(operands[0]), found.results, strict=False),
            *zip(operands[1:], found.sources, strict=False),
        ]
    for operand, given in pairs:
        if element := element_of(given):
            yield from ((register, element) for register in registers_in([operand]))


def _pointees(kernel: Function) -> Iterator[tuple[str, str]]:
    """The parameters that its mangled name declares as pointers to numbers."""
    listed = re.search(r"\(([^()]*)\)$", demangle(kernel.name))
    declared = re.split(r", (?![^<]*>)", listed[1]) if listed else []
    for parameter, text in zip(
        kernel.parameters, declared if len(declared) == len(kernel.parameters) else (), strict=False
    ):
        for type, pattern in _POINTEES.items():
            if re.fullmatch(rf"({pattern})( const| volatile)*\*[\w ]*", text):
                yield parameter.name, type
