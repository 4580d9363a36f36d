"""What nvcc's stubs say as a library loads: its PTX, and the host addresses that name kernels and variables."""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass, field

from gpuemu_cuda.runtime import sites
from gpuemu_cuda.runtime.calls import HEAP, Call, Failure, put_word
from gpuemu_cuda.runtime.exports import exports
from gpuemu_cuda.runtime.fatbins import Image, image_in
from gpuemu_cuda.runtime.heap import Block
from gpuemu_ptx.engine.modules import Kernel, LoadedModule


@dataclass(eq=False)
class Module:
    """One file's device code, or with -rdc a whole library's. Nothing is read until it is used."""

    wrappers: list[int]
    managed: dict[str, int] = field(default_factory=dict)  # the host's pointer to each such variable

    @functools.cached_property
    def images(self) -> list[Image]:
        return [image_in(wrapper) for wrapper in self.wrappers]

    @functools.cached_property
    def loaded(self) -> LoadedModule:
        return LoadedModule(*(image.text for image in self.images))

    @functools.cached_property
    def variables(self) -> dict[str, Block]:
        """On the heap's list too, since their addresses may be copied to, or given to other modules."""
        blocks = {}
        for name, span in self.loaded.variables.items():
            blocks[name] = Block(span, "managed" if name in self.managed else "variable")
            if span.buffer.nbytes:
                HEAP.add(blocks[name])
        return blocks

    @functools.cached_property
    def constant_bytes(self) -> int:
        return sum(span.buffer.nbytes for span in self.loaded.variables.values() if span.read_only)


@dataclass(eq=False)
class Function:
    module: Module
    symbol: str
    dynamic_shared: int | None = None  # the limit, once the code has set one
    carveout: int = -1
    allows_large_clusters: bool = False

    @functools.cached_property
    def kernel(self) -> Kernel:
        _ = self.module.variables
        return self.module.loaded.kernel(self.symbol)


_modules: list[Module] = []  # a handle is an index, plus one
_linked: dict[int, int] = {}  # the handle of each library's relocatable code, by where it is loaded
_functions: dict[int, Function] = {}
_variables: dict[int, tuple[Module, str]] = {}


def all_modules() -> list[Module]:
    return list(_modules)


def function_at(address: int) -> Function:
    if address not in _functions:
        raise Failure("cudaErrorInvalidResourceHandle", f"{address:#x} is not a __global__ function")
    return _functions[address]


def variable_at(address: int) -> Block:
    if address in _variables:
        module, name = _variables[address]
        return module.variables[name]
    block = HEAP.around(address)  # the host knows a managed variable by its real address
    if block and block.kind == "managed" and not block.mapped:
        return block
    raise Failure("cudaErrorInvalidSymbol", f"{address:#x} is not a device variable", "crash")


def _text(address: int) -> str:
    return ctypes.string_at(address).decode(errors="replace")


@exports("__cudaRegisterFatBinary", after_fault="works")
def register_binary(call: Call, wrapper: int) -> int:
    _modules.append(Module([wrapper]))
    return len(_modules)


@exports("__cudaRegisterLinkedBinary", after_fault="works")
def register_relocatable(call: Call, register_entities: int, wrapper: int) -> None:
    _, library = sites.library_of(call.frames[0])
    if library in _linked:
        _modules[_linked[library] - 1].wrappers.append(wrapper)
    else:
        _linked[library] = register_binary(call, wrapper)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(register_entities)(_linked[library])


@exports("__cudaRegisterFunction", after_fault="works")
def register_function(call: Call, handle: int, address: int, name: int) -> None:
    _functions[address] = Function(_modules[handle - 1], _text(name))


@exports("__cudaRegisterVar", after_fault="works")
def register_variable(call: Call, handle: int, address: int, _: int, name: int) -> None:
    _variables[address] = _modules[handle - 1], _text(name)


@exports("__cudaRegisterManagedVar", after_fault="works")
def register_managed(call: Call, handle: int, pointer: int, _: int, name: int) -> None:
    _modules[handle - 1].managed[_text(name)] = pointer


@exports("__cudaInitModule", after_fault="works")
def initialise(call: Call, handle: int) -> int:
    """Host code calls this before it first uses a managed variable."""
    module = _modules[handle - 1]
    for name, pointer in module.managed.items():
        put_word(pointer, module.variables[name].buffer.address)
    return True


@exports(
    "__cudaRegisterFatBinaryEnd", "__cudaUnregisterFatBinary", "__cudaRegisterHostVar", after_fault="works"
)
def nothing_to_register(call: Call) -> None:
    """Modules load at their first use, and stay, as Python's extensions do."""


@exports("__cudaGetKernel", "cudaGetKernel", "cudaGetFuncBySymbol", after_fault="works")
def kernel_handle(call: Call, out: int, address: int) -> None:
    put_word(out, address)
