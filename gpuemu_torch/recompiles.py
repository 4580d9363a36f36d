"""Keeping `torch.compile` from going back to eager code in a campaign, which would then check the wrong thing.

A campaign has far more shapes than Dynamo's limit allows for. The limit is lifted, and the cache is not
emptied, so that a guard which lets stale code through is still found.
This rests on Dynamo's private functions: tests/torch/test_campaigns.py is the canary.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import wrapt

from gpuemu_core.sdk.basics import Unsupported, one_line, when_imported
from gpuemu_core.sdk.kernels import Report

# Of one function in one call. Beyond it, the function recompiles on something other than the case.
MAX_COMPILATIONS = 32


@dataclass
class _Call:
    report: Report
    compilations: Counter[Any] = field(default_factory=Counter)
    errors: list[Exception] = field(default_factory=list)  # that the compiler raised
    fell_back: bool = False

    def falls_back(self, reason: str) -> None:
        self.fell_back = True
        self.report(Unsupported(f"torch.compile ran the function eagerly {reason}"))


_calls: list[_Call] = []
_harmless_failures = 0  # of Dynamo's, as counted after the last call that did not fall back


@contextlib.contextmanager
def always_compiling(report: Report) -> Iterator[None]:
    global _harmless_failures
    _watch_dynamo()
    # Dynamo never looks again at code that it once gave up on, so that would run eagerly unnoticed.
    if _failures() != _harmless_failures:
        torch.compiler.reset()
    _calls.append(call := _Call(report))
    try:
        yield
    finally:
        _calls.pop()
        for error in filter(_was_caught_by_the_kernel, call.errors):
            call.falls_back(f"or not at all: its caller caught {one_line(error)}")
        _harmless_failures = -1 if call.fell_back else _failures()


def _was_caught_by_the_kernel(error: Exception) -> bool:
    catcher = error.__traceback__ and error.__traceback__.tb_frame.f_globals.get("__name__")
    return bool(catcher) and str(catcher).partition(".")[0] not in ("torch", "gpuemu_core", "gpuemu_torch")


def _failures() -> int:
    frames = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {}).get("frames")
    return int(frames["total"] - frames["ok"]) if frames else 0


@functools.cache
def _watch_dynamo() -> None:
    def wrap(module: Any) -> None:
        wrapt.wrap_function_wrapper(module, "exceeds_recompile_limit", _limit)
        wrapt.wrap_function_wrapper(module, "_compile", _compile)

    when_imported("torch._dynamo.convert_frame", wrap)


def _limit(original: Callable[..., Any], _: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    answer = original(*args, **kwargs)
    if not (_calls and answer[0]):
        return answer
    call, frame = _calls[-1], args[1].frame_id
    call.compilations[frame] += 1
    if call.compilations[frame] <= MAX_COMPILATIONS:
        return False, ""
    call.falls_back(f"at its {answer[1]}, after more than {MAX_COMPILATIONS} compilations in one call")
    return answer


def _compile(original: Callable[..., Any], _: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    try:
        return original(*args, **kwargs)
    except Exception as error:
        dynamo = torch._dynamo
        is_graph_break = isinstance(error, dynamo.exc.Unsupported | dynamo.exc.UserError)
        for call in _calls[-1:]:
            call.errors.append(error)
            if dynamo.config.suppress_errors and not is_graph_break:
                call.falls_back(f"under suppress_errors, after {one_line(error)}")
        raise
