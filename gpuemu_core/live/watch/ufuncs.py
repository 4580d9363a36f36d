"""Watching a ufunc of NumPy's or SciPy's own.

Native code, such as ml_dtypes' or Numba's, fetches `numpy.tanh` and takes it for a C struct unseen. So only a
line of the program's Python that spells the name out gets the checked version.
"""

from __future__ import annotations

import dis
import sys
from types import ModuleType
from typing import Any

from gpuemu_core.live.watch.arrivals import is_foundation

_LOOK_UPS = {dis.opmap.get(name) for name in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")}


def offer(module: ModuleType, name: str, checked: Any) -> None:
    members = vars(module)
    ufunc, otherwise = members[name], members.get("__getattr__")

    def look_up(asked: str) -> Any:
        if asked != name:
            if otherwise is None:
                raise AttributeError(f"module {module.__name__!r} has no attribute {asked!r}")
            return otherwise(asked)
        frame = sys._getframe()
        while frame.f_code is look_up.__code__ and frame.f_back is not None:
            frame = frame.f_back
        is_spelled_out = frame.f_code.co_code[frame.f_lasti] in _LOOK_UPS
        return (
            checked if is_spelled_out and not is_foundation(str(frame.f_globals.get("__name__"))) else ufunc
        )

    members["__getattr__"] = look_up
    del members[name]
