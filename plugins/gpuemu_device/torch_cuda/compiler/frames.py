"""Dynamo compiling one frame for the emulated GPU, and saying so wherever it gives up."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch._dynamo import convert_frame, exc
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._dynamo.variables.torch_function import SymbolicTorchFunctionState

from gpuemu_core.sdk.basics import one_line
from gpuemu_device.patches import PatchSet, around
from gpuemu_device.recording import emulating, unsupported
from gpuemu_device.torch_cuda.compiler import guards, variables
from gpuemu_device.torch_cuda.compiler.scope import compiling
from gpuemu_device.torch_cuda.modes import FUNCTION_MODES, is_compiling
from gpuemu_device.torch_cuda.placement import PLACEMENT, Placement

# Their frames run beneath the program's, and stand for native code.
_EMULATOR = ("gpuemu_device.", "gpuemu_triton.", "gpuemu_cuda.", "gpuemu_ptx.")

_FAILURES = (exc.BackendCompilerFailed, exc.InternalTorchDynamoError)


def compile_frame(callback: Callable[..., Any], frame: Any, *args: Any) -> Any:
    if str(frame.f_globals.get("__name__")).startswith(_EMULATOR):
        return ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    session = emulating()
    if session is None:
        return callback(frame, *args)
    if torch._dynamo.compiled_autograd.in_compiled_autograd_region:
        raise unsupported("compiled autograd cannot be emulated")
    known = len(session.raised)
    try:
        with compiling(session), _PATCHES:
            return callback(frame, *args)
    except Exception as error:
        if session.raised[known:]:
            raise session.raised[known] from None  # by its own name, without Dynamo's wrapping
        if session.request.spans == "program" and isinstance(error, _FAILURES):
            unsupported(f"torch.compile failed: {one_line(error)}")  # the program may go on without it
        raise


def _compile(original: Callable[..., Any], code: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(code, *args, **kwargs)
    except (exc.Unsupported, exc.UserError):  # a graph break, as on a GPU
        raise
    except Exception as error:
        session = emulating()
        if is_compiling() and session and not session.raised and torch._dynamo.config.suppress_errors:
            unsupported(f"torch.compile ran {code.co_name} eagerly under suppress_errors: {one_line(error)}")
        raise


def _limit(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What was compiled for the CPU or another arch counts towards it, so a GPU might not be there yet."""
    is_exceeded, name = original(*args, **kwargs)
    if is_exceeded and is_compiling():
        unsupported(f"torch.compile has reached its {name}, and runs the function eagerly from here on")
    return is_exceeded, name


def _call_backend(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    compiled = original(*args, **kwargs)

    def run(*inputs: Any) -> Any:
        if session := emulating():
            session.compiled_code_ran = True
        return compiled(*inputs)

    return run if is_compiling() else compiled


def _trace(original: Callable[[Any], None], translator: Any) -> None:
    """Dynamo has taken the modes off. But it and its backends ask real tensors where they are, and make some."""
    with FUNCTION_MODES.holding(PLACEMENT) if is_compiling() else nullcontext():
        original(translator)


def _has_modes(original: Callable[[Any], bool], state: Any) -> bool:
    """The emulator's is nothing to trace."""
    if not is_compiling():
        return original(state)
    return any(mode.python_type() is not Placement for mode in state.mode_stack)


_PATCHES = PatchSet(
    [
        around(convert_frame, "_compile", _compile),
        around(convert_frame, "exceeds_recompile_limit", _limit),
        around(OutputGraph, "call_user_compiler", _call_backend),
        around(InstructionTranslator, "run", _trace),
        around(SymbolicTorchFunctionState, "in_torch_function_mode", _has_modes),
        *guards.patches(),
        *variables.patches(),
    ]
)
