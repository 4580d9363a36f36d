"""Choosing an autotuner's config without timing anything, and without touching its real cache."""

from __future__ import annotations

import copy
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError

from gpuemu_device.patches import Patch, around
from gpuemu_device.recording import Recording, current, emulating, this_thread
from gpuemu_triton.runtime.rehearsals import rehearsing

# What makes Triton's own autotuner pass over a config.
_UNUSABLE = (CompileTimeAssertionFailure, OutOfResources, PTXASError)
_choices: weakref.WeakKeyDictionary[Any, dict[Any, tuple[Any, int]]] = weakref.WeakKeyDictionary()


def _run(original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    session = current()
    if session is None:
        return original(tuner, *args, **kwargs)
    named = {**dict(zip(tuner.arg_names, args, strict=False)), **kwargs}
    request = session.request
    key = (session.arch, *_tuning_key(tuner, named)) if request.config is None else None
    remembered = _choices.setdefault(tuner, {})
    if key in remembered:
        return _launch(session, tuner, *remembered[key], args, kwargs)
    configs = _pruned(tuner, args, kwargs)
    first = (request.config or 0) % len(configs)
    trial = len(configs) > 1 and (request.config is None or request.cold)
    if len(configs) > 1 and request.config is None:
        rehearse_each(session, configs, lambda config: _try_out(session, tuner, config, args, kwargs))
    candidates = configs[first:] + configs[:first]
    while True:
        config = candidates.pop(0)
        try:
            if trial:
                with using(session, config, len(configs)):
                    _try_out(session, tuner, config, args, kwargs)
            kernel = _launch(session, tuner, config, len(configs), args, kwargs)
        except _UNUSABLE:
            if not candidates:
                raise
        else:
            if key is not None:
                remembered[key] = config, len(configs)
            return kernel


def rehearse_each(session: Recording, configs: Sequence[Any], launch: Callable[[Any], object]) -> None:
    """A GPU may choose any config, so a whole program has each checked, though it runs only one."""
    shared = this_thread.seat.shared()
    if not (
        shared and shared.request.spans == "program" and session.arch and session.request.engine == "auto"
    ):
        return
    if session.timeline.captures:  # its inputs have not been computed
        return
    for config in configs:
        with suppress(*_UNUSABLE), rehearsing() as rehearsal, using(session, config, len(configs)):
            launch(config)
            if not rehearsal.was_owed:
                return


def _tuning_key(tuner: Any, named: Mapping[str, Any]) -> list[Any]:
    if len(tuner.configs) == 1:
        return []
    dtypes = [str(value.dtype) for value in named.values() if hasattr(value, "dtype")]
    return [named[name] for name in tuner.keys if name in named] + dtypes


def _pruned(tuner: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    if len(tuner.configs) == 1:
        return list(tuner.configs)
    private = copy.copy(tuner)  # pruning reads the arguments from the tuner, which threads share
    private.nargs = dict(zip(tuner.arg_names, args, strict=False))
    return list(private.prune_configs(kwargs))


def _hook_arguments(
    tuner: Any, config: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    return {**dict(zip(tuner.arg_names, args, strict=False)), **kwargs, **config.all_kwargs()}


def _try_out(
    session: Recording, tuner: Any, config: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> None:
    """One trial on the caller's buffers. A second could undo the first, as in a kernel that negates."""
    named = _hook_arguments(tuner, config, args, kwargs)
    outer, session.tuning.in_trial = session.tuning.in_trial, True
    try:
        if config.pre_hook:
            config.pre_hook(named)
        tuner.pre_hook(named)
        try:
            tuner.fn.run(*args, **kwargs, **config.all_kwargs())
        except Exception as error:
            tuner.post_hook(named, exception=error)
            raise
        tuner.post_hook(named, exception=None)
        tuner.pre_hook(named, reset_only=True)
    finally:
        session.tuning.in_trial = outer


def _bench(original: Callable[..., Any], tuner: Any, /, *args: Any, config: Any, **kwargs: Any) -> Any:
    """A subclass with a `run` of its own times every config. One trial each takes the place of hundreds."""
    session = emulating()
    if session is None:
        return original(tuner, *args, config=config, **kwargs)
    try:
        with using(session, config, len(tuner.configs)):
            _try_out(session, tuner, config, args, kwargs)
    except _UNUSABLE:
        return [math.inf] * 3
    return [1.0] * 3  # the median and two quantiles


def _launch(
    session: Recording, tuner: Any, config: Any, count: int, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    tuner.best_config = config
    if config.pre_hook:
        config.pre_hook(_hook_arguments(tuner, config, args, kwargs))
    with using(session, config, count):
        return tuner.fn.run(*args, **kwargs, **config.all_kwargs())


@contextmanager
def using(session: Recording, config: Any, count: int) -> Iterator[None]:
    """Launches and findings inside are put down to this config, one of `count`."""
    text = ", ".join(f"{name}={value}" for name, value in config.all_kwargs().items())
    tuning = session.tuning
    outer, tuning.config, tuning.configs = (tuning.config, tuning.configs), text, count
    try:
        yield
    finally:
        tuning.config, tuning.configs = outer


def patches() -> list[Patch]:
    return [around(Autotuner, "run", _run), around(Autotuner, "_bench", _bench)]
