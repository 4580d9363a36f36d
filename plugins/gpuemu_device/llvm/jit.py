"""Turns a routine into machine code, once per process. The only module that talks to llvmlite."""

from __future__ import annotations

import ctypes
import hashlib
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from gpuemu_device.cache import cached
from gpuemu_device.llvm.builder import Function, Operand, Val

_lock = threading.RLock()
_addresses: dict[Routine, int] = {}
_symbols: dict[Routine, str] = {}
UNNAMED = "unnamed_routine"


@dataclass(frozen=True)
class Routine:
    """`write(function, *parameters)` writes the body of a function of `arity` words."""

    write: Callable[..., None]
    arity: int
    parameters: tuple[Hashable, ...] = ()

    def __call__(self, fn: Function, *arguments: Operand) -> Val:
        self.address()
        return fn.declared(_symbols[self], "i64", 0, [fn.word(argument) for argument in arguments])

    def address(self) -> int:
        if self not in _addresses:
            with _lock:
                function = Function(self.arity)
                self.write(function, *self.parameters)
                _symbols[self], _addresses[self] = _load(function.text(UNNAMED), folds=False)
        return _addresses[self]


def scalar_code(text: str, *, hurries: bool) -> int:
    """The address of the function UNNAMED in a module that is written naively, and so needs tidying.

    `hurries` takes time in proportion to the text, not to its square, for code that is two or three times slower.
    """
    with _lock:
        return _load(text, folds=True, level=0 if hurries else 1)[1]


@cache
def _load(text: str, *, folds: bool, level: int = 1) -> tuple[str, int]:
    """The function's symbol and address. It is named after its text, as the cached code of its callers is."""
    (engine, context, description), machine = _backend(), _machine(level)
    name = f"gpuemu_{hashlib.sha256(f'{folds} {level} {text}'.encode()).hexdigest()[:32]}"

    def compile_object() -> bytes:
        module = llvm.parse_assembly(text.replace(UNNAMED, name), context)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # Routines that are vectorised by hand need the optimiser only for their variables.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        if folds:
            passes.add_sccp_pass()
            passes.add_instruction_combine_pass()
            passes.add_aggressive_dce_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return bytes(machine.emit_object(module))

    engine.add_object_file(llvm.ObjectFileRef.from_data(cached(f"{description} {name}", compile_object)))
    engine.finalize_object()
    return name, int(engine.get_function_address(name))


@cache
def c_function(name: str, library: ctypes.CDLL | None = None) -> str:
    """The symbol by which routines call a function: by default of the C library, which Python itself links."""
    function = getattr(library or ctypes.CDLL(None), name)
    llvm.add_symbol(f"gpuemu_c_{name}", ctypes.cast(function, ctypes.c_void_p).value)
    return f"gpuemu_c_{name}"


def routine(arity: int) -> Callable[[Callable[..., None]], Routine]:
    return lambda write: Routine(write, arity)


@cache
def vector_registers() -> tuple[int, int]:
    """How many vector registers this processor has, and their size in bytes."""
    features = llvm.get_host_cpu_features()
    if features.get("avx512f"):
        return 32, 64
    return (16, 32) if features.get("avx2") else (16, 16)


@cache
def converts_halves() -> bool:
    """False on an x86 without F16C, such as a virtual machine's default, where LLVM would call a library."""
    return bool(llvm.get_host_cpu_features().get("f16c", not llvm.get_process_triple().startswith("x86")))


def _processor() -> tuple[str, str]:
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@cache
def _machine(level: int) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_default_triple().create_target_machine(*_processor(), opt=level, jit=True)


@cache
def _backend() -> tuple[Any, Any, str]:
    machine, context = _machine(1), llvm.create_context()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", context), machine)
    return engine, context, repr((llvm.llvm_version_info, machine.triple, _processor()))
