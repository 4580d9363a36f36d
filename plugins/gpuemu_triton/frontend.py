"""Triton's own front end, run as far as TTIR. Every private Triton interface of the engine is here."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import triton
import triton.language as tl
from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars, ir
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.language.semantic import TritonSemantic
from triton.runtime.jit import JITCallable

from gpuemu_device.cache import cached
from gpuemu_triton.ir.program import MISALIGNED_DESCRIPTOR, Parameter, Program

# Below sm_90, Triton rewrites tensor descriptors to masked pointer accesses, with the same meaning.
_CAPABILITY_WITHOUT_TMA = 80
_LAST_WITHOUT_TMA = 89
_MAX_SCOPES = 32  # a class gives a new __dict__ each time, so cycles need a bound
_TRITON = tuple(int(part) for part in triton.__version__.split(".")[:2])
# Specialisations with the same IR share what is lowered from it.
_shared_program = functools.lru_cache(maxsize=256)(Program)
# The front end calls ast.parse, which Python 3.11 cannot run in two threads at once.
FRONT_END = threading.RLock()


def compile_program(source: Any, target: Any, options: Any = None) -> Program:
    """Compile an `ASTSource` for a `GPUTarget`. Needs no GPU; what Triton rejects raises Triton's error."""
    with FRONT_END:
        return _compile(source, target, options)


def _compile(source: Any, target: Any, options: Any) -> Program:
    backend = make_backend(target)
    if options is None or isinstance(options, Mapping):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")
            options = backend.parse_options(dict(options or {}))

    def compile_ttir() -> bytes:
        context, codegen = new_context(backend), backend.get_codegen_implementation(options)
        with _descriptors_checked() if target.arch > _LAST_WITHOUT_TMA else nullcontext():
            module = source.make_ir(target, options, codegen, backend.get_module_map(), context)
        return _generic_form(
            backend.make_ttir(module, {}, options, _CAPABILITY_WITHOUT_TMA), context
        ).encode()

    key = cache_key(source, target, options)
    text = (cached(key, compile_ttir) if key else compile_ttir()).decode()
    return _shared_program(
        source.name, text, tuple(_parameters(source)), _TRITON, bool(options.enable_fp_fusion)
    )


def _descriptors_checked() -> AbstractContextManager[Any]:
    """Descriptors become plain pointers here, which would hide that the hardware needs them aligned."""
    make, thread = TritonSemantic.make_tensor_descriptor, threading.current_thread()

    def checked(semantic: Any, base: Any, *args: Any, **kwargs: Any) -> Any:
        descriptor = make(semantic, base, *args, **kwargs)
        if threading.current_thread() is thread:
            bits = semantic.cast(base, tl.int64)
            size = semantic.make_scalar(base.dtype.element_ty.primitive_bitwidth // 8, tl.int64)
            for stride in list(descriptor.strides)[:-1]:
                bits = semantic.or_(bits, semantic.mul(stride, size, False))
            low, zero = (semantic.make_scalar(number, tl.int64) for number in (15, 0))
            aligned = semantic.equal(semantic.and_(bits, low), zero)
            semantic.builder.create_assert(aligned.handle, MISALIGNED_DESCRIPTOR)
        return descriptor

    return mock.patch.object(TritonSemantic, "make_tensor_descriptor", checked)


def cache_key(source: Any, target: Any, options: Any) -> str | None:
    """More than Triton's own cache goes by, since a stale kernel would be judged in the new one's place."""
    if not all(_is_plain(value) or isinstance(value, JITCallable) for value in source.constants.values()):
        return None
    functions = [source.fn, *(value for value in source.constants.values() if isinstance(value, JITCallable))]
    settings = sorted(get_cache_invalidating_env_vars().items()), knobs.language.fp32_default
    compiler = triton.__version__, triton.__file__, settings, target, vars(options)
    return repr(
        (compiler, source.hash(), source.signature, source.constants, list(_outside_facts(functions)))
    )


def _is_plain(value: Any) -> bool:
    """Whether its repr says everything about it."""
    if isinstance(value, tl.constexpr):
        return _is_plain(value.value)
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str | tl.dtype)


def _outside_facts(functions: list[Any]) -> Iterator[object]:
    """What Triton's hash leaves out: where each function is, and values such as `settings.EPSILON`."""
    for function in functions:  # the list grows as callees are found
        code = function.fn.__code__
        yield code.co_filename, code.co_firstlineno, function.src
        scopes = [function.get_capture_scope()]
        for scope in scopes:
            for name in code.co_names + code.co_freevars:
                value = scope.get(name)
                if isinstance(value, JITCallable):
                    functions += [value] * all(value is not known for known in functions)
                elif _is_plain(value):
                    yield from [(name, value)] * (value is not None)
                elif (inner := getattr(value, "__dict__", None)) and all(
                    inner is not seen for seen in scopes
                ):
                    scopes += [inner] * (len(scopes) < _MAX_SCOPES)


def read_program(path: Path) -> Program:
    """A `.ttir` file from Triton's cache, for analysis: it does not say how to pass arguments."""
    context = new_context(make_backend(GPUTarget("cuda", _CAPABILITY_WITHOUT_TMA, 32)))
    return Program(path.stem, _generic_form(ir.parse_mlir_module(str(path), context), context), (), _TRITON)


def new_context(backend: Any) -> Any:
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    return context


def _generic_form(module: Any, context: Any) -> str:
    """MLIR prints a module that fails verification in generic form, so add a function that has no end."""
    builder = ir.builder(context)
    signature = builder.get_function_ty([], [])
    unfinished = builder.get_or_insert_function(module, "gpuemu.unfinished", signature, "private", False)
    module.push_back(unfinished)
    unfinished.add_entry_block()
    return str(module.str())


def _parameters(source: Any) -> Iterator[Parameter]:
    def leaves(name: str, path: tuple[int, ...], type: Any) -> Iterator[Parameter]:
        if path in source.constants or type == "constexpr":
            return
        if isinstance(type, tuple):
            for index, item in enumerate(type):
                yield from leaves(f"{name}[{index}]", (*path, index), item)
        elif type.startswith("tensordesc"):
            # The base, shape and strides, the flags, and then the shape and strides again.
            rank = type.partition("[")[2].partition("]")[0].count(",") + 1
            yield Parameter(name, path, 1 + 4 * rank + (2 if _TRITON >= (3, 7) else 1))
        else:
            yield Parameter(name, path)

    for index, name in enumerate(source.fn.arg_names):
        yield from leaves(name, (index,), source.signature.get(name, "constexpr"))
