"""One kernel for one signature, GPU and set of options, in each form that an engine runs."""

from __future__ import annotations

import copy
import types
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from triton.compiler import make_backend

from gpuemu_core.sdk.basics import Unsupported
from gpuemu_triton.compiled.compiler import Compiled, compile_to_ptx
from gpuemu_triton.engine.lowering.executable import executable
from gpuemu_triton.frontend import compile_program
from gpuemu_triton.ir.model import Op
from gpuemu_triton.ir.program import Program
from gpuemu_triton.ir.stops import first_stop


class Specialisation:
    """What Triton's front end rejects raises Triton's error."""

    def __init__(self, source: Any, target: Any, options: Mapping[str, Any]) -> None:
        options = vars(make_backend(target).parse_options(dict(options)))
        self.source, self.target, self.options = source, target, options
        self.name = _name(source)
        self.program: Program | None = None  # Gluon has no TTIR
        if source.fn.is_gluon():
            _ = self.compiled
            return
        self.program = self._to_ttir(stops=False)

    def _to_ttir(self, *, stops: bool) -> Program:
        named, options = copy.copy(self.source), self.options
        named.name = self.name
        # Without `debug`, the front end builds its overflow checks only for them to be deleted.
        checks = {} if options.get("debug") else {"sanitize_overflow": False}
        return compile_program(named, self.target, {**options, "num_stages": 1, **checks}, stops=stops)

    @cached_property
    def first_stop(self) -> Op | None:
        return first_stop(self.program) if self.program else None

    @cached_property
    def with_stops(self) -> Specialisation:
        other = copy.copy(self)
        other.program = self._to_ttir(stops=True)
        return other

    @cached_property
    def compiled(self) -> Compiled:
        return compile_to_ptx(self.source, self.target, self.options)

    @cached_property
    def beyond_ttir(self) -> str | None:
        """Why the TTIR engine cannot run it."""
        if self.program is None:
            return f"{self.name} is a Gluon kernel, which has no TTIR"
        try:
            executable(self.program, exact=False)
        except Unsupported as error:
            return str(error)
        return None


def _name(source: Any) -> str:
    function = source.fn
    if getattr(function, "_repr", None) is None:
        return str(source.name)
    constants = {
        function.arg_names[path[0]]: value for path, value in source.constants.items() if len(path) == 1
    }
    return str(function.repr(types.SimpleNamespace(constants=constants, signature=source.signature)))
