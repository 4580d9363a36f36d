"""The reference's side of an examination: the inputs of each step, and what is right for them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpuemu_core.adapters import to_host
from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import BrokenReference, one_line
from gpuemu_core.base.rng import Rng
from gpuemu_core.candidates.plans import OWN, Step
from gpuemu_core.candidates.requests import Output, Request, scalars_in
from gpuemu_core.infer.calls import same_bits
from gpuemu_core.infer.examples import inferred_kinds
from gpuemu_core.infer.families import Family, Sizes, array_names, arrays_in, strides_of, with_arrays
from gpuemu_core.infer.kinds import OfKind
from gpuemu_core.infer.pairing import Pairing
from gpuemu_core.infer.state import TRAINING, Habits, State, Weights
from gpuemu_core.model.domains import Draw
from gpuemu_core.plugin.adapter import Arithmetic
from gpuemu_core.plugin.modules import Mode, Pair

_OTHER_SCALAR = 0.75  # It keeps a sign, and a share below 1.


class Scene:
    """The reference at some sizes."""

    def __init__(self, family: Family, sizes: Sizes) -> None:
        self.reference, modules = family.reference(sizes), family.adapter.modules()
        holder = modules.hold(self.reference, is_reference=True) if modules else None
        self._modules = modules
        self.state = State(holder) if holder else None

    def function(
        self, request: Request, template: Sequence[Any], *, dropout: bool = False
    ) -> Callable[..., Any]:
        quiet = replace(request, mode=replace(request.mode, dropout=dropout))
        pairs = [Pair(name, name) for name in request.state]
        call = quiet.function(self.reference, self.state.holder if self.state else None, template, pairs)
        if (spread := request.spread) and (modules := self._modules):
            return lambda *arrays, **state: spread.cropped(call(*arrays, **state), modules)
        return call


class Script:
    """What holds at every size, learnt from a few calls at small ones."""

    def __init__(self, family: Family, sizes: Sizes) -> None:
        self.family = family
        self.scene = functools.lru_cache(2)(lambda key: Scene(family, dict(key)))
        scene, self.template = self.at(sizes), family.arguments(sizes, 0)
        self.names = array_names(scene.reference, self.template)
        inputs = self.inputs(self.template)
        self.habits, self.modes = Habits(), [True]
        if scene.state:
            self.habits = scene.state.habits(
                family.adapter, list(inputs.values()), lambda arrays: (with_arrays(self.template, arrays), {})
            )
            # A candidate's own dropout cannot be turned off, so its first mode is one that has none.
            self.modes = sorted(scene.state.modes, key=lambda mode: mode in self.habits.drops_in)
        self._plain = Request(sizes, inputs, scalars_in(self.template), (), mode=Mode(self.modes[0]))
        self.drawn = family.drawn_weights(sizes)
        self.kinds = inferred_kinds(family, sizes)
        self._learn_results(inputs)

    def at(self, sizes: Sizes) -> Scene:
        return self.scene(tuple(sizes.items()))

    def inputs(self, arguments: Sequence[Any]) -> dict[str, np.ndarray]:
        return {
            name: to_host(each, name) for name, each in zip(self.names, arrays_in(arguments), strict=True)
        }

    def strides(self, arguments: Sequence[Any]) -> dict[str, tuple[int, ...]]:
        """Of the inputs that are not contiguous."""
        named = zip(self.names, arrays_in(arguments), strict=True)
        return {name: strides for name, each in named if (strides := strides_of(each))}

    def results(self, sizes: Sizes, inputs: Mapping[str, np.ndarray], *, widened: bool = True) -> list[Any]:
        """In its first mode, with its own weights. The inputs follow, as the call left them."""
        call = self.at(sizes).function(replace(self._plain, rewritten=()), self.template)

        def function(*arrays: Any) -> list[Any]:
            return [*call(*arrays, **{TRAINING: None}), *arrays]

        given = [dtypes.widen(each) if widened else each for each in inputs.values()]
        return self.family.adapter.evaluate(function, given, Arithmetic(widened=widened))

    def drawn_result(self, request: Request, *, dropout: bool) -> np.ndarray:
        """The first, with the request's weights and mode, and random numbers from its seed."""
        call = self.at(request.sizes).function(replace(request, updated=()), self.template, dropout=dropout)
        count, modules = len(request.inputs), self.family.adapter.modules()
        assert modules is not None

        def function(*arrays: Any) -> Any:
            return call(
                *arrays[:count], **dict(zip(request.state, arrays[count:], strict=True)), **{TRAINING: None}
            )

        given = list(map(dtypes.widen, (*request.inputs.values(), *request.state.values())))
        with modules.seeded(request.seed):
            return np.asarray(self.family.adapter.evaluate(function, given, Arithmetic())[0])

    def request(self, step: Step, arguments: Sequence[Any], pairing: Pairing | None) -> Request:
        """`pairing` is None if the candidate takes no weights from us."""
        training = self.modes[0] if step.training is None else step.training
        request = replace(
            self._plain,
            sizes=step.sizes,
            inputs=self._drawn(step, self.inputs(arguments)),
            strides=self.strides(arguments) if step.layout == "contiguous" and step.kept is None else {},
            scalars=[
                x * _OTHER_SCALAR if type(x) is float and step.varies == "scalars" else x
                for x in scalars_in(arguments)
            ],
            mode=Mode(training, step.dropout or training not in self.habits.drops_in),
            layout=step.layout,
            history=step.history,
            config=step.config,
            seed=step.seed,
        )
        if pairing is None or (state := self.at(step.sizes).state) is None:
            return request
        varied = state.variable(self.habits, pairing)
        values = {name: state.own[name] for name in varied}
        for name in varied if step.weights != OWN else ():
            weights = Weights(values[name], keeps_sign=name in self.habits.updates)
            values[name] = _rounded(weights.draw(_draw(step, name, values[name], OWN)), values[name])
        held = {each.source for each in pairing.pairs if each.held}
        hidden = {each.source for each in pairing.pairs if not each.held} - set(pairing.missing)
        return replace(
            request,
            state=values,
            pairs=[each for each in pairing.pairs if each.source in values],
            updated=[name for name in self.habits.updates if name in held],
            no_grad=[
                *request.no_grad,
                *(n for n in values if n in hidden - held or not state.slots[n].trainable),
            ],
        )

    def _drawn(self, step: Step, own: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if step.values == OWN:
            return own
        drawn, floats = dict(own), [n for n, kind in zip(own, self.kinds, strict=True) if kind != "labels"]
        for (name, values), kind in zip(own.items(), self.kinds, strict=True):
            # A second extreme input would often hide the first.
            leads = name in floats[:1] or Rng(step.seed, "families", name).chance(0.5)
            draw = _draw(step, name, values, step.values if leads else "gaussian")
            drawn[name] = _rounded(OfKind(kind, lambda draw: draw.inputs["own"]).draw(draw), values)
        return drawn

    def _learn_results(self, inputs: dict[str, np.ndarray]) -> None:
        sizes = self._plain.sizes
        try:
            self.results(sizes, inputs)
            results = self.results(sizes, inputs, widened=False)
        except Exception as error:
            raise BrokenReference(f"the reference raises on its own inputs: {one_line(error)}") from error
        after = dict(zip(inputs, results[-len(inputs) :], strict=True)) if inputs else {}
        written = [name for name in inputs if not same_bits(inputs[name], after[name])]
        results = results[: len(results) - len(inputs)]
        if not (results or written) or any(y is None or y.dtype.name not in dtypes.NAMES for y in results):
            raise BrokenReference("the reference returns no array of real numbers")
        names = ["output"] if len(results) == 1 else [f"output{at}" for at in range(len(results))]
        # An activation in place leaves its result in its input, which no caller counts on. A cache is a result.
        rewritten = [n for n in written if not any(same_bits(after[n], y) for y in results)]
        names, results = (
            [*names, *(f"{name} afterwards" for name in rewritten)],
            [*results, *map(after.get, rewritten)],
        )
        is_view = any(
            np.isin(y.flat[:64], x).all() for y in results for x in inputs.values() if x.dtype == y.dtype
        )
        self._plain = replace(
            self._plain,
            outputs=[Output(name, y.ndim, y.dtype.name) for name, y in zip(names, results, strict=True)],
            written=written,
            rewritten=rewritten,
            may_alias=bool(written) or is_view,
            no_grad=[name for name, kind in zip(inputs, self.kinds, strict=True) if kind == "labels"],
        )


def _draw(step: Step, name: str, own: np.ndarray, family: str) -> Draw:
    return Draw(own.shape, own.dtype.name, family, Rng(step.seed, "input", name), {}, {"own": own})


def _rounded(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    return values if values.dtype == like.dtype else dtypes.round_to(values, like.dtype.name)
