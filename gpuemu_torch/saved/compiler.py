"""What a program has told Inductor, or put into it: as data, and in force again."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from gpuemu_core.sdk.basics import UsageError
from gpuemu_core.sdk.saving import Describes, data
from gpuemu_torch.saved import operators

_PASS = re.compile(r"\w*custom\w*_pass")
_WORDS = re.compile(r".*inject_\w+_bug\w*|max_autotune_\w+_(backends|search_space)|mixed_mm_choice")
# These change no result, or belong to one machine. A replay makes a single call, so it needs no CUDA graph.
_INCIDENTAL = re.compile(
    r".*(path|dir|trace|debug|log|dump|sav|cach|remote|profil|aot_|sleep|thread|worker|cudagraph|store_).*"
)

_GENERATORS = (("cpp", "CppOverrides"), ("cpp", "CppVecOverrides"), ("triton", "TritonOverrides"))


def options_now(patches: Mapping[str, Any]) -> dict[str, Any]:
    """Inductor's settings that are not its defaults. Each thread has its own, so call this where it compiles."""
    from torch._inductor import config

    entries = {name: entry for name, entry in config._config.items() if not getattr(entry, "alias", None)}
    now = {name: getattr(config, name) for name in entries if not _is_incidental(name)}
    return {name: value for name, value in now.items() if value != entries[name].default} | dict(patches)


def own_backend(backend: Any) -> Any:
    """The program's own, out of Dynamo's wrappers. None for one of torch's."""
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    own = getattr(backend, "compiler_fn", None)
    return None if own is None or _is_ours(own) else own


def saved_compiler(
    function: data.Value, options: Mapping[str, Any], describer: Describes, own: Any = None, **more: Any
) -> data.Compiled:
    """`own` is a backend of the program's. If it has no name, Inductor takes its place."""
    kept: dict[str, data.Value] = {}
    lacks = []
    if own is not None:
        more["backend"] = describer.name_of(own)
        lacks += ["its backend"] * (more["backend"] is None)
    for name, value in options.items():
        if _PASS.fullmatch(name) and value is not None:
            if (described := _code(value, describer)) is None:
                lacks.append(f"the pass given as {name}")
            else:
                kept[name] = described
        elif _is_plain(name, value):
            kept[name] = value
    lowerings: dict[str, data.Value] = {}
    for op, lowering in _foreign("torch._inductor.lowering", "lowerings"):
        name = operators.name_of(op) or ""
        if name and (named := describer.name_of(inspect.unwrap(lowering)) or describer.name_of(lowering)):
            lowerings[name] = named
        elif name and not name.startswith(operators.CUSTOM):
            lacks.append(f"the lowering of {'.'.join(str(op).split('.')[:2])}")
    if any(_foreign("torch._inductor.decomposition", "decompositions")):
        lacks.append("a decomposition")
    for module, kind in _GENERATORS:
        members = getattr(
            getattr(sys.modules.get(f"torch._inductor.codegen.{module}"), kind, None), "__dict__", {}
        )
        functions = {name: getattr(each, "__func__", each) for name, each in members.items()}
        lacks += [
            f"{kind}.{n}" for n, each in functions.items() if inspect.isfunction(each) and not _is_ours(each)
        ]
    return data.Compiled("torch", function, kept, lowerings=lowerings, lacks=sorted(set(lacks)), **more)


def compiled_as(kernel: Any, source: Any, describer: Describes, path: str) -> data.Compiled:
    """For what torch.compile returned. One that has a name brings its own options when it is loaded."""
    if inspect.isfunction(kernel) and (named := describer.name_of(kernel)):
        return saved_compiler(named, options_now({}), describer, is_compiled=True)
    entry = vars(kernel).get("_compiled_call_impl") or kernel
    backend = inspect.getclosurevars(entry.get_compiler_config).nonlocals["self"].callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    more: dict[str, Any] = {"dynamic": bool(getattr(backend, "dynamic", False))}
    options = getattr(backend, "config", None) or getattr(backend, "kwargs", {}).get("options") or {}
    if (own := own_backend(backend)) is not None:
        more["backend"] = describer.describe(own)
    return saved_compiler(describer.describe(source, path), options_now(options), describer, **more)


def compiled(value: data.Compiled, function: Any, build: Callable[[data.Value], Any]) -> Any:
    """In a process of gpuemu's own, whose settings it changes."""
    from torch._inductor import config, lowering

    for name, setting in checked_options(value).items():
        setattr(config, name, build(setting))
    for name, named in value.lowerings.items():
        op, own = operators.target_of(name), build(named)
        if inspect.unwrap(lowering.lowerings.get(op, abs)) is not own:  # Importing it may have done this.
            lowering.lowerings[op] = own
    if value.is_compiled:
        return function
    backend = "inductor" if value.backend is None else build(value.backend)
    is_whole = isinstance(value.function, data.Graph)
    return torch.compile(function, backend=backend, dynamic=value.dynamic, fullgraph=is_whole)


def checked_options(value: data.Compiled) -> dict[str, data.Value]:
    """Those that this version of torch has."""
    from torch._inductor import config

    for name, setting in value.options.items():
        is_code = _PASS.fullmatch(name) and isinstance(setting, data.Named | data.Instance | data.Bound)
        if not (is_code or _is_plain(name, setting)):
            raise UsageError(f"a record may not set Inductor's {name}")
    return {name: setting for name, setting in value.options.items() if name in config._config}


def _is_incidental(name: str) -> bool:
    return bool(_INCIDENTAL.fullmatch(name)) and not (_WORDS.fullmatch(name) or "epilog" in name)


def _is_plain(name: str, value: Any) -> bool:
    is_word = type(value) is str and _WORDS.fullmatch(name) and re.fullmatch(r"[\w,]{1,64}", value)
    return not _is_incidental(name) and bool(is_word or type(value) in (bool, int))


def _code(value: Any, describer: Describes) -> data.Value:
    described = describer.describe(value)
    is_whole = not any(data.find(data.Missing, described)) and not any(data.find(data.Array, described))
    return described if is_whole and isinstance(described, data.Named | data.Instance | data.Bound) else None


def _foreign(module: str, table: str) -> Iterator[tuple[Any, Any]]:
    for op, function in list(getattr(sys.modules.get(module), table, {}).items()):
        if not _is_ours(function):
            yield op, function


def _is_ours(function: Any) -> bool:
    """By where its code is, since `functools.wraps` copies a module's name."""
    while hasattr(function, "func") or (hasattr(function, "__wrapped__") and _is_in_torch(function)):
        function = getattr(function, "func", None) or function.__wrapped__
    return _is_in_torch(function)


def _is_in_torch(function: Any) -> bool:
    home = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
    return bool(re.match(r"torch\b|gpuemu|builtins|functools", home))
