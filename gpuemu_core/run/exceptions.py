"""Who raised an exception that ended a call: the kernel itself, a library stating a limit, or nobody on purpose."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import inspect
import itertools
import linecache
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import KernelFault, Unsupported, UsageError, one_line
from gpuemu_core.base.libraries import is_library
from gpuemu_core.run.messages import (
    NATIVE_ACCIDENT,
    NEEDS_GPU,
    NOT_FOUND,
    WRONG_CALL,
    Cause,
    breaks_the_device,
    stated_cause,
)
from gpuemu_core.run.source import ASSERTING, Aspect, expression_at, has_its_result, statement_at, tested_by

_MOST_NUMBERS = 16
_AXIS = re.compile(r"((shape|dims|sizes?)\[|\.(size|stride)\()-?\d[])]$")
_SPREADS_A_SHAPE = re.compile(r"\*[\w.]*(shape|size\(\))[,)]")
_TENSORFLOWS_CHECKS = re.compile(r"\.(assert_\w+|Assert|ensure_shape|with_rank\w*)\b")
_SHAPE = re.compile(r"\b(shape|size|strides?)\b")


@dataclass(frozen=True)
class Raised:
    by: Cause
    text: str  # ends with the place
    place: str = ""
    line: str = ""  # the source there
    in_triton: bool = False
    tests: Collection[Aspect] = ()  # what its check looked at
    has_its_result: bool = False  # It had only to return.
    named_sizes: Sequence[int] = ()  # numbers in the code that raised, which may be the sizes that it wants
    in_backward: bool = False
    has_launched: bool = False  # in this pass, forward or backward
    held: Mapping[str, np.ndarray] = field(default_factory=dict)  # see computed.py

    @property
    def is_about_the_dtype(self) -> bool:
        """Then other sizes would not help."""
        if self.by == "check":
            return set(self.tests) == {"dtype"}
        return self.by in ("dtype", "mixed_dtypes") or bool(re.search(r"[Tt]ype|implemented for", self.text))

    @property
    def fault(self) -> KernelFault:
        return KernelFault("gradient" if self.by == "gradient" else "crash", self.text)


def recorded_cause(error: BaseException) -> KernelFault | Unsupported | None:
    """What a device raised, if this error is that or came of it."""
    return next((each for each in _chain(error) if isinstance(each, KernelFault | Unsupported)), None)


def examine(error: BaseException, kernel: object) -> Raised:
    """Raises UsageError where the fault lies with how the kernel was called, or with this machine."""
    home = getattr(kernel, "__module__", None)
    own = [step for step in steps_of(error) if is_kernels(step.tb_frame, home)]
    text = _compiler_reason(error) or one_line(error)
    if isinstance(error, TypeError) and not own and WRONG_CALL.search(text):
        raise UsageError(f"the kernel does not take the op's arguments: {text}") from error
    if NEEDS_GPU.search(str(error)):
        raise UsageError(
            "the kernel runs prebuilt CUDA code, which needs a GPU. To emulate it, build its sources with torch's "
            "`load` or `load_inline` and the extra `cuda`; or judge its outputs with `gpuemu cases` and "
            f"`gpuemu check` ({text})"
        ) from error
    if isinstance(error, ImportError):
        raise UsageError(f"the kernel needs a module that is missing: {text}") from error
    cause = _cause(error, text, home)
    if not own:
        return Raised(cause, text)
    code, number = own[-1].tb_frame.f_code, own[-1].tb_lineno
    place, line = (
        f"{Path(code.co_filename).name}:{number}",
        linecache.getline(code.co_filename, number).strip(),
    )
    return Raised(
        cause,
        f"{text}{f': {line}' * bool(line and not str(error))} ({place})",
        place,
        line,
        in_triton=any(is_tritons(step.tb_frame) for step in steps_of(error)),
        tests=tested_by(own[-1]),
        has_its_result=cause == "check" and has_its_result(own),
        named_sizes=list(dict.fromkeys(n for step in reversed(own) for n in _numbers(step.tb_frame))),
    )


def steps_of(error: BaseException) -> Iterator[TracebackType]:
    """Outermost first."""
    step = error.__traceback__
    while step is not None:
        yield step
        step = step.tb_next


def is_kernels(frame: FrameType, home: str | None = None) -> bool:
    """`home` is the kernel's module, which may lie inside a framework."""
    module = str(frame.f_globals.get("__name__"))
    return not is_library(module) or (module == home and not module.startswith("gpuemu"))


