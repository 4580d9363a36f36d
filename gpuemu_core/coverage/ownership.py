"""Whose code a frame runs, and beneath which frames nothing is recorded."""

from __future__ import annotations

import functools
import inspect
import re
import sys
import types
from collections.abc import Mapping
from types import CodeType, FrameType
from typing import Any, Literal

from gpuemu_core.base.libraries import is_library
from gpuemu_core.coverage.objects import plain_attribute

Role = Literal[
    "own",  # the kernel's
    "library",  # It may call the kernel's code back.
    "opaque",  # It never does, or only when a cache misses, which depends on what the process ran before.
    "operator",  # a torch mode's handler, which is one of those two by the operator that it handles
    "launch",  # Triton's, with a kernel's arguments
    "debugger",
]

_OPAQUE = re.compile(
    r"(importlib|_frozen_importlib\w*|logging|warnings|gpuemu_(ptx|cuda)|gpuemu_core\.coverage"
    r"|gpuemu_triton(?!\.runtime\.(autotune|attachment)$)|gpuemu_jax\.(grid|interpreter)"
    r"|torch\.(_inductor|fx|export|jit)|torch\._dynamo(?!\.(eval_frame|external_utils|decorators)$)"
    r"|triton(?!\.runtime\.(jit|autotuner)$)"
    r"|jax\._src\.(pjit|dispatch|numpy|nn|lax|pallas|ad_checkpoint)"
    r"|tensorflow\.python\.(eager\.polymorphic_function|autograph|util\.dispatch|ops\.gen_\w+)"
    r")(\.|$)"
)
_MORE_LIBRARIES = frozenset({"flax", "optree", "sympy", "absl", "wrapt", "typing_extensions", "llvmlite"})
_FRAMEWORKS = frozenset({"torch", "triton", "jax", "tensorflow"})
_DEBUGGERS = re.compile(r"(pdb|bdb|ipdb|pudb|debugpy|_?pydev\w*)(\.|$)")
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_GENERATED = re.compile(r"^<(?!ipython|doctest)|__autograph_generated_file")
_DIRECT_LAUNCH = re.compile(r"\w+Kernel\.__getitem__\.<locals>\.")  # of a compiled kernel that a library kept
_MEMOISING = re.compile(r"_lru_cache_wrapper|PjitFunction|(Polymorphic)?Function")
_NATIVE = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.MethodWrapperType,
    types.WrapperDescriptorType,
)
_MOST_CODES = 50_000
_MOST_WRAPPERS = 8

_roles: dict[int, tuple[Role, CodeType]] = {}  # It holds each code, so that no other takes its id.


def role_of(frame: FrameType) -> Role:
    code = frame.f_code
    if (known := _roles.get(id(code))) is None:
        if len(_roles) > _MOST_CODES:
            _roles.clear()
        known = _roles[id(code)] = _role(code, frame.f_globals), code
    if known[0] == "operator":
        return "opaque" if _is_torchs_own(frame.f_locals.get("func")) else "library"
    return known[0]


def is_own(function: Any) -> bool:
    return type(function) is types.FunctionType and _is_own(function.__code__, function.__globals__)


def triton_source(kernel: Any) -> types.FunctionType | None:
    """The function that `@triton.jit` was put on."""
    if not any(kind.__name__ == "JITFunction" for kind in type(kernel).__mro__):
        return None
    function = vars(kernel).get("fn")
    return function if is_own(function) else None


def memoised_source(wrapper: Any) -> types.FunctionType | None:
    """The function behind `lru_cache`, `jax.jit`, `tf.function` or `torch.compile`, which seldom run it."""
    is_memoised = False
    for _ in range(_MOST_WRAPPERS):
        kind = type(wrapper)
        if kind is types.FunctionType:
            if is_own(wrapper) and "__wrapped__" not in vars(wrapper):
                return wrapper if is_memoised else None
            is_memoised |= "_torchdynamo_orig_callable" in vars(wrapper) and is_compiled(wrapper.__code__)
        elif not _MEMOISING.fullmatch(kind.__name__) or not is_library(str(kind.__module__)):
            return None
        is_memoised |= kind is not types.FunctionType
        wrapper = getattr(wrapper, "__wrapped__", None)
    return None


def is_compiled(code: CodeType) -> bool:
    """Whether Dynamo looks at every frame beneath this one."""
    return code.co_name == "compile_wrapper" and code.co_filename.endswith("eval_frame.py")


def _role(code: CodeType, namespace: Mapping[str, Any]) -> Role:
    module = str(namespace.get("__name__"))
    if _DEBUGGERS.match(module):
        return "debugger"
    if code.co_name == "<module>" or is_compiled(code):
        return "opaque"
    if _is_own(code, namespace):
        return "own"
    # A generator's frame outlives each of its turns.
    if code.co_flags & inspect.CO_GENERATOR:
        return "library"
    if "triton" in module and _DIRECT_LAUNCH.match(code.co_qualname):
        return "launch"
    if module == "triton.runtime.jit" and code.co_name != "<lambda>":
        return "launch" if code.co_name == "run" else "opaque"
    if module.startswith("gpuemu") and code.co_name in ("__torch_function__", "__torch_dispatch__"):
        return "operator"
    return "opaque" if _OPAQUE.match(module) and not module.startswith("jax.experimental") else "library"


def _is_own(code: CodeType, namespace: Mapping[str, Any]) -> bool:
    module = str(namespace.get("__name__"))
    package = module.partition(".")[0]
    if is_library(module) or package in _MORE_LIBRARIES or _GENERATED.search(code.co_filename):
        return False
    if not _INSTALLED.search(code.co_filename):
        return True
    return _imports(namespace, _FRAMEWORKS | {"numpy"}) or _is_built_on_a_framework(package)


@functools.cache
def _is_built_on_a_framework(package: str) -> bool:
    """Of what is installed, only such a package holds kernels."""
    modules = [each for name, each in list(sys.modules.items()) if name.partition(".")[0] == package]
    return any(_imports(vars(each), _FRAMEWORKS) for each in modules if type(each) is types.ModuleType)


def _imports(namespace: Mapping[str, Any], packages: frozenset[str]) -> bool:
    modules = [each for each in list(namespace.values()) if issubclass(type(each), types.ModuleType)]
    return any(str(plain_attribute(each, "__name__")).partition(".")[0] in packages for each in modules)


def _is_torchs_own(operator: Any) -> bool:
    """As against a custom operator, or a function of Python such as `backward`."""
    kind = type(operator)
    return kind in _NATIVE or (kind.__name__ == "OpOverload" and operator.namespace == "aten")
