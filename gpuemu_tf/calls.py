"""From a call of a `tf.function` to its check."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Mapping, Sequence
from types import CodeType
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import function_type_utils

from gpuemu_core.sdk.kernels import Form, Unchecked
from gpuemu_core.sdk.live import Observer, ProgramCheck, Request
from gpuemu_core.sdk.saving import Made, Slot, Unsaved
from gpuemu_tf.twin import GraphProgram, tensors_in

# The code of functions that have a decorator or a named watch, which `auto` leaves to those.
NAMED: set[CodeType] = set()


def is_compiled(kernel: Any) -> bool:
    return isinstance(kernel, tf.types.experimental.PolymorphicFunction)


def concrete_call(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, list[Any]]:
    """The kernel's own trace for these arguments, and the tensors that it takes, captured ones included."""
    try:
        if _is_method(kernel, args):
            kernel, args = kernel.__get__(args[0], type(args[0])), args[1:]
        concrete = kernel.get_concrete_function(*args, **kwargs)
        bound = function_type_utils.canonicalize_function_inputs(args, kwargs, concrete.function_type)
        return concrete, [*concrete.function_type.unpack_inputs(bound), *concrete.captured_inputs]
    except Exception as error:  # The caller is about to get it from the kernel itself.
        raise Unchecked("the kernel raised") from error


def check_of(
    program: GraphProgram,
    flat: Sequence[Any],
    observer: Observer,
    request: Request,
    arguments: Mapping[str, Any] | None = None,
) -> ProgramCheck:
    """Just before the call."""
    return ProgramCheck(
        program,
        program.arrays(flat, program.variables_now(flat)),
        lambda result: program.made_by(flat, tensors_in(result)),
        observer,
        request,
        overwritten=program.written,
        arguments=arguments,
    )


def as_called(kernel: Any, signature: Any, program: GraphProgram, slots: Sequence[Slot]) -> Made:
    """The call of the user's own function, from the signature of its trace."""
    known, places = dict(zip(program.sources, slots, strict=True)), itertools.count()

    def argument(given: Any) -> Any:
        if not isinstance(given, tf.TypeSpec | tf.Variable):
            return given
        if type(given) is not tf.TensorSpec or given.dtype.is_complex:
            raise Unsaved("an argument is no plain tensor")
        shape = tuple(size or 1 for size in given.shape)
        return known.get(next(places)) or Slot(Form(shape, given.dtype.name))

    if kernel is None or signature is None:
        raise Unsaved("its function is not known")
    return Made(kernel, *tf.nest.map_structure(argument, signature))


def _is_method(kernel: Any, args: Sequence[Any]) -> bool:
    """A method is traced for each instance by itself, and its graph does not take the instance."""
    member = inspect.getattr_static(type(args[0]), getattr(kernel, "__name__", ""), None) if args else None
    return member is not None and getattr(member, "__wrapped__", None) is kernel
