"""Pallas kernels without an accelerator. This rests on Pallas's private modules: tests/jax is the canary."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from jax._src.interpreters import mlir
from jax._src.pallas import pallas_call

from gpuemu_core.sdk.basics import KernelFault, Undefined, Unsupported, one_line
from gpuemu_core.sdk.kernels import Arithmetic, DeviceRecord, Report, Witness
from gpuemu_core.sdk.live import with_reports
from gpuemu_jax.interpreter import grid

# One for each call that is being fuzzed. Not per thread: kernels run on XLA's threads.
_reports: list[Report] = []
# Of the live calls that this thread is inside. Another thread's fault is no fault of theirs.
_witnesses: ContextVar[tuple[PallasWitness, ...]] = ContextVar("gpuemu_witnesses", default=())


@functools.cache
def allow_on_cpu() -> None:
    """From now on the CPU runs a kernel that it would refuse. Other platforms are not affected."""
    mlir.register_lowering(pallas_call.pallas_call_p, _lower, platform="cpu")


@contextlib.contextmanager
def sanitizing(report: Report) -> Iterator[None]:
    """Faults go to `report` alone, since XLA would turn them into text."""
    allow_on_cpu()
    _reports.append(report)
    try:
        yield
    finally:
        _reports.pop()


class PallasWitness(Witness):
    """Hears of a live call's faults, which are raised as ever, and which its wrapper may catch."""

    def __init__(self) -> None:
        self.heard: list[KernelFault | Unsupported] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        token = _witnesses.set((*_witnesses.get(), self))
        try:
            yield
        finally:
            _witnesses.reset(token)

    def record(self) -> DeviceRecord:
        return with_reports(DeviceRecord(), self.heard)


def _tell(error: KernelFault | Unsupported) -> None:
    for witness in _witnesses.get():
        witness.heard.append(error)
    if _reports:
        _reports[-1](error)


def _lower(context: Any, *operands: Any, interpret: Any, **params: Any) -> Any:
    # JAX's plain interpreter moves a window that is out of bounds back inside, which can hide the fault.
    if (not interpret or (interpret is True and _reports)) and not grid.unsupported(params):
        return mlir.lower_fun(functools.partial(_in_numpy, params), multiple_results=True)(context, *operands)
    try:
        return pallas_call._pallas_call_lowering(context, *operands, interpret=interpret or True, **params)
    except NotImplementedError as error:
        if not interpret:
            _tell(Unsupported(f"this Pallas kernel cannot run on a CPU: {one_line(error)}"))
        raise


def _in_numpy(params: dict[str, Any], *operands: Any) -> Any:
    results = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in params["out_avals"]]

    # In pairs of words: on XLA's threads x64 is off, and JAX would narrow 64-bit values on their way in and out.
    def run(*arrays: Any) -> list[np.ndarray]:
        typed = [
            np.array(x).reshape(-1).view(a.dtype).reshape(a.shape) for x, a in zip(arrays, avals, strict=True)
        ]
        try:
            with np.errstate(all="ignore"):
                found = grid.launch(Arithmetic(widened=False), params, typed)
        except (KernelFault, Undefined, NotImplementedError) as error:
            _tell(error if isinstance(error, KernelFault) else Unsupported(str(error)))
            if not _reports:
                raise
            found = [np.zeros(result.shape) for result in results]
        pairs = zip(found, results, strict=True)
        return [
            np.array(x, r.dtype, order="C").reshape(-1).view(_carrier(r).dtype).reshape(_carrier(r).shape)
            for x, r in pairs
        ]

    avals = [jax.typeof(x) for x in operands]
    carried = jax.pure_callback(
        run, [_carrier(r) for r in results], *(_bitcast(x, _carrier(x).dtype) for x in operands)
    )
    return [_bitcast(x, result.dtype) for x, result in zip(carried, results, strict=True)]


def _carrier(array: Any) -> Any:
    if array.dtype.itemsize == 8 and array.dtype.kind != "c":
        return jax.ShapeDtypeStruct((*array.shape, 2), np.uint32)
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _bitcast(array: Any, dtype: Any) -> Any:
    return array if array.dtype == dtype else jax.lax.bitcast_convert_type(array, dtype)
