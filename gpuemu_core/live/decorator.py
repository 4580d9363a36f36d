"""`@gpuemu.validate` and `gpuemu.flush`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, TypeVar, overload

from gpuemu_core.base.errors import NO_SCHEMA, UsageError
from gpuemu_core.base.imports import when_imported
from gpuemu_core.live import config, frameworks, mapping, metrics
from gpuemu_core.live.checks import entry_point
from gpuemu_core.live.contracts import (
    Request,
    builtin_named_like,
    contract_for,
    entry_of,
    is_launched,
    name_of,
    op_from_calls,
    receiver_names,
)
from gpuemu_core.live.op_calls import OpContract
from gpuemu_core.live.proxy import proxy_for
from gpuemu_core.live.seen_shapes import SEEN
from gpuemu_core.live.site import LiveSite
from gpuemu_core.live.tallies import TALLIES
from gpuemu_core.live.worker import WORKER
from gpuemu_core.live.wrapper import is_wrapper, original
from gpuemu_core.model.op import Op, PerDtype
from gpuemu_core.model.registration import ATTRIBUTE, Registration, Unsaved
from gpuemu_core.ops import resolve_op
from gpuemu_core.plugin.live import Function

F = TypeVar("F", bound=Callable[..., Any])
_CHECKED = "__gpuemu_checked__"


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
    arguments: str = "",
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
    arguments: str = "",
) -> Any:
    """Check a kernel on its first call, on each new class of arguments, and on a sample of the rest.

    `op` is a built-in's name, an Op, or a signature for `reference`. With neither, the kernel is checked
    against the built-in of its own name or, if it is compiled, against itself run eagerly in float64.
    `arguments` says which argument is which, as in "x=hidden, w=module.weight, result=result[0]".
    """
    if reference is not None and not callable(reference):
        raise UsageError(f"reference= takes a function, not {type(reference).__name__}")
    try:
        rate = None if sample_rate is None else config.parse_share(sample_rate)
    except UsageError as error:
        raise UsageError(f"bad sample_rate {sample_rate!r}: {error}") from None
    if not isinstance(arguments, str):
        raise UsageError(f'arguments= takes text such as "x=hidden", not {type(arguments).__name__}')
    request = Request(None, reference, config.parse_mode(mode), rate, atol, rtol, precision, name, arguments)
    if op is None or isinstance(op, Op | str):
        return functools.partial(decorate, request=request, op=op)
    return decorate(op, request)


def flush(timeout: float | None = None) -> bool:
    """Wait for the checks that are queued. False if `timeout` seconds were not enough."""
    for adapter in frameworks.adapters() if TALLIES else ():
        adapter.drain()
    done = WORKER.flush(timeout)
    SEEN.write()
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
    if request.kind is not None and is_checked(kernel):  # What a user named wins over a preset.
        return kernel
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
    if not is_launched(kernel):
        site.receiver_names = receiver_names(site.contract)
    site.start()
    wrapped = (adapter.wrap(kernel, site) for adapter in frameworks.adapters())
    site.public = next((each for each in wrapped if each is not None), None)
    site.public = _wrap(kernel, site) if site.public is None else site.public
    if not (isinstance(kernel, type) or is_launched(kernel) or hasattr(kernel, "forward")):
        with contextlib.suppress(AttributeError, TypeError):
            setattr(site.public, _CHECKED, True)
    return _register(site.public, lambda: _op_to_fuzz(kernel, request, site.signatures))


def is_checked(kernel: Any) -> bool:
    """Whether a decorator, a named watch or a preset has it already."""
    if isinstance(kernel, type):
        kernel = inspect.getattr_static(kernel, entry_point(kernel), None)
    elif is_launched(kernel):
        return "run" in vars(kernel) or (is_launched(getattr(kernel, "fn", None)) and is_checked(kernel.fn))
    parts = kernel, *(getattr(kernel, name, None) for name in ("__func__", "forward"))
    return any(getattr(part, _CHECKED, None) is True or is_wrapper(part) for part in parts)


def _with_op(kernel: Any, request: Request, op: Op | str | None) -> Request:
    twin = frameworks.eager_twin(kernel) if op is not None or request.arguments else None
    if op is None and not request.arguments:
        return request
    entry, items = entry_of(twin[0] if twin else kernel), request.arguments
    if op is None:
        if request.reference is None:
            raise UsageError("arguments= needs an op or a reference to give them to")
        return _with_sources(kernel, request, mapping.for_reference(request.reference, items, entry))
    if isinstance(op, str) and ("->" in op or "→" in op):
        reference = request.reference or (twin[0] if twin else None)
        op = Op(op, reference, name=request.name or name_of(kernel))
    else:
        op, own = mapping.split_call(op) if isinstance(op, str) else (op, "")
        op, items = resolve_op(op), ", ".join(filter(None, [own.strip().removesuffix(","), items]))
        if request.reference is not None:
            raise UsageError(f"{op.name} has a reference of its own; pass the op or reference=, not both")
    op, sources = mapping.for_op(op, items, entry)
    return _with_sources(kernel, replace(request, op=request.adjust(op), reference=None), sources)


def _with_sources(kernel: Any, request: Request, sources: Mapping[str, mapping.Source]) -> Request:
    for name, source in sources.items() if is_launched(kernel) else ():
        if source.text not in kernel.arg_names:
            raise UsageError(f"{name}={source.text}: a Triton kernel's arguments can only be renamed")
    return replace(request, sources=sources, op_target="") if sources else request


def _op_to_fuzz(kernel: Any, request: Request, signatures: Collection[str]) -> Op:
    name = request.name or name_of(kernel)
    if is_launched(kernel):
        raise UsageError(f"{name} has {NO_SCHEMA}: decorate the Python function that launches it")
    if request.sources:
        raise UsageError(
            f"{name} has {NO_SCHEMA}, as its arguments are mapped: name a function that calls it"
        )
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
            setattr(kernel, method, staticmethod(site.checked(original(found.__func__))))
        elif inspect.isfunction(found):
            setattr(kernel, method, site.checked(original(found)))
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
