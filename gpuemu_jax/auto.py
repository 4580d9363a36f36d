"""Under `GPUEMU_WATCH=auto`: every function that the program gives to `jax.jit` is checked against its jaxpr.

JAX's dispatch knows each class of call already, and comes back to Python for a new one. So an ordinary call is only
counted, and no key is made of its arguments, which may be thousands of arrays.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import FrameType
from typing import Any

from jax._src import config, pjit
from jax._src.core import trace_state_clean

from gpuemu_core.sdk.kernels import SUSPENDED, Function
from gpuemu_core.sdk.live import LOG, LiveSite, described, found_site, key_of
from gpuemu_jax.jitted import Jitted
from gpuemu_jax.twin import calls

# Calls that are looked at closely after a check proved nothing, in the hope of another of its class.
_PATIENCE = 16
# JAX's own functions are jitted by the thousand.
_NOT_THE_PROGRAM = ("jax._src", "jaxlib", "gpuemu_")
_ENTRIES = (
    ("jax._src.traceback_util", "reraise_with_filtered_traceback"),
    ("jax._src.api", "jit"),
    ("jax._src.api", "<lambda>"),
    ("jax._src.pjit", "pjit"),
)
_watches: dict[Hashable, _Watch] = {}
_by_source: dict[str, _Watch] = {}
_creating = threading.Lock()


def install() -> None:
    """Below `jax.jit`, which a library may have taken by name before this runs."""
    plain, eagerly = pjit.make_jit, pjit.jit_p.impl

    @functools.wraps(plain)
    def make_jit(*args: Any, **kwargs: Any) -> Any:
        made = plain(*args, **kwargs)
        caller = _caller(sys._getframe(1))
        if caller == "jax._src.pmap" and not SUSPENDED.get():
            _watch_of(made).site.skip("a device mesh (pmap) has no float64 twin")
        return made if caller.startswith(_NOT_THE_PROGRAM) else _watched(made)

    def transformed(*args: Any, **params: Any) -> Any:
        """What `grad` or `vmap` made of a jitted function, outside any other: its backward pass, for one."""
        watch = _by_source.get(params["jaxpr"].jaxpr.debug_info.func_src_info)
        if watch is None or SUSPENDED.get():
            return eagerly(*args, **params)
        trace = calls.Traced(params["jaxpr"], params["donated_invars"])
        return calls.sampled(watch.site, trace, functools.partial(eagerly, **params), *args)

    pjit.make_jit = make_jit
    pjit.jit_p.def_impl(transformed)


def _caller(frame: FrameType) -> str:
    """The module that called `jit`."""
    while frame.f_back and (frame.f_globals.get("__name__"), frame.f_code.co_name) in _ENTRIES:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


class _Watch:
    """Of one `def`, however often it is jitted. One that only ever runs inside another is no kernel of its own."""

    def __init__(self, identity: tuple[str, str, Any]) -> None:
        self._identity = identity
        self.sampler: Any = None
        self.classes, self._waited = 0, 0

    @property
    def site(self) -> LiveSite:
        with _creating:
            if self.sampler is None:
                self._site = found_site(*self._identity)
                self.sampler = self._site.sampler
        return self._site

    def call(
        self, jitted: Any, run: Function, args: Sequence[Any], kwargs: Mapping[str, Any], *, is_counted: bool
    ) -> Any:
        """`run` gives the result and what else JAX's dispatch asked for."""
        if is_counted:
            self.sampler.uncount()  # `sample` counts it again.
        if SUSPENDED.get() or not trace_state_clean() or config.disable_jit.value or config.no_tracing.value:
            return run(*args, **kwargs)
        trace = calls.Traced.for_call(jitted, args, kwargs)
        key = (*trace.key, _key_of(*calls.split(jitted, args, kwargs)[0]))
        attempt = self.site.sample(key, functools.partial(trace.begin_call, jitted, args, kwargs))
        self._note_classes()
        if attempt is None:
            return run(*args, **kwargs)
        with attempt.running():
            answer = run(*args, **kwargs)
        attempt.finish(answer[0])
        return answer

    def _note_classes(self) -> None:
        """The sampler forgets a class that it wants again."""
        known = len(self.sampler.seen)
        self._waited = self._waited + 1 if known < self.classes else 0
        if not 0 < self._waited < _PATIENCE:
            self.classes = known


def _watch_of(jitted: Any) -> _Watch:
    identity = _identity(jitted._fun)
    return _watches.get(identity) or _watches.setdefault(identity, _Watch(identity))


def _watched(jitted: Any) -> Any:
    try:
        watch = _by_source[jitted._jit_info.fun_sourceinfo] = _watch_of(jitted)
        return _stand_in(jitted, watch)
    except Exception as error:  # noqa: BLE001 - it must not reach the program
        LOG.warning("gpuemu: %s cannot be watched: %s", jitted.__name__, described(error))
        return jitted


def _stand_in(jitted: Any, watch: _Watch) -> Jitted:
    public: Callable[[], Any]
    state, kind = jitted.__getstate__(), jitted.__class__
    miss = state["cache_miss"]
    state["cache_miss"] = lambda *args, **kwargs: watch.call(public(), miss, args, kwargs, is_counted=True)
    # The same function and the same cache of executables, but a new class of call is heard of.
    listening = kind.__new__(kind)
    listening.__setstate__(state)

    def run(*args: Any, **kwargs: Any) -> Any:
        return (jitted(*args, **kwargs),)

    def call(*args: Any, **kwargs: Any) -> Any:
        if (sampler := watch.sampler) is None:
            return watch.call(public(), run, args, kwargs, is_counted=False)[0]
        if next(sampler.counter) < sampler.due_at and len(sampler.seen) >= watch.classes:
            return listening(*args, **kwargs)
        return watch.call(public(), run, args, kwargs, is_counted=True)[0]

    def ahead(compiled: Function, trace: calls.Traced, *statics: Any) -> Function:
        return functools.partial(calls.sampled, watch.site, trace, compiled)

    made = Jitted(jitted, call, ahead)
    public = weakref.ref(made)  # A record names the object that the program has.
    return made


def _identity(function: Any) -> tuple[str, str, Any]:
    name = None
    while isinstance(function, functools.partial):
        name, function = name or getattr(function, "__name__", None), function.func
    name = (
        name
        or getattr(function, "__qualname__", None)
        or getattr(function, "__name__", None)
        or type(function).__name__
    )
    code = getattr(inspect.unwrap(function), "__code__", None)
    return str(name).rpartition("<locals>.")[2], str(getattr(function, "__module__", "")), code


def _key_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    try:
        hash(key := key_of(args, kwargs))
    except Exception:  # noqa: BLE001 - a static argument can be anything
        return None
    return key
