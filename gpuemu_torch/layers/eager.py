"""Seeing the calls of known layers outside torch.compile.

`nn.Module.__call__` runs `_compiled_call_impl` if there is one. Set on a class, it goes round the hooks and
whatever `forward` is now, is neither pickled nor copied, and is not among what Dynamo guards on.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch.compiler import is_dynamo_compiling

from gpuemu_core.sdk.kernels import SUSPENDED, Unchecked
from gpuemu_core.sdk.live import frameworks
from gpuemu_torch.layers import known, questions
from gpuemu_torch.layers.calls import CACHE, Call, is_cache, kept, leaves
from gpuemu_torch.layers.known import LAYERS, Kind, Layer
from gpuemu_torch.layers.site import precision_now

_is_jit_tracing = torch._C._get_tracing_state


class _Thread(threading.local):
    depth = 0  # of the checked calls under way


_thread = _Thread()


def uncompiled(function: Any, *, callees: bool = True) -> Any:
    """After a graph break, Dynamo compiles each function that the program calls."""
    actions = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(actions.SKIP, actions.SKIP if callees else actions.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def intercept(kind: Any) -> None:
    if getattr(kind, "_compiled_call_impl", None) is None:
        compile_in_place = kind.compile

        @functools.wraps(compile_in_place)
        def compile(self: Any, *args: Any, **kwargs: Any) -> None:
            compile_in_place(self, *args, **kwargs)
            go_round_compiled(self)

        kind._compiled_call_impl, kind.compile = _calling(), compile


def go_round_compiled(module: Any) -> None:
    """`module.compile()` gives the instance a `_compiled_call_impl` of its own, which hides the class's."""
    compiled = vars(module).get("_compiled_call_impl")
    if inspect.isfunction(compiled) and LAYERS.get(id(module)) is not None:
        module._compiled_call_impl = types.MethodType(_calling(compiled), module)


def _calling(compiled: Any = None) -> Any:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        run = self._call_impl if compiled is None else compiled
        if is_dynamo_compiling():
            return run(*args, **kwargs)
        layer = LAYERS.get(id(self))
        if layer is not None and layer.rest.is_on and not _thread.depth:
            next(layer.site.sampler.counter)
            return run(*args, **kwargs)
        if (seen := _begin(self, args, kwargs)) is None:
            return run(*args, **kwargs)
        try:
            result = run(*args, **kwargs)
        finally:
            seen.stop()
        seen.finish(result)
        return result

    return uncompiled(call, callees=False)


