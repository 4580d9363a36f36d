"""From a call of a jitted function to its check."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax._src import pjit

from gpuemu_core.sdk.basics import dtypes
from gpuemu_core.sdk.kernels import Form, Function, Unchecked
from gpuemu_core.sdk.live import Attempt, LiveSite, Observer, ProgramCheck, Request
from gpuemu_core.sdk.saving import Made, Slot, Unsaved
from gpuemu_jax.twin.program import JaxProgram

_programs: weakref.WeakKeyDictionary[Any, JaxProgram | str] = weakref.WeakKeyDictionary()
_keys: weakref.WeakKeyDictionary[Any, tuple[Hashable, ...]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Traced:
    """One trace of a jitted function. Its twin thus has the same dtypes, x64 flag and captured values."""

    jaxpr: Any
    donated: Sequence[bool]
    consts: Sequence[Any] = ()  # arguments that come before the caller's

    @classmethod
    def of(cls, traced: Any) -> Traced:
        return cls(traced.jaxpr, traced._params["donated_invars"], traced._consts)

    @classmethod
    def for_call(cls, jitted: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Traced:
        """From JAX's cache, if it is there. `jitted.trace` takes five times as long, to describe the arguments."""
        found = pjit._infer_params(jitted._fun, jitted._jit_info, tuple(args), dict(kwargs))[0]
        return cls(found.params["jaxpr"], found.params["donated_invars"], found.consts)

    @property
    def key(self) -> tuple[Hashable, ...]:
        """Its shapes, and enough of its steps to tell two models apart that one `def` serves."""
        if (key := _keys.get(self.jaxpr)) is None:
            forms = (
                (getattr(aval, "shape", ()), str(getattr(aval, "dtype", ""))) for aval in self.jaxpr.in_avals
            )
            names = tuple(equation.primitive.name for equation in self.jaxpr.eqns)
            key = _keys[self.jaxpr] = (f"{hash(names):x}", *dict.fromkeys(forms))
        return key

    def check(
        self, dynamic: Any, observer: Observer, request: Request, arguments: Mapping[str, Any] | None = None
    ) -> ProgramCheck:
        """`dynamic` holds the arguments that are not static."""
        flat = [*self.consts, *jax.tree.leaves(dynamic)]
        if any(isinstance(value, jax.core.Tracer) for value in flat) or len(flat) != len(self.jaxpr.in_avals):
            raise Unchecked("cannot run alone")
        program = _program_of(self.jaxpr)
        overwritten = {
            at
            for at, value in enumerate(program.sources)
            if value < len(flat) and (self.donated[value] or isinstance(flat[value], np.ndarray))
        }
        return ProgramCheck(
            program,
            program.arrays(flat),
            program.results,
            observer,
            request,
            overwritten=overwritten,
            arguments=arguments,
        )

    def begin(self, dynamic: Any, attempt: Attempt) -> ProgramCheck:
        attempt.is_twin = True
        return self.check(dynamic, attempt.observer, attempt.site.request)

    def begin_call(
        self,
        kernel: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        attempt: Attempt,
        named: Mapping[str, Any] | None = None,
    ) -> ProgramCheck:
        """Of the jitted function itself, which a record can then name."""
        attempt.is_twin, (_, dynamic) = True, split(kernel, args, kwargs)
        check = self.check(dynamic, attempt.observer, attempt.site.request, named)
        leaves, structure = jax.tree.flatten(dynamic)
        # Only an outline is kept, and Python's own numbers.
        outline = [leaf if type(leaf) in (bool, int, float) else jax.typeof(leaf) for leaf in leaves]
        places, names = static_places(kernel, len(args)), kernel._jit_info.static_argnames
        statics = {at: args[at] for at in places}, {name: kwargs[name] for name in names if name in kwargs}
        sources = [value - len(self.consts) for value in _program_of(self.jaxpr).sources]
        check.as_called = functools.partial(_as_called, kernel, statics, structure, outline, sources)
        return check


def _as_called(
    kernel: Any,
    statics: Any,
    structure: Any,
    outline: Sequence[Any],
    sources: Sequence[int],
    slots: Sequence[Slot],
) -> Made:
    known = dict(zip(sources, slots, strict=True))

    def leaf(at: int, given: Any) -> Any:
        if type(given) in (bool, int, float):
            return given
        if getattr(given.dtype, "name", None) not in dtypes.NAMES:
            raise Unsaved("an argument is a key, or complex")
        return known.get(at) or Slot(Form(given.shape, given.dtype.name))

    try:
        args, kwargs = structure.unflatten(itertools.starmap(leaf, enumerate(outline)))
    except Exception as error:
        raise Unsaved("its arguments cannot be built from their shapes") from error
    rest = iter(args)
    args = [statics[0][at] if at in statics[0] else next(rest) for at in range(len(args) + len(statics[0]))]
    return Made(kernel, args, {**kwargs, **statics[1]})


def sampled(site: LiveSite, trace: Traced, run: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call code that was compiled from this trace, and takes no static argument."""
    attempt = site.sample(trace.key, functools.partial(trace.begin, (args, kwargs)))
    if attempt is None:
        return run(*args, **kwargs)
    with attempt.running():
        result = run(*args, **kwargs)
    attempt.finish(result)
    return result


def is_jitted(kernel: Any) -> bool:
    return bool(kernel.__class__.__name__ == "PjitFunction")


def static_places(jitted: Any, count: int) -> set[int]:
    return {number % count for number in jitted._jit_info.static_argnums if -count <= number < count}


def split(jitted: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
    """The static arguments and the others, each as (args, kwargs)."""
    places, names = static_places(jitted, len(args)), jitted._jit_info.static_argnames

    def those(are_static: bool) -> Any:
        positional = tuple(value for at, value in enumerate(args) if (at in places) is are_static)
        return positional, {name: value for name, value in kwargs.items() if (name in names) is are_static}

    return those(True), those(False)


def _program_of(jaxpr: Any) -> JaxProgram:
    if (known := _programs.get(jaxpr)) is None:
        try:
            known = JaxProgram.of(jaxpr)
        except Unchecked as reason:
            known = str(reason)
        _programs[jaxpr] = known
    if isinstance(known, str):
        raise Unchecked(known)
    return known
