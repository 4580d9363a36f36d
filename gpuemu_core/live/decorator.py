"""`@gpuemu.validate` and `gpuemu.flush`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, TypeVar, overload

from gpuemu_core.base.errors import NO_SCHEMA, UsageError
from gpuemu_core.base.imports import when_imported
from gpuemu_core.live import config, frameworks, metrics
from gpuemu_core.live.checks import entry_point
from gpuemu_core.live.contracts import (
    Request,
    builtin_named_like,
    contract_for,
    name_of,
    op_from_calls,
    receiver_names,
)
from gpuemu_core.live.op_calls import OpContract
from gpuemu_core.live.proxy import proxy_for
from gpuemu_core.live.site import LiveSite
from gpuemu_core.live.tallies import TALLIES
from gpuemu_core.live.worker import WORKER
from gpuemu_core.model.op import Op, PerDtype
from gpuemu_core.model.registration import ATTRIBUTE, Registration, Unsaved
from gpuemu_core.ops import resolve_op
from gpuemu_core.plugin.live import Function

F = TypeVar("F", bound=Callable[..., Any])


@overload
def validate(op: F, /) -> F: ...


@overload
def validate(
    op: Op | str | None = None,
    *,
    reference: Function | None = None,
    mode: str = "warn",
    sample_rate: float | None = None,
    atol: PerDtype = None,
    rtol: PerDtype = None,
    precision: object = None,
    name: str | None = None,
) -> Callable[[F], F]: ...


def validate(
    op: Any = None,
    *,
    reference: Function | None = None,
    mode: str = "warn",
    sample_rate: float | None = None,
    atol: PerDtype = None,
    rtol: PerDtype = None,
    precision: object = None,
    name: str | None = None,
) -> Any:
    """Check a kernel on its first call, on each new class of arguments, and on a sample of the rest.

    `op` is a built-in's name, an Op, or a signature for `reference`. With neither, the kernel is checked
    against the built-in of its own name or, if it is compiled, against itself run eagerly in float64.
    """
    if reference is not None and not callable(reference):
        raise UsageError(f"reference= takes a function, not {type(reference).__name__}")
    try:
        rate = None if sample_rate is None else config.parse_share(sample_rate)
    except UsageError as error:
        raise UsageError(f"bad sample_rate {sample_rate!r}: {error}") from None
    request = Request(None, reference, config.parse_mode(mode), rate, atol, rtol, precision, name)
    if op is None or isinstance(op, Op | str):
        return functools.partial(decorate, request=request, op=op)
    return decorate(op, request)


def flush(timeout: float | None = None) -> bool:
    """Wait for the checks that are queued. False if `timeout` seconds were not enough."""
    for adapter in frameworks.adapters() if TALLIES else ():
        adapter.drain()
    done = WORKER.flush(timeout)
    metrics.publish()
    return done


def decorate(kernel: Any, request: Request, op: Op | str | None = None) -> Any:
    if isinstance(kernel, staticmethod | classmethod):
        return type(kernel)(decorate(kernel.__func__, request, op))
    if not callable(kernel) and not hasattr(kernel, "run"):
        raise UsageError(
            f"@gpuemu.validate takes a built-in's name, an Op or a kernel, not {type(kernel).__name__}"
        )
    if inspect.isgeneratorfunction(kernel) or inspect.isasyncgenfunction(kernel):
        raise UsageError(f"{kernel.__name__} is a generator; decorate the function that computes each item")
    settings = config.current()
    if settings.mode == "off" or (settings.mode is None and request.mode == "off"):
        if settings.mode is None:  # A library's author should hear of a slip before its users do.
            _with_op(kernel, request, op)
        return _register(kernel, lambda: _op_to_fuzz(kernel, _with_op(kernel, request, op), ()))
    request = _with_op(kernel, request, op)
    _wait_for_compilers()
    is_module = inspect.ismethod(getattr(kernel, "forward", None)) and not isinstance(kernel, type)
    if is_module and frameworks.eager_twin(kernel) is None:
        # Bound like this, it follows the module through copy.deepcopy.
        method, named = kernel.forward, replace(request, name=request.name or name_of(kernel))
        vars(kernel)["forward"] = types.MethodType(decorate(method.__func__, named), method.__self__)
        return kernel
    site = LiveSite(kernel, request)
    if not _is_launched(kernel):
        site.receiver_names = receiver_names(site.contract)
    site.start()
    wrapped = (adapter.wrap(kernel, site) for adapter in frameworks.adapters())
    site.public = next((each for each in wrapped if each is not None), None)
    site.public = _wrap(kernel, site) if site.public is None else site.public
    return _register(site.public, lambda: _op_to_fuzz(kernel, request, site.signatures))


def _is_launched(kernel: Any) -> bool:
    """A Triton kernel, which is not called as a function is."""
    return hasattr(kernel, "arg_names")


def _with_op(kernel: Any, request: Request, op: Op | str | None) -> Request:
    if op is None:
        return request
    if isinstance(op, str) and ("->" in op or "→" in op):
        twin = frameworks.eager_twin(kernel)
        reference = request.reference or (twin[0] if twin else None)
        op = Op(op, reference, name=request.name or name_of(kernel))
    elif request.reference is not None:
        raise UsageError(
            f"{resolve_op(op).name} has a reference of its own; pass the op or reference=, not both"
        )
    return replace(request, op=request.adjust(resolve_op(op)), reference=None)


def _op_to_fuzz(kernel: Any, request: Request, signatures: Collection[str]) -> Op:
    name = request.name or name_of(kernel)
    if _is_launched(kernel):
        raise UsageError(f"{name} has {NO_SCHEMA}: decorate the Python function that launches it")
    if request.op is not None:
        return request.op
    contract = contract_for(kernel, request, name)
    if isinstance(contract, OpContract):
        return contract.op
    WORKER.flush()
    try:
        return op_from_calls(contract, signatures)
    except UsageError:
        if contract.twin_of is None or (op := builtin_named_like(name)) is None:
            raise
        return request.adjust(op)


def _register(kernel: Any, op: Callable[[], Op]) -> Any:
    # Native functions and bound methods take no attributes; `gpuemu fuzz` then needs --op.
    with contextlib.suppress(AttributeError, TypeError):
        is_code = inspect.isroutine(kernel) or isinstance(kernel, type)
        setattr(kernel, ATTRIBUTE, Registration(op) if is_code else Unsaved(op))
    return kernel


def _wrap(kernel: Any, site: LiveSite) -> Any:
    if isinstance(kernel, type):
        method = entry_point(kernel)
        found = inspect.getattr_static(kernel, method)
        if isinstance(found, staticmethod):
            setattr(kernel, method, staticmethod(site.checked(found.__func__)))
        elif inspect.isfunction(found):
            setattr(kernel, method, site.checked(found))
        else:
            raise UsageError(f"{kernel.__name__} has no forward, call or __call__ method to check")
        return kernel
    is_function = isinstance(
        kernel, types.FunctionType | types.BuiltinFunctionType | types.MethodType | functools.partial
    )
    return site.checked(kernel) if is_function else proxy_for(kernel, site)


@functools.cache
def _wait_for_compilers() -> None:
    """torch.compile reads a wrapper's bytecode, so its adapter must be there before the first call."""
    if "torch" not in sys.modules:
        when_imported("torch", lambda _: frameworks.adapters())
