"""The function that stands in for a kernel.

It is written out for each kernel, as dataclasses writes `__init__`: packing `*args` and looping over them
would double the cost of a call, and torch.compile keeps one cache for all functions that share their code.
"""

from __future__ import annotations

import inspect
import linecache
import types
import weakref
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from gpuemu_core.live.keys import KEYS, key_of
from gpuemu_core.plugin.live import Function

KeyOf = Callable[[Sequence[Any], Mapping[str, Any]], Hashable]

_TEMPLATE = """\
{async_}def checked({parameters}):
    if {can_compile} _gpuemu_compiling():
        return _gpuemu_compiled(_gpuemu_site, _gpuemu_function, {args}, {kwargs})
    _gpuemu_sampler = _gpuemu_site.sampler
    try:
        _gpuemu_quiet = _gpuemu_next(_gpuemu_sampler.counter) < _gpuemu_sampler.due_at
        _gpuemu_key = {key}
        _gpuemu_quiet = _gpuemu_key in _gpuemu_sampler.seen and _gpuemu_quiet
    except Exception:
        _gpuemu_quiet, _gpuemu_key = False, None
    if _gpuemu_quiet:
        return {await_}_gpuemu_function({call})
    return {await_}_gpuemu_site.{slow}(_gpuemu_function, _gpuemu_key, {args}, {kwargs})
"""
_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS

_wrappers: weakref.WeakSet[types.FunctionType] = weakref.WeakSet()
_compiler: dict[str, Any] = {"_gpuemu_compiling": bool}


def join_compiler(is_compiling: Callable[[], bool], call: Callable[..., Any]) -> None:
    """For a compiler that traces bytecode: while it does, wrappers run `call(site, function, args, kwargs)`."""
    _compiler.update(_gpuemu_compiling=is_compiling, _gpuemu_compiled=call)
    for wrapper in list(_wrappers):
        wrapper.__globals__.update(_compiler)


def is_wrapper(function: Any) -> bool:
    function = function.__func__ if isinstance(function, types.MethodType) else function
    return type(function) is types.FunctionType and function in _wrappers


def original(function: Any) -> Any:
    """The kernel inside one of these wrappers; anything else as it is."""
    while isinstance(function, types.FunctionType) and function in _wrappers:
        function = function.__globals__["_gpuemu_function"]
    return function


def write_wrapper(function: Function, site: object, key: KeyOf | None) -> Function:
    is_plain = isinstance(function, types.FunctionType) and not function.__code__.co_flags & _VARIADIC
    is_async = inspect.iscoroutinefunction(function)
    source = _TEMPLATE.format(
        async_="async " * is_async,
        await_="await " * is_async,
        slow="call_async" if is_async else "call",
        can_compile="False and" * is_async,
        **(_spelled_out(function.__code__) if is_plain and key is None else _ANY_ARGUMENTS),
    )
    parts = {"function": function, "site": site, "key_of": key or key_of, "keys": KEYS}
    parts |= {"type": type, "next": next}
    scope: dict[str, Any] = {f"_gpuemu_{name}": value for name, value in parts.items()} | _compiler
    # TorchScript reads a method's source through the wrapper, and looks its modules up here.
    outer = dict(getattr(function, "__globals__", {}))
    scope |= {name: value for name, value in outer.items() if type(value) is types.ModuleType}
    # Tracebacks can then show it. torch 2.11 also compiles all functions that have no source through one frame.
    filename = f"<gpuemu.validate {zlib.crc32(source.encode()):08x}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    exec(compile(source, filename, "exec"), scope)
    wrapper: types.FunctionType = scope["checked"]
    if is_plain and key is None:
        wrapper.__defaults__, wrapper.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    for name in ("__module__", "__name__", "__qualname__", "__doc__", "__annotations__"):
        if isinstance(value := getattr(function, name, None), str | dict):
            setattr(wrapper, name, value)
    # A TypeError about the arguments, a traceback and a profile then name the kernel.
    wrapper.__code__ = wrapper.__code__.replace(co_name=wrapper.__name__, co_qualname=wrapper.__qualname__)
    if isinstance(function, types.FunctionType):
        # Dynamo's marks would make it trace straight past the wrapper.
        vars(wrapper).update({k: v for k, v in vars(function).items() if not k.startswith("_torchdynamo")})
    # TorchScript compiles source, and asks by this name for something that has some.
    vars(wrapper).update(__wrapped__=function, __prepare_scriptable__=lambda: function)
    _wrappers.add(wrapper)
    return wrapper


_ANY_ARGUMENTS = {
    "parameters": "*args, **kwargs",
    "call": "*args, **kwargs",
    "args": "args",
    "kwargs": "kwargs",
    "key": "_gpuemu_key_of(args, kwargs)",
}


def _spelled_out(code: types.CodeType) -> dict[str, str]:
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    positional, keywords = list(names[: code.co_argcount]), list(names[code.co_argcount :])
    parameters = positional + ["*"] * bool(keywords) + keywords
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    keys = [f"_gpuemu_keys[_gpuemu_type({name})]({name})" for name in names]
    return {
        "parameters": ", ".join(parameters),
        "call": ", ".join(positional + [f"{name}={name}" for name in keywords]),
        "args": f"({''.join(f'{name}, ' for name in positional)})",
        "kwargs": f"{{{', '.join(f'{name!r}: {name}' for name in keywords)}}}",
        "key": f"({''.join(f'{key}, ' for key in keys)})",
    }
