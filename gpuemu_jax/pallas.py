"""Pallas kernels without an accelerator. This rests on Pallas's private modules: tests/jax is the canary."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax._src.interpreters import mlir
from jax._src.pallas import hlo_interpreter, pallas_call
from jax._src.pallas.mosaic import tpu_info

from gpuemu_core.sdk.basics import KernelFault, Unsupported, one_line
from gpuemu_core.sdk.kernels import Report
from gpuemu_jax import hearing
from gpuemu_jax.grid.devices import MOSAIC_GPU, TPU, Params, devices_for
from gpuemu_jax.grid.launch import unsupported
from gpuemu_jax.grid.survey import survey

_INTERPRETERS = {TPU: "pltpu.InterpretParams", MOSAIC_GPU: "plgpu.InterpretGPUParams"}
_lower_as_jax_does = pallas_call._pallas_call_lowering


@functools.cache
def allow_on_cpu() -> None:
    """From now on the CPU runs a kernel that it would refuse. Other platforms are not affected."""

    def lower_a_mesh(context: Any, *operands: Any, **params: Any) -> Any:
        is_for_the_cpu = tuple(context.module_context.platforms) == ("cpu",)
        return (_lower if is_for_the_cpu else _lower_as_jax_does)(context, *operands, **params)

    mlir.register_lowering(pallas_call.pallas_call_p, _lower, platform="cpu")
    pallas_call._pallas_call_lowering = lower_a_mesh  # `pl.kernel` calls it by this name.
    # `emit_pipeline` and others ask which TPU they are being traced for.
    tpu_info.registry.setdefault(
        "cpu", lambda: tpu_info.get_tpu_info_for_chip(tpu_info.ChipVersion.TPU_V5E, 1)
    )


@contextlib.contextmanager
def sanitizing(report: Report) -> Iterator[None]:
    """Faults go to `report` alone, since XLA would turn them into text."""
    allow_on_cpu()
    with hearing.fuzzing(report):
        yield


def _lower(context: Any, *operands: Any, **params: Any) -> Any:
    if params["interpret"] and not hearing.listeners():
        return _lower_as_jax_does(context, *operands, **params)
    if feature := unsupported(params):
        run = functools.partial(_in_jax, params, feature)
    else:
        run = functools.partial(_in_numpy, params)
    try:
        return mlir.lower_fun(run, multiple_results=True)(context, *operands)
    except NotImplementedError as error:
        hearing.tell(_cannot_run(error))
        raise


def _cannot_run(error: Exception) -> Unsupported:
    if isinstance(error, Unsupported):
        return error
    return Unsupported(f"this Pallas kernel cannot run on a CPU: {one_line(error)}")


def _interpreted(params: Params, *operands: Any) -> list[Any]:
    """By JAX's own: the plain interpreter, unless the kernel asks for that of a device."""
    asked, rest = params["interpret"], {name: params[name] for name in params if name != "interpret"}
    if not hasattr(asked, "detect_races"):
        return list(hlo_interpreter.pallas_call_hlo_interpret(*operands, **rest))
    return list(
        _module(asked, "interpret_pallas_call").interpret_pallas_call(
            *operands, interpret_params=asked, **rest
        )
    )


def _module(asked: object, name: str) -> Any:
    return importlib.import_module(f"{type(asked).__module__.rpartition('.')[0]}.{name}")


def _in_jax(params: Params, feature: str, *operands: Any) -> list[Any]:
    """A device's interpreter has threads, chips and a race detector. The plain one can vouch for nothing."""
    asked, kernel = params["interpret"], params["jaxpr"].debug_info.func_name
    if not hearing.listeners():
        return _interpreted(params, *operands)
    if not hasattr(asked, "detect_races"):
        reason = f"{kernel} is a Pallas kernel with {feature}, which gpuemu cannot run as a device does"
        if spelling := _INTERPRETERS.get(devices_for(params)[0]):
            reason += f"; JAX may, with interpret={spelling}()"
        _when_ready(lambda: hearing.tell(Unsupported(reason)), [])
        try:
            return _interpreted(params, *operands)
        except Exception as error:
            raise Unsupported(reason) from error

    def tell_of_races() -> None:
        is_gpu = "mosaic_gpu" in type(asked).__module__
        state = (
            _module(asked, "gpu_callbacks").get_races()
            if is_gpu
            else _module(asked, "interpret_pallas_call").races
        )
        if state.races_found:
            message = f"{kernel}: JAX's interpreter found a race, and printed the two accesses"
            hearing.tell(KernelFault("race", message, {"kernel": kernel}))
        hearing.tell(Warning(f"{kernel} has {feature}, so it had only the checks of JAX's own interpreter"))

    results = _interpreted({**params, "interpret": dataclasses.replace(asked, detect_races=True)}, *operands)
    _when_ready(tell_of_races, results)
    return results


def _when_ready(function: Callable[[], None], arrays: Any) -> None:
    """In every run of the program. What is said while compiling would be said only once."""
    jax.debug.callback(
        lambda *_: function(), *(x.ravel()[:1] for x in arrays if isinstance(x.dtype, np.dtype))
    )


def _in_numpy(params: Params, *operands: Any) -> list[Any]:
    results = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in params["out_avals"]]
    avals = [jax.typeof(x) for x in operands]
    # A live program that asked for an interpreter ran without gpuemu, and must go on running with it.
    must_go_on = bool(params["interpret"]) and not hearing.is_fuzzing()

    # In pairs of words: on XLA's threads x64 is off, and JAX would narrow 64-bit values on their way in and out.
    def run(*arrays: Any) -> list[np.ndarray]:
        typed = [
            np.array(x).reshape(-1).view(a.dtype).reshape(a.shape) for x, a in zip(arrays, avals, strict=True)
        ]
        try:
            found, is_stopped = _surveyed(params, typed), False
        except Exception as error:  # One that is no fault is the emulator's, and says nothing of the kernel.
            hearing.tell(error if isinstance(error, KernelFault) else _cannot_run(error))
            if not (must_go_on or hearing.is_fuzzing()):
                raise
            found, is_stopped = [np.zeros(result.shape) for result in results], True
        carried = [
            np.array(x, r.dtype, order="C").reshape(-1).view(_carrier(r).dtype).reshape(_carrier(r).shape)
            for x, r in zip(found, results, strict=True)
        ]
        return [np.array(is_stopped), *carried]

    shapes = [jax.ShapeDtypeStruct((), bool), *map(_carrier, results)]
    is_stopped, *carried = jax.pure_callback(run, shapes, *(_bitcast(x, _carrier(x).dtype) for x in operands))
    ours = [_bitcast(x, result.dtype) for x, result in zip(carried, results, strict=True)]
    if must_go_on:
        return list(jax.lax.cond(is_stopped, lambda: _interpreted(params, *operands), lambda: ours))
    return ours


def _surveyed(params: Params, operands: list[np.ndarray]) -> list[np.ndarray]:
    with np.errstate(all="ignore"):
        outcome = survey(params, operands)
    if outcome.fault is not None:
        raise outcome.fault
    for listener in hearing.listeners():
        for warning in outcome.warnings:
            listener.report(Warning(warning))
        listener.rule_out(outcome.ruled_out)
    return list(outcome.results)


def _carrier(array: Any) -> Any:
    if array.dtype.itemsize == 8 and array.dtype.kind != "c":
        return jax.ShapeDtypeStruct((*array.shape, 2), np.uint32)
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _bitcast(array: Any, dtype: Any) -> Any:
    return array if array.dtype == dtype else jax.lax.bitcast_convert_type(array, dtype)
