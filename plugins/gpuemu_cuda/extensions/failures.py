"""Builds that failed. Generated code often catches that and falls back on torch, which must not pass for it."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from gpuemu_core.sdk.basics import BuildError, Unsupported
from gpuemu_core.sdk.kernels import caught_by_name
from gpuemu_device.recording import Recording, emulating

_failed: dict[Recording | None, Exception] = {}  # None: with no session open


@contextmanager
def attempting() -> Iterator[None]:
    """Goes around a build. One that succeeds makes up for those before it, which may have tried other flags."""
    session = emulating()
    try:
        yield
    except BuildError as error:
        _failed[session] = error
        if session and session.request.spans == "program":  # pytest reads this after each test
            session.raised.append(error)
        raise
    except Unsupported as error:
        if session:
            session.found(error)
        # The session in which a campaign imports its kernel has no verdict to put this in.
        if _is_importing():
            _failed[session] = error
        raise
    _failed.pop(session, None)
    if session:
        for failure in [each for each in session.raised if isinstance(each, BuildError)]:
            session.raised.remove(failure)


def _is_importing() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(
        each.f_code.co_name == "<module>" and each.f_globals.get("__name__") != "__main__" for each in frames
    )


@contextmanager
def reported(session: Recording) -> Iterator[None]:
    if (earlier := _failed.pop(None, None)) and not caught_by_name(earlier):
        session.warn(f"the program went on without an extension that did not build: {earlier}")
    try:
        yield
    finally:
        error = _failed.pop(session, None)
    text = f"the code went on without an extension that did not build: {error}"
    if error and session.request.spans == "case":
        raise BuildError(text)
    if isinstance(error, BuildError) and not caught_by_name(error):  # a refusal is on the record already
        session.found(Unsupported(text))
