"""Triton's own front end, run as far as TTIR. Every private Triton interface of the engine is here."""

from __future__ import annotations

import copy
import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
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
from gpuemu_triton.breakpoints import emitting
from gpuemu_triton.ir import descriptors
from gpuemu_triton.ir.beliefs import HINTS, MULTIPLE, SPECIALISED
from gpuemu_triton.ir.program import HOPPER, Parameter, Program
from gpuemu_triton.signatures import DESCRIPTOR_FLAGS, TRITON, passed_arguments

# Below sm_90, Triton rewrites tensor descriptors to masked pointer accesses.
_CAPABILITY_WITHOUT_TMA = 80
_MAX_SCOPES = 32  # a class gives a new __dict__ each time, so cycles need a bound
# Specialisations with the same IR share what is lowered from it.
_shared_program = functools.lru_cache(maxsize=256)(Program)
# The front end calls ast.parse, which Python 3.11 cannot run in two threads at once.
FRONT_END = threading.RLock()


def compile_program(source: Any, target: Any, options: Any = None, *, stops: bool = False) -> Program:
    """Compile an `ASTSource` for a `GPUTarget`. Needs no GPU; what Triton rejects raises Triton's error.

    With `stops`, its breakpoints can be stopped at.
    """
    with FRONT_END, emitting("stops" if stops else "marks"):
        return _compile(source, target, options, is_cached=not stops)


def _compile(source: Any, target: Any, options: Any, *, is_cached: bool) -> Program:
    backend = make_backend(target)
    if options is None or isinstance(options, Mapping):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")
            options = backend.parse_options(dict(options or {}))
    # What divides an argument only guides code generation, and would make a new program of every other size.
    plain = copy.copy(source)
    plain.attrs = {}

    def compile_ttir() -> bytes:
        context, codegen = new_context(backend), backend.get_codegen_implementation(options)
        with _descriptors_checked() if target.arch >= HOPPER else nullcontext():
            module = plain.make_ir(target, options, codegen, backend.get_module_map(), context)
        return _generic_form(
            backend.make_ttir(module, {}, options, _CAPABILITY_WITHOUT_TMA), context
        ).encode()

    key = cache_key(plain, target, options) if is_cached else None
    text = (cached(f"{key} {descriptors.DEMANDS}", compile_ttir) if key else compile_ttir()).decode()
    parameters = tuple(_parameters(source))
    return _shared_program(
        source.name,
        text,
        parameters,
        TRITON,
        fuses=bool(options.enable_fp_fusion),
        capability=target.arch,
        flushes=bool(options.enable_reflect_ftz),
        specialised=frozenset(
            _specialised(source, parameters) if any(name in text for name in HINTS) else ()
        ),
    )


def _specialised(source: Any, parameters: Sequence[Parameter]) -> Iterator[int]:
    slot = 0
    for parameter in parameters:
        if dict(source.attrs.get(parameter.path, ())).get(MULTIPLE) == SPECIALISED:
            yield slot
        slot += parameter.slots


@contextmanager
def _descriptors_checked() -> Iterator[None]:
    """Descriptors become plain pointers here, which would hide what the hardware asks of them."""
    thread = threading.current_thread()

    def preceded(name: str, check: Callable[..., None]) -> Callable[..., Any]:
        original = getattr(TritonSemantic, name)
        signature = inspect.signature(original)

        def method(*args: Any, **kwargs: Any) -> Any:
            if threading.current_thread() is thread:
                check(*signature.bind(*args, **kwargs).args)
            return original(*args, **kwargs)

        return method

    checks: dict[str, Callable[..., None]] = {
        "make_tensor_descriptor": _check_layout,
        "descriptor_load": lambda s, tile, offsets, *_: _check_access(s, tile, list(offsets), stores=False),
        "descriptor_gather": lambda s, tile, _, column, *__: _check_access(s, tile, [column], stores=False),
        "validate_store_like": lambda s, tile, _, offsets: _check_access(s, tile, list(offsets), stores=True),
        "descriptor_scatter": lambda s, tile, _, __, column: _check_access(s, tile, [column], stores=True),
    }
    methods: dict[str, Any] = {name: preceded(name, each) for name, each in checks.items()}
    with mock.patch.multiple(TritonSemantic, **methods):
        yield


def _check_layout(semantic: Any, base: Any, shape: Any, strides: Any, *_: Any) -> None:
    if not base.dtype.is_ptr():
        return  # for Triton to refuse
    bits = _wide(semantic, base)
    for size, stride in zip(list(shape)[:-1], strides, strict=False):
        is_used = semantic.greater_than(_wide(semantic, size), _wide(semantic, 1))
        step = semantic.mul(_bytes(semantic, stride, base.dtype.element_ty), is_used, False)
        bits = semantic.or_(bits, step)
    _assert_aligned(semantic, bits, descriptors.MISALIGNED_LAYOUT)


def _check_access(semantic: Any, descriptor: Any, offsets: Sequence[Any], *, stores: bool) -> None:
    if not (offsets and isinstance(descriptor, tl.tensor_descriptor)):
        return
    least = [(size, 1, descriptors.EMPTY) for size in descriptor.shape]
    least += [(offset, 0, descriptors.NEGATIVE_STORE) for offset in offsets if stores]
    for number, bound, message in least:
        holds = semantic.greater_equal(_wide(semantic, number), _wide(semantic, bound))
        semantic.builder.create_assert(holds.handle, message)
    message = descriptors.MISALIGNED_STORE if stores else descriptors.MISALIGNED_LOAD
    _assert_aligned(semantic, _bytes(semantic, offsets[-1], descriptor.dtype), message)


def _wide(semantic: Any, number: Any) -> Any:
    return semantic.cast(semantic.to_tensor(number), tl.int64)


def _bytes(semantic: Any, count: Any, element: Any) -> Any:
    return semantic.mul(_wide(semantic, count), _wide(semantic, element.primitive_bitwidth // 8), False)


def _assert_aligned(semantic: Any, bits: Any, message: str) -> None:
    low, zero = _wide(semantic, descriptors.ALIGNMENT - 1), _wide(semantic, 0)
    semantic.builder.create_assert(semantic.equal(semantic.and_(bits, low), zero).handle, message)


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
    return Program(path.stem, _generic_form(ir.parse_mlir_module(str(path), context), context), (), TRITON)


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
    for name, path, type in passed_arguments(source):
        if type.startswith("tensordesc"):
            # The base, shape and strides, the flags, and then the shape and strides again.
            rank = type.partition("[")[2].partition("]")[0].count(",") + 1
            yield Parameter(name, path, 1 + 4 * rank + DESCRIPTOR_FLAGS)
        else:
            yield Parameter(name, path)
