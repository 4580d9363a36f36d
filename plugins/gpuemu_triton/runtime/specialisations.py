"""Reading what a launch was specialised for, on either device."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import triton

from gpuemu_core.sdk.basics import Unsupported
from gpuemu_triton.frontend import compile_program


def integer_constants(source: Any) -> dict[str, int]:
    """The arguments that are declared constexpr and are integers."""
    parameters = source.fn.params
    given = {parameters[path[0]]: value for path, value in source.constants.items() if len(path) == 1}
    values = {each.name: getattr(value, "value", value) for each, value in given.items() if each.is_constexpr}
    return {name: value for name, value in values.items() if type(value) is int}


def options_of(metadata: Any) -> dict[str, Any]:
    """The options that a really compiled kernel was built with."""
    fields = triton.compiler.make_backend(metadata.target).parse_options({}).__dict__
    stored = {name: getattr(metadata, name) for name in fields if hasattr(metadata, name)}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}


def analysed(kernel: Any) -> Any:
    if not hasattr(kernel, "_gpuemu_program"):
        kernel._gpuemu_program = None
        if not kernel.src.fn.is_gluon():
            with suppress(Unsupported):  # the GPU can run it, but its precision is unknown
                program = compile_program(kernel.src, kernel.metadata.target, options_of(kernel.metadata))
                _ = program.narrowings
                kernel._gpuemu_program = program
    return kernel._gpuemu_program
