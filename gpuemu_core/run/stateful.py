"""A campaign's kernel and reference, where either is a module."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import UsageError
from gpuemu_core.infer.pairing import pair
from gpuemu_core.infer.state import TRAINING, Habits, State, Weights, with_state_inputs
from gpuemu_core.inputs.case import plain_case
from gpuemu_core.model.calling import reference_arguments
from gpuemu_core.model.domains import OneOf
from gpuemu_core.model.op import Op
from gpuemu_core.model.parameters import parameters_of
from gpuemu_core.model.registration import suspended
from gpuemu_core.plugin.adapter import Adapter
from gpuemu_core.plugin.modules import Holder, Mode, Pair

_OWN_SHARE = 0.25
_PLAIN_SIZE = 16
Function = Callable[..., Any]


def with_state(kernel: Function, op: Op, adapter: Adapter) -> tuple[Function, Op]:
    """Where both are modules, their weights, buffers and mode become inputs of the op."""
    if (modules := adapter.modules()) is None:
        return kernel, op
    mine, theirs = modules.hold(kernel), modules.hold(op.reference, is_reference=True)
    if mine is None or theirs is None or op.reference is None:
        if theirs and op.reference:
            op = op.changed(reference=_function(op.reference, theirs))
        return _function(kernel, mine) if mine and mine.slots else kernel, op
    state, pairing = State(theirs), pair(theirs.slots, mine.slots)
    habits = _habits(state, op, adapter)
    notes = list(pairing.notes)
    # A kernel that lacks a random weight and is right must get it from elsewhere, where we cannot vary it.
    elsewhere = [name for name in pairing.missing if not state.slots[name].digest.startswith("=")]
    varied = [name for name in state.variable(habits, pairing) if name not in elsewhere]
    if may_be_copies := pairing.spare and pairing.pairs:
        # It may be a packed copy of a weight, which no campaign could keep up with.
        notes.append(f"the weights were not varied, since the kernel also holds {', '.join(pairing.spare)}")
    elif pairing.missing:
        notes.append(f"the kernel has no counterpart of {', '.join(pairing.missing)}")
    pairs = [each for each in pairing.pairs if each.source in varied]
    updated = [name for name in habits.updates if name in varied and name not in pairing.missing]
    kinds = {slot.name: slot.dtype for slot in mine.slots}
    own = {name: state.own[name] for name in varied}
    own |= {each.source: _narrowest(own[each.source], kinds[each.slot]) for each in pairs}
    # A kernel's own dropout cannot be turned off, so it is judged where there is none.
    modes = [mode for mode in state.modes if mode not in habits.drops_in]
    notes += ["dropout was off, in evaluation mode"] * (modes == [False] and bool(habits.drops_in))
    extended = with_state_inputs(op, own, updated, modes[0] if modes else theirs.training)
    domains = {
        name: Weights(values, name in habits.updates, 1.0 if may_be_copies else _OWN_SHARE)
        for name, values in own.items()
    }
    same = [Pair(name, name) for name in own]
    return _function(kernel, mine, own, pairs, updated, habits.drops_in), extended.changed(
        reference=_function(op.reference, theirs, own, same, updated, habits.drops_in),
        domains={**op.domains, **domains, TRAINING: OneOf(tuple(modes or [theirs.training]))},
        no_grad=extended.no_grad | {name for name in own if not state.slots[name].trainable},
        notes=(*op.notes, *notes),
    )


def _narrowest(values: np.ndarray, dtype: str) -> np.ndarray:
    """A reference is often made double by hand."""
    return (
        dtypes.round_to(dtypes.widen(values), dtype)
        if dtypes.unit(dtype) > dtypes.unit(values.dtype.name)
        else values
    )


def _habits(state: State, op: Op, adapter: Adapter) -> Habits:
    with contextlib.suppress(UsageError), suspended():
        inputs = plain_case(op, _PLAIN_SIZE, op.dtypes[0]).inputs
        names = [name for name, value in inputs.items() if isinstance(value, np.ndarray)]
        return state.habits(
            adapter,
            [inputs[name] for name in names],
            lambda arrays: reference_arguments(op, {**inputs, **dict(zip(names, arrays, strict=True))}),
        )
    return Habits()


def _function(
    module: Function,
    holder: Holder,
    names: Collection[str] = (),
    pairs: Sequence[Pair] = (),
    updated: Sequence[str] = (),
    drops_in: Collection[bool] = (),
) -> Function:

    def call(*arguments: Any, **keywords: Any) -> Any:
        training = keywords.pop(TRAINING, None)
        mode = Mode(training, training not in drops_in)
        state = {name: keywords.pop(name) for name in names}
        result, buffers = holder.call(arguments, keywords, state, pairs, mode, updated)
        return (result, buffers) if updated else result

    if (parameters := parameters_of(module)) is not None:
        vars(call)["__signature__"] = inspect.Signature(parameters)
    call.__name__, call.__module__ = type(module).__name__, type(module).__module__
    return call
