"""A stand-in for a `jax.jit` object, whose calls are checked, and so are those of what it compiles ahead of time."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from gpuemu_core.sdk.kernels import Function
from gpuemu_core.sdk.live import LiveSite, save_program
from gpuemu_jax.twin import calls

# From a compiled executable, its trace and the arguments that this was made for, to what runs in its place.
AheadOfTime = Callable[[Function, calls.Traced, Sequence[Any], Mapping[str, Any]], Function]


class Jitted:
    __slots__ = ("__dict__", "__weakref__", "_gpuemu_ahead", "_gpuemu_call", "_gpuemu_jitted")

    def __init__(self, jitted: Any, call: Function, ahead: AheadOfTime) -> None:
        self._gpuemu_jitted, self._gpuemu_call, self._gpuemu_ahead = jitted, call, ahead
        vars(self).update(vars(jitted))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._gpuemu_call(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_gpuemu_jitted"), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._gpuemu_jitted)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._gpuemu_jitted.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Jitted:
        return self

    def __repr__(self) -> str:
        return repr(self._gpuemu_jitted)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        traced = self._gpuemu_jitted.trace(*args, **kwargs)
        # Only the static arguments are kept: the others may be a whole model.
        places, names = calls.static_places(self, len(args)), self._jit_info.static_argnames
        statics = [value if at in places else _DYNAMIC for at, value in enumerate(args)]
        named = {name: value for name, value in kwargs.items() if name in names}
        ahead, trace = self._gpuemu_ahead, calls.Traced.of(traced)
        return _as(_Traced, traced, lambda run: ahead(run, trace, statics, named))

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.trace(*args, **kwargs).lower()


def unwatched(kernel: Any) -> Any:
    return kernel._gpuemu_jitted if type(kernel) is Jitted else kernel


def decorated(kernel: Any, site: LiveSite) -> Jitted:
    jitted = unwatched(kernel)
    if site.request.is_bare:
        site.saving = save_program

    def ahead(
        run: Function, trace: calls.Traced, statics: Sequence[Any], named: Mapping[str, Any]
    ) -> Function:
        if site.request.is_bare:
            return functools.partial(calls.sampled, site, trace, run)

        def without_statics(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = calls.split(jitted, args, kwargs)[1]
            return run(*args, **kwargs)

        checked = site.checked(without_statics)

        def with_statics(*args: Any, **kwargs: Any) -> Any:
            if len(args) != sum(value is _DYNAMIC for value in statics):
                return run(*args, **kwargs)  # which says what is wrong
            given = iter(args)
            return checked(
                *(next(given) if value is _DYNAMIC else value for value in statics), **kwargs, **named
            )

        return with_statics

    return Jitted(jitted, site.checked(jitted), ahead)


_DYNAMIC = object()


def _as(kind: type, stage: Any, around: Callable[[Function], Function]) -> Any:
    stage.__class__, stage._gpuemu_around = kind, around
    return stage


class _Traced(jax.stages.Traced):  # type: ignore[misc]
    __slots__ = ()

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        return _as(_Lowered, super().lower(*args, **kwargs), self._gpuemu_around)


class _Lowered(jax.stages.Lowered):  # type: ignore[misc]
    __slots__ = ()

    def compile(self, *args: Any, **kwargs: Any) -> Any:
        compiled = super().compile(*args, **kwargs)
        checked = self._gpuemu_around(copy.copy(compiled))
        compiled.__class__, compiled._gpuemu_call = _Compiled, checked
        return compiled


class _Compiled(jax.stages.Compiled):  # type: ignore[misc]
    __slots__ = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._gpuemu_call(*args, **kwargs)