@uncompiled
def _begin(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Seen | None:
    layer = LAYERS.get(id(module))
    if layer is None and (id(module) in LAYERS or (layer := known.adopt(module, callers)) is None):
        return None
    first = args[0] if args else next(iter(kwargs.values()), None)
    if (type(first) is not torch.Tensor and not _is_real(first)) or _is_jit_tracing():
        return None
    own = module.__dict__
    key: tuple[Any, ...] = first.shape, first.dtype, len(args)  # type: ignore[union-attr]
    revision: tuple[Any, ...] = id(own.get("forward") or type(module).forward), len(own["_forward_hooks"])
    if layer.functions:
        key += (cached_length(own.get("layer_idx"), kwargs),)
        revision += tuple([id(each.current(module)) for each in layer.functions])
    site = layer.site
    sampler = site.sampler
    is_quiet = next(sampler.counter) < sampler.due_at and key in sampler.seen
    if is_quiet and revision in layer.revisions and not _thread.depth:
        return None
    sampler.uncount()
    is_due = site.due(key)
    # A layer is blamed only once those inside it have been checked on the same call.
    if SUSPENDED.get() or not (layer.is_new(revision) or is_due or _thread.depth):
        return None
    try:
        return _Seen(layer, module, args, kwargs)
    except Exception as error:  # noqa: BLE001 - counted and logged; it must not reach the request
        site.error(error)
        return None


@contextlib.contextmanager
def unprofiled() -> Iterator[None]:
    """For a compilation inside a checked call, which would take several times as long."""
    profile = sys.getprofile()
    if not _is_ours(profile):
        yield
        return
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(profile)


def _is_ours(profile: Any) -> bool:
    return isinstance(getattr(profile, "__self__", None), _Seen)


def callers() -> list[Any]:
    """The modules whose methods are running, from the outermost."""
    frames, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",):
            frames.append(frame.f_locals.get("self"))
    return [each for each in reversed(frames) if isinstance(each, torch.nn.Module)]


def _is_real(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not frameworks.adapter_named("torch").is_tracer(type(value))


def cached_length(index: int | None, kwargs: Mapping[str, Any]) -> int | None:
    cache: Any = kwargs.get("cache")
    cache = kwargs.get("past_key_values") if cache is None else cache
    try:
        return None if cache is None else cache.layers[index].keys.shape[-2]
    except (AttributeError, LookupError, TypeError):
        return None


class _Seen:
    """One call that is checked. A profile function shows what it calls, so nothing of the library is replaced."""

    def __init__(self, layer: Layer, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._layer, self._module = layer, module
        self._precision = precision_now(leaves([tuple(args), kwargs]))
        self._survey = questions.survey_of(layer, module)
        self._call = Call(kept(tuple(args)), kept(dict(kwargs)))
        self._awaited: dict[Layer | str, _Callee] = {
            path: _Callee(child) for path, child in self._survey.foreign.items()
        }
        self._awaited |= {each: _Callee(each.current(module)) for each in layer.functions}
        self._open: dict[types.FrameType, tuple[Layer | str, Call]] = {}
        self._made: dict[Layer | str, list[Call]] = {}
        self._error: Exception | None = None
        self._outer: Any = sys.getprofile()
        if self._awaited and self._outer and not _is_ours(self._outer):
            raise Unchecked("a profiler is running")
        self._names = {"update", *(each.code.co_name for each in self._awaited.values() if each.code)}
        _thread.depth += 1
        if self._awaited:
            sys.setprofile(self._event)

    @uncompiled
    def stop(self) -> None:
        if self._awaited:
            sys.setprofile(self._outer)
        _thread.depth -= 1

    @uncompiled
    def finish(self, result: Any) -> None:
        layer, module = self._layer, self._module
        if self._error is not None:
            layer.site.error(self._error)
            return
        for inner in layer.functions:
            for call in self._made.get(inner, [])[:1]:
                next(inner.site.sampler.counter)
                inner.site.ask(
                    functools.partial(_question, inner, module, call), self._precision, generated=False
                )
        call = self._call
        call.result, call.given = (
            result,
            {path: made for path, made in self._made.items() if type(path) is str},
        )
        question = functools.partial(questions.question_for, layer, module, self._survey, call)
        layer.site.ask(question, self._precision, generated=False)

    @uncompiled
    def _event(self, frame: types.FrameType, event: str, value: Any) -> None:
        if self._outer is not None:
            self._outer(frame, event, value)
        if event == "call" and frame.f_code.co_name in self._names:
            with self._noting_errors():
                self._enter(frame)
        elif event == "return" and frame in self._open:
            label, call = self._open.pop(frame)
            with self._noting_errors():
                call.result = value if label == CACHE else kept(value)
                self._made.setdefault(label, []).append(call)

    def _enter(self, frame: types.FrameType) -> None:
        under_way = [label for label, _ in self._open.values()]
        if frame.f_code.co_name == "update" and is_cache(frame.f_locals.get("self")):
            if CACHE not in under_way:
                self._open[frame] = CACHE, _call_in(frame, 1, 2, {})
            return
        for label, callee in self._awaited.items():
            if label not in under_way and callee.runs_in(frame):
                ordered = 0 if isinstance(label, str) else _required(label)
                self._open[frame] = label, callee.call_in(frame, ordered)

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - it would be raised into the layer
            self._error = error


def _question(layer: Layer, module: Any, call: Call) -> Any:
    return questions.question_for(layer, module, questions.survey_of(layer, module), call)


def _required(layer: Layer) -> int:
    """How many arguments the library passes to a function in order."""
    if layer.kind is Kind.ATTENTION:
        return len(questions.parameter_names(layer))
    parameters = inspect.signature(questions.reference_of(layer)).parameters.values()
    return sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)


class _Callee:
    """How to know a callable by its frame."""

    def __init__(self, function: Any) -> None:
        self.bound, self._receiver = 0, None
        while isinstance(function, functools.partial):
            self.bound, function = self.bound + len(function.args), function.func
        if isinstance(function, torch.nn.Module):
            function = function._wrapped_call_impl
        elif not inspect.isroutine(function) and callable(function):
            function = function.__call__
        if inspect.ismethod(function):
            self.bound, self._receiver, function = self.bound + 1, function.__self__, function.__func__
        self.function = function
        self.code: types.CodeType | None = getattr(function, "__code__", None)

    def runs_in(self, frame: types.FrameType) -> bool:
        code, own = frame.f_code, self.code
        # Dynamo runs a changed copy of the code.
        if own is None or (code.co_name, code.co_filename) != (own.co_name, own.co_filename):
            return False
        if code.co_firstlineno != own.co_firstlineno:
            return False
        variables = frame.f_locals
        if self._receiver is not None and variables.get(own.co_varnames[0]) is not self._receiver:
            return False
        # One decorator's wrappers share their code.
        wrapped = inspect.getclosurevars(self.function).nonlocals if own.co_freevars else {}
        return all(
            variables.get(name) is value for name, value in wrapped.items() if inspect.isfunction(value)
        )

    def call_in(self, frame: types.FrameType, ordered: int) -> Call:
        """The first `ordered` arguments in order and the rest by name, without the callee's own defaults."""
        defaults = {}
        if self.code is not None:
            names = self.code.co_varnames[: self.code.co_argcount]
            defaults = dict(zip(names[::-1], (self.function.__defaults__ or ())[::-1], strict=False))
            defaults |= self.function.__kwdefaults__ or {}
        return _call_in(frame, self.bound, ordered, defaults)


def _call_in(frame: types.FrameType, skipped: int, ordered: int, defaults: Mapping[str, Any]) -> Call:
    names, rest, keywords, variables = inspect.getargvalues(frame)
    extra = variables[rest] if rest else ()
    count = frame.f_code.co_argcount if extra else min(frame.f_code.co_argcount, skipped + ordered)
    args = (*(variables[name] for name in names[:count]), *extra)[skipped:]
    kwargs = {
        name: variables[name] for name in names[count:] if variables[name] is not defaults.get(name, frame)
    }
    return Call(kept(args), kept(kwargs | (variables[keywords] if keywords else {})))
