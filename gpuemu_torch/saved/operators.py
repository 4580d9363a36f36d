"""What a saved graph may call. Everything on this list only computes: none opens a file or runs other code."""

from __future__ import annotations

import functools
import importlib
import inspect
import math
import operator
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from gpuemu_core.sdk.basics import UsageError

METHOD, ATTRIBUTE, OPERATOR, CUSTOM = "Tensor.", "attribute.", "ops.", "custom."

_NAMESPACES = ("aten", "prims", "inductor", "mkldnn", "mkl")
# Even a custom operator's name may not lead here.
_FORBIDDEN_NAMESPACES = re.compile(r".*(c10d|symm_mem|debug|profiler|gpuemu|export|prim$|static_runtime).*")
_FORBIDDEN = re.compile(
    r".*(file|save|load|print|warn|_test_|backward_pass|record_stream|pin_memory|storage|pointer|_ptr).*"
    r"|set_?|set_data|_?backward|manual_seed|seed|wait|_cufft.*"
)
_PYTHON = (
    "abs add and_ eq floordiv ge getitem gt iadd iand ifloordiv ilshift imod imul invert ior ipow irshift isub "
    "itruediv ixor le lshift lt matmul mod mul ne neg not_ or_ pos pow rshift setitem sub truediv xor"
)
# Those that no operator of the same name stands behind.
_FUNCTIONS = "tensor as_tensor sym_float sym_int sym_max sym_min sym_not sym_ite sym_sum unique norm"
_METHODS = (
    "bfloat16 bool byte char cpu cuda double float half int long short ndimension nelement new_tensor type"
)
_ATTRIBUTES = ("T", "mT", "H", "mH", "data", "real", "imag", "shape", "values", "indices", "ndim")
_HIGHER_ORDER = ("cond", "while_loop")


@functools.cache
def _name_of_operator(target: Any) -> str | None:
    name = str(target)
    prefix = OPERATOR if name.partition(".")[0] in _NAMESPACES else CUSTOM
    return prefix + name if _operator(prefix, name) is target else None


def name_of(target: Any) -> str | None:
    """Of a function. `CUSTOM` starts that of an operator which the program registered."""
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return _name_of_operator(target)
    return _names().get(id(target))


def target_of(name: str) -> Any:
    """A function, or the name of a method or an attribute. Raises UsageError for what is not on the list."""
    prefix, rest = name[: name.find(".") + 1], name.partition(".")[2]
    if rest.startswith(("prims.", "inductor.")):
        importlib.import_module("torch._inductor.lowering")  # which adds some of its own
    if prefix == METHOD:
        found = rest if _is_method(rest) else None
    elif prefix == ATTRIBUTE:
        found = rest if rest in _ATTRIBUTES else None
    else:
        found = _operator(prefix, rest) if prefix in (OPERATOR, CUSTOM) else _functions().get(name)
    if found is None:
        raise UsageError(f"a saved graph may not call {name}, or this version of torch does not have it")
    return found


def is_listed(name: str) -> bool:
    try:
        return target_of(name) is not None
    except UsageError:
        return False


def _operator(prefix: str, name: str) -> Any:
    namespace, _, rest = name.partition(".")
    packet, _, overload = rest.partition(".")
    if prefix == CUSTOM:
        is_allowed = namespace not in _NAMESPACES and not _FORBIDDEN_NAMESPACES.fullmatch(namespace)
    else:
        is_allowed = namespace in _NAMESPACES and not _FORBIDDEN.fullmatch(packet)
    if not is_allowed or not (schemas := torch._C._jit_get_schemas_for_operator(f"{namespace}::{packet}")):
        return None
    # TorchScript's own builtins are not the dispatcher's.
    overloads = [schema.overload_name or "default" for schema in schemas if _is_dispatched(schema)]
    if not overloads or (overload and overload not in overloads):
        return None
    found = getattr(getattr(torch.ops, namespace), packet)
    return getattr(found, overload) if overload else found


def _is_dispatched(schema: Any) -> bool:
    return bool(torch._C._dispatch_has_kernel(".".join(filter(None, (schema.name, schema.overload_name)))))


def _is_method(name: str) -> bool:
    is_known = name in _METHODS.split() or _operator(OPERATOR, f"aten.{name}") is not None
    return is_known and callable(getattr(torch.Tensor, name, None))


@functools.cache
def _functions() -> Mapping[str, Any]:
    return dict(_listed())


@functools.cache
def _names() -> Mapping[int, str]:
    return {id(function): name for name, function in reversed(list(_functions().items()))}


def _listed() -> Iterator[tuple[str, Any]]:
    for name in _PYTHON.split():
        yield f"operator.{name}", getattr(operator, name)
    for name in ("sqrt", "floor", "ceil", "trunc"):
        yield f"math.{name}", getattr(math, name)
    for name in _HIGHER_ORDER:
        yield f"torch.ops.higher_order.{name}", getattr(torch.ops.higher_order, name)
    for path, prefix in (
        ("", ""),
        ("linalg", "linalg_"),
        ("special", "special_"),
        ("fft", "fft_"),
        ("_C._nn", ""),
    ):
        module = operator.attrgetter(path)(torch) if path else torch
        for name, member in list(vars(module).items()):
            is_known = not path and name in _FUNCTIONS.split()
            if inspect.isroutine(member) and (is_known or _operator(OPERATOR, f"aten.{prefix}{name}")):
                yield ".".join(filter(None, ("torch", path, name))), member
    for name, member in list(vars(torch.nn.functional).items()):
        is_own = getattr(member, "__module__", None) == "torch.nn.functional"
        if inspect.isroutine(member) and is_own and not name.startswith("_"):
            yield f"torch.nn.functional.{name}", member