def is_tritons(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("triton.runtime.")


def _numbers(frame: FrameType) -> Iterator[int]:
    code = frame.f_code
    named = [*map(frame.f_globals.get, code.co_names), *frame.f_locals.values()]
    owners = [vars(owner) for owner in named if hasattr(owner, "__dict__") and not inspect.ismodule(owner)]
    settings = [owner.get(name) for owner in owners for name in code.co_names]
    # Local tuples are mostly the case's own shapes.
    local = [value for value in frame.f_locals.values() if type(value) is int]
    for value in (*code.co_consts, *named[: len(code.co_names)], *settings, *local):
        parts = value if isinstance(value, tuple | list | set | frozenset | dict) else [value]
        yield from (part for part in itertools.islice(parts, _MOST_NUMBERS) if type(part) is int and part > 2)


def _cause(error: BaseException, text: str, home: str | None) -> Cause:
    if not isinstance(error, Exception) or breaks_the_device(text):
        return "accident"
    # A compiler hands on what the code that it traced has raised, inside an error of its own.
    for each in _chain(error):
        steps = list(steps_of(each))
        last = max((at for at, step in enumerate(steps) if is_kernels(step.tb_frame, home)), default=-1)
        if steps and _is_a_check(each, steps, last):
            is_own_raise = last >= 0 and instruction_at(steps[last]) == "RAISE_VARARGS"
            return "accident" if is_own_raise and _rewords_an_accident(each, home) else "check"
        if last >= 0 and isinstance(each, IndexError) and _AXIS.search(expression_at(steps[last])):
            return "axis"
        if steps and last == len(steps) - 1:
            key = each.args[0] if isinstance(each, KeyError) and each.args else None
            if str(key).rpartition(".")[2] in dtypes.NAMES:
                return "limit"  # a table of the dtypes that it takes
            break
    inner = f"{type(error).__name__}: {error}" if not hasattr(error, "src") else text
    return stated_cause(inner)


def _rewords_an_accident(error: BaseException, home: str | None) -> bool:
    """A wrapper may put any error in its own words. A failed search of its own tables is still its check."""
    caught = error.__cause__ or error.__context__
    if caught is None or isinstance(caught, KeyError | StopIteration | ImportError):
        return False
    text = _compiler_reason(caught) or one_line(caught)
    return not NOT_FOUND.search(text) and _cause(caught, text, home) == "accident"


def _is_a_check(error: BaseException, steps: list[TracebackType], last: int) -> bool:
    """`last` is the innermost step in the kernel's own code, or -1."""
    if 0 <= last < len(steps) - 1 and ASSERTING.fullmatch(steps[last + 1].tb_frame.f_code.co_name):
        return True
    called = expression_at(steps[last]) if last >= 0 else ""
    # TensorFlow wraps its functions, and takes their frames out of a traceback.
    if _TENSORFLOWS_CHECKS.search(called) or (
        _SPREADS_A_SHAPE.search(called) and WRONG_CALL.search(str(error))
    ):
        return True
    step = steps[-1]
    if last == len(steps) - 1:
        instruction = instruction_at(step)
        if instruction == "RAISE_VARARGS":
            return True
        if instruction.startswith("UNPACK"):
            return isinstance(error, ValueError) and _unpacks_a_shape(step)
    return _is_in_an_extension(step) and not NATIVE_ACCIDENT.search(str(error))


def instruction_at(step: TracebackType) -> str:
    return dis.opname[step.tb_frame.f_code.co_code[step.tb_lasti]]


def _unpacks_a_shape(step: TracebackType) -> bool:
    source = getattr(statement_at(step), "value", None)
    if isinstance(source, ast.Name):
        held = step.tb_frame.f_locals.get(source.id, ())
        return "Shape" in type(held).__name__ or (
            isinstance(held, tuple | list) and all(isinstance(size, int) for size in held)
        )
    return source is None or bool(_SHAPE.search(ast.unparse(source)))


def _is_in_an_extension(step: TracebackType) -> bool:
    """Native code leaves no frames, so its TORCH_CHECK is known by the function that was being called."""
    frame = step.tb_frame
    if frame.f_globals.get("__name__") == "torch._ops":
        operator = frame.f_locals.get("self")
        return hasattr(operator, "_op") and not str(operator).startswith(("aten.", "prims."))
    with contextlib.suppress(SyntaxError, AttributeError, KeyError):
        name, *attributes = ast.unparse(ast.parse(expression_at(step), mode="eval").body.func).split(".")  # type: ignore[attr-defined]
        callee = functools.reduce(getattr, attributes, {**frame.f_globals, **frame.f_locals}[name])
        return inspect.isbuiltin(callee) and not is_library(callee.__module__ or "builtins")
    return False


def _compiler_reason(error: Any) -> str | None:
    """Triton's message is mostly the kernel's source. Its reason is in the innermost error."""
    if not any(kind.__name__ == "CompilationError" for kind in type(error).__mro__):
        return None
    chain = _chain(error)
    reasons = [getattr(each, "error_message", None if hasattr(each, "src") else str(each)) for each in chain]
    reason = next(filter(None, reversed(reasons)), "a static assertion failed")
    innermost = next(each for each in reversed(chain) if hasattr(each, "src"))
    number, lines = getattr(error.node, "lineno", 0), str(error.src).splitlines()
    line = f", in `{lines[number - 1].strip()}`" if 0 < number <= len(lines) else ""
    return f"{type(innermost).__name__}: {' '.join(reason.split())[:300]}{line}"


def _chain(error: BaseException | None) -> list[BaseException]:
    found: list[BaseException] = []
    while error is not None and error not in found:
        found.append(error)
        error = error.__cause__ or error.__context__
    return found
