"""Telling a bug in an engine from an error of the kernel that it was running."""

from __future__ import annotations

import re

from gpuemu_core.sdk.kernels import instruction_at, steps_of

# These get arguments that have been checked. The modules around them meet a caller's own mistakes.
_ENGINES = re.compile(r"gpuemu_(triton\.(engine|ir|compiled)|ptx|device\.(sanitizer|llvm|coverage))(\.|$)")
_RUNS_USERS_CODE = re.compile(r"(triton|torch|bdb)(\.|$)")
_NO_BUG = (MemoryError, BrokenPipeError)


def is_engines_own(error: Exception) -> bool:
    """One of Python's own errors, from inside an engine that did not raise it on purpose as a driver would."""
    if type(error).__module__ != "builtins" or isinstance(error, _NO_BUG):
        return False
    is_own = False
    for step in steps_of(error):
        module = str(step.tb_frame.f_globals.get("__name__"))
        if _ENGINES.match(module):
            is_own = instruction_at(step) != "RAISE_VARARGS" or isinstance(error, AssertionError)
        elif _RUNS_USERS_CODE.match(module):
            is_own = False
    return is_own
