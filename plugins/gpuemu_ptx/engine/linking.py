"""The functions and variables of one or more PTX modules, with the names between them resolved."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from functools import cached_property

from gpuemu_core.sdk.basics import Unsupported
from gpuemu_ptx.engine.layout import CODE_WINDOW
from gpuemu_ptx.engine.spans import Span, new_span
from gpuemu_ptx.syntax.model import BITS, AddressByte, Float, Function, Integer, Module, Symbol, Variable
from gpuemu_ptx.syntax.names import short_name

_CODE_ALIGNMENT = 16
_FLOAT_CODES = {32: ("<f", "<I"), 64: ("<d", "<Q")}


def bits_of(number: Integer | Float, type: str) -> int:
    """A literal as a value of this type."""
    width, is_float = BITS[type], type in ("f32", "f64")
    if isinstance(number, Integer):
        if not is_float:
            return int(number.value != 0) if type == "pred" else number.value % (1 << width)
        value = float(number.value)
    elif number.width == width or width not in _FLOAT_CODES:
        return number.bits % (1 << width)
    else:
        real, raw = _FLOAT_CODES[number.width]
        (value,) = struct.unpack(real, struct.pack(raw, number.bits))
    real, raw = _FLOAT_CODES[width]
    return int(struct.unpack(raw, struct.pack(real, value))[0])


class Linked:
    def __init__(self, modules: Sequence[Module]) -> None:
        self.modules = modules
        self.module_of = {function: module for module in modules for function in module.functions.values()}
        self._addresses = {
            function: CODE_WINDOW + _CODE_ALIGNMENT * number for number, function in enumerate(self.module_of)
        }
        defined = [
            (module, variable)
            for module in modules
            for variable in module.variables.values()
            if variable.space in ("global", "const") and variable.linkage != "extern"
        ]
        self._spans = {
            id(variable): new_span(
                variable.size,
                alignment=variable.alignment,
                read_only=variable.space == "const",
                name=short_name(variable.name),
            )
            for _, variable in defined
        }
        for module, variable in defined:
            self._initialise(module, variable)

    @property
    def spans(self) -> list[Span]:
        return list(self._spans.values())

    def function(self, module: Module, name: str) -> Function | None:
        """Its definition, or else its declaration."""
        found = [each.functions[name] for each in (module, *self.modules) if name in each.functions]
        return next((each for each in found if each.body is not None), found[0] if found else None)

    def variable(self, module: Module, name: str) -> Variable | None:
        own = module.variables.get(name)
        if own is None or not own.linkage:
            return own
        others = (each.variables[name] for each in self.modules if name in each.variables)
        return next((each for each in others if each.linkage not in ("", "extern")), own)

    def span(self, variable: Variable) -> Span:
        if variable.linkage == "extern":
            raise Unsupported(
                f"the variable {short_name(variable.name)} is defined in code that was not built"
            )
        if id(variable) not in self._spans:  # declared inside a function
            self._spans[id(variable)] = new_span(
                variable.size, read_only=variable.space == "const", name=short_name(variable.name)
            )
            self._initialise(self.modules[0], variable)
        return self._spans[id(variable)]

    def address_of(self, function: Function) -> int:
        return self._addresses[function]

    @cached_property
    def pointed_to(self) -> list[Function]:
        """The functions that a pointer may lead to."""
        found = (self.function(module, name) for module in self.modules for name in _named_as_values(module))
        return [each for each in dict.fromkeys(found) if each and not each.is_kernel]

    def _initialise(self, module: Module, variable: Variable) -> None:
        width = BITS[variable.type] // 8
        content = b"".join(
            self._element(module, each, variable.type).to_bytes(width, "little") for each in variable.initial
        )
        memory = self._spans[id(variable)].memory
        assert memory is not None
        memory[: len(content)] = memoryview(content)

    def _element(self, module: Module, element: Integer | Float | Symbol | AddressByte, type: str) -> int:
        if isinstance(element, AddressByte):
            return self._element(module, element.symbol, "u64") >> 8 * element.index & 0xFF
        if not isinstance(element, Symbol):
            return bits_of(element, type)
        if function := self.function(module, element.name):
            return self.address_of(function)
        variable = self.variable(module, element.name)
        if variable is None or variable.space not in ("global", "const"):
            raise Unsupported(f"the address of {short_name(element.name)} cannot initialise a variable")
        return (self.span(variable).buffer.address + element.offset) % (1 << BITS[type])


def _named_as_values(module: Module) -> Iterator[str]:
    for variable in module.variables.values():
        symbols = (each.symbol if isinstance(each, AddressByte) else each for each in variable.initial)
        yield from (each.name for each in symbols if isinstance(each, Symbol))
    for function in module.functions.values():
        operands = (each for step in function.body or () if step.name != "call" for each in step.operands)
        yield from (each.name for each in operands if isinstance(each, Symbol))
