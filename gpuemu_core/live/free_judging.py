"""Describing one observed call as an op, so that the judge can take it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import BrokenReference, Undefined, one_line
from gpuemu_core.base.rng import Rng
from gpuemu_core.live import checks, trees
from gpuemu_core.live.checks import Finding, same_bits
from gpuemu_core.live.eager_promises import unlike_eager
from gpuemu_core.live.rows import Rows
from gpuemu_core.model.expressions import parse_expression
from gpuemu_core.model.observation import Observation
from gpuemu_core.model.op import Op
from gpuemu_core.model.signature import Param
from gpuemu_core.model.verdict import Verdict, failed, inconclusive
from gpuemu_core.oracle.judge import judge
from gpuemu_core.plugin.adapter import Adapter, Arithmetic, FlatFunction
from gpuemu_core.plugin.live import Form, Function, Unchecked

# The oracle spends several runs of the reference on each input that it varies, and a model has hundreds.
# The rest are held as they are: rounding in the steps that use them is still allowed for.
_MOST_VARIED, _FEWEST_VARIED = 8, 3
_MOST_DESCRIBED = 24

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Observed:
    before: Arrays
    after: Arrays  # the inputs that the kernel could have written to
    returned: Arrays
    forms: Mapping[str, Form]
    scalars: Mapping[str, Any]
    order: Sequence[str]  # the kernel's parameters
    constant: Collection[str]
    shared: Collection[str]  # inputs that are views of the same memory
    precision: str | None
    unexplained: Sequence[str]
    numbers: Collection[str]  # results that were Python numbers, and so have no dtype


@dataclass(frozen=True)
class Reference:
    call: Function  # takes a mapping of the framework's arrays
    adapter: Adapter
    kernel: str
    plain: Collection[str]  # inputs that stay in numpy

    def results(self, arrays: Mapping[str, Any], inputs: Arrays) -> dict[str, Any]:
        return dict(
            trees.results(self.call({**arrays, **{name: inputs[name].copy() for name in self.plain}}))
        )

    def as_written(self, inputs: Arrays) -> Arrays:
        """What it returns in the kernel's own dtypes; nothing if it cannot run so on a CPU."""
        try:
            return self.run(inputs, (), widened=False)[0]
        except (BrokenReference, Unchecked, Undefined):
            return {}

    def run(self, inputs: Arrays, watched: Collection[str], *, widened: bool = True) -> tuple[Arrays, Arrays]:
        """What it returns, and those of the watched inputs that it writes to."""
        names = [name for name in inputs if name not in self.plain]
        watched = [name for name in watched if name in names]
        paths: list[str] = []

        def flat(*given: Any) -> list[Any]:
            arrays = dict(zip(names, given, strict=True))
            found = self.results(arrays, inputs)
            paths[:] = found
            return [*found.values(), *(arrays[name] for name in watched)]

        try:
            given = [dtypes.widen(inputs[name]) if widened else inputs[name] for name in names]
            values = self.adapter.evaluate(flat, given, Arithmetic(widened=widened))
        except (Unchecked, Undefined, MemoryError):
            raise
        except Exception as error:
            message = f"the reference of {self.kernel} failed, not the kernel: {one_line(error)}"
            raise BrokenReference(message) from error
        found = dict(zip([*paths, *watched], map(np.asarray, values), strict=True))
        written = {
            name: found[name] for name in watched if not same_bits(found[name], dtypes.widen(inputs[name]))
        }
        return {path: found[path] for path in paths}, written


def judge_observed(
    reference: Reference, observed: Observed, rows: Rows, adjust: Callable[[Op], Op], *, is_twin: bool
) -> Finding:
    judging = _Judging(reference, observed, adjust, is_twin)
    try:
        verdict = rows.judged(judging.verdict, lambda inputs: reference.run(inputs, ())[0], observed.before)
    except Undefined as reason:
        verdict = inconclusive(str(reason))
    return Finding(verdict, judging.op, reference.adapter.name, observed.before, judging.outputs)


class _Judging:
    def __init__(
        self, reference: Reference, observed: Observed, adjust: Callable[[Op], Op], is_twin: bool
    ) -> None:
        self._reference, self._observed, self._adjust, self._is_twin = reference, observed, adjust, is_twin
        self.op: Op | None = None
        self.outputs: Arrays = {}

    def verdict(self) -> Verdict:
        reference, observed = self._reference, self._observed
        if len(observed.before) == len(reference.plain) and (observed.before or not self._is_twin):
            raise Unchecked("no arrays")
        # First, so that any cache which the code fills gets what the program would have put there.
        is_eager = self._is_twin and hasattr(reference.call, "is_strict")
        native = reference.as_written(observed.before) if is_eager else {}
        returned, written = reference.run(observed.before, observed.after)
        changed = [name for name, now in observed.after.items() if not same_bits(now, observed.before[name])]
        if any(name in observed.shared for name in (*changed, *written)):
            raise Unchecked("inputs share memory")
        paired = self._paired(returned, written, changed)
        if isinstance(paired, Verdict):
            return paired
        self.outputs, expected = paired, {**observed.before, **written, **returned}
        varied = _varied(observed, reference.plain)
        self.op = op = self._describe(varied, {name: expected[name].shape for name in paired})
        held = [name for name in observed.before if name not in varied and name not in reference.plain]
        adapter = cast(Adapter, _Holding(reference.adapter, {name: observed.before[name] for name in held}))

        def function(*given: Any) -> list[Any]:
            arrays = dict(zip(varied, given, strict=True)) | cast(_Holding, adapter).current
            found = arrays | reference.results(arrays, observed.before)
            return [found[name] for name in paired]

        values = {name: observed.before[name] for name in varied}
        observation = Observation(list(paired.values()), framework_precision=observed.precision)

        def judge_as(op: Op) -> Verdict:
            return judge(op.changed(reference=function), values, observation, adapter, check_dtypes=False)

        try:
            verdict = judge_as(op) if self._is_twin else checks.allowing_tf32(judge_as, op, observed.forms)
        finally:
            vars(adapter).clear()  # A cycle would keep a model's weights until the collector next runs.
        if verdict.status == "fail":
            again = reference.run(observed.before, ())[0]
            if not all(
                np.allclose(again[n], v, rtol=1e-9, atol=0, equal_nan=True) for n, v in returned.items()
            ):
                raise Unchecked("random")
        elif native and vars(reference.call)["is_strict"] and observed.precision in (None, "tf32"):
            unlike = unlike_eager(observed.before, paired, native, returned, observed.numbers)
            verdict = verdict if unlike is None else unlike
        doubt = checks.not_seen(observed.unexplained) or getattr(reference.call, "doubt", None)
        if verdict.kind == "shape" and not doubt and self._is_sized_by_values(returned):
            doubt = "rounding can change how many elements it has"
        return checks.doubted(verdict, doubt)

    def _is_sized_by_values(self, returned: Arrays) -> bool:
        """As after a mask or `unique`, where an element can lie within rounding error of a threshold."""
        before, narrowest = self._observed.before, self._narrowest() or "float32"
        rng, step = Rng(0, "sizes"), 4 * dtypes.unit(narrowest)
        noise = {name: step * rng.gaussian(a.shape) for name, a in before.items() if dtypes.is_float(a.dtype)}
        runs = [self._reference.as_written(before) or returned]
        for sign in (1, -1):
            moved = {name: dtypes.widen(before[name]) * (1 + sign * by) for name, by in noise.items()}
            runs.append(self._reference.run({**before, **moved}, ())[0])
        return any([a.shape for a in run.values()] != [a.shape for a in returned.values()] for run in runs)

    def _paired(self, returned: Arrays, written: Arrays, changed: Sequence[str]) -> Arrays | Verdict:
        """The kernel's value for each of the reference's outputs, under the reference's name for it."""
        got, after = self._observed.returned, self._observed.after
        actual = {name: got[name] for name in returned} if returned.keys() <= got.keys() else None
        actual = actual or dict(zip(returned, got.values(), strict=False))
        if self._is_twin:
            actual |= {name: after[name] for name in (*written, *changed)}
        else:
            actual |= self._in_place(returned or written, actual, changed)
            actual |= {
                name: after[name]
                for name in written
                if self._is_state(name, changed, actual, returned, written)
            }
        if got and (missing := returned.keys() - actual.keys()):
            return failed("shape", f"the kernel returned {len(got)} of {len(got) + len(missing)} outputs")
        return actual or inconclusive("nothing was returned or written that the reference could judge")

    def _in_place(self, answers: Arrays, found: Arrays, changed: Sequence[str]) -> Arrays:
        """Either side may write where the other returns."""
        got, after = self._observed.returned, self._observed.after
        buffers = [name for name in after if name.lstrip("_") in checks.BUFFERS]
        spare = dict(list(got.items())[len(found) :]) | {name: after[name] for name in (*buffers, *changed)}
        paired = {}
        for name in (name for name in answers if name not in found):
            fits = [each for each, values in spare.items() if values.shape == answers[name].shape]
            fits = [each for each in fits if each not in answers or each == name]
            chosen = name if name in fits and (len(answers) > 1 or not got) else next(iter(fits), None)
            if chosen is not None or name in after:
                paired[name] = after[name] if chosen is None else spare.pop(chosen)
        return paired

    def _is_state(
        self, name: str, changed: Sequence[str], actual: Arrays, returned: Arrays, written: Arrays
    ) -> bool:
        """Whether both update this input beside their results. One alone may be using it as scratch space."""
        now = self._observed.after[name]
        is_result = any(same_bits(now, value) for value in actual.values())
        is_result = is_result or any(same_bits(written[name], value) for value in returned.values())
        return bool(returned) and name in changed and not is_result

    def _describe(self, varied: Sequence[str], outputs: Mapping[str, tuple[int, ...]]) -> Op:
        observed = self._observed
        inputs = [
            _param(name, observed.before[name].shape, observed.before[name].dtype.name) for name in varied
        ]
        results = [_param(name, shape, self.outputs[name].dtype.name) for name, shape in outputs.items()]
        op = Op("x[] -> []", abs, name="eager" if self._is_twin else "reference")
        op = op.changed(inputs=tuple(inputs), outputs=tuple(results), signature=self._signature(results))
        main = next((a.dtype.name for a in observed.before.values() if dtypes.is_float(a.dtype)), "float32")
        op = op.changed(dtypes=(main,), precision=self._narrowest() if self._is_twin else None)
        return self._adjust(op)

    def _narrowest(self) -> str | None:
        """Compiled code may round every step to any dtype that its source uses."""
        observed = self._observed
        names = [array.dtype.name for array in (*observed.before.values(), *self.outputs.values())]
        asked = [observed.precision, getattr(self._reference.call, "precision", None)]
        formats = [*filter(dtypes.is_differentiable, names), *filter(None, asked), "float32"]
        narrowest = max(formats, key=dtypes.unit)
        return None if narrowest == "float32" else narrowest

    def _signature(self, results: Sequence[Param]) -> str:
        """For the record, with the call's real shapes."""
        observed = self._observed
        items = {name: f"{name}{list(form.shape)}: {form.dtype}" for name, form in observed.forms.items()}
        items |= {name: f"{name}: {type(v).__name__} = {v!r}" for name, v in observed.scalars.items()}
        ordered = [items.pop(name) for name in observed.order if name in items] + list(items.values())
        outputs = [
            p.name if p.name in observed.before else f"{p.name}{list(p.shape({}))}: {p.dtypes[0]}"
            for p in results
        ]
        return f"{', '.join(ordered[:_MOST_DESCRIBED])} -> {', '.join(outputs[:_MOST_DESCRIBED])}"


class _Holding:
    """An adapter that hands the reference some more arrays than the oracle knows of, through `current`."""

    def __init__(self, adapter: Adapter, held: Arrays) -> None:
        self._adapter, self._held = adapter, held
        self._wide = [dtypes.widen(array) for array in held.values()]
        self.current: dict[str, Any] = {}
        # Some adapters trace a function once and know it again by its identity.
        self._extended: dict[FlatFunction, FlatFunction] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._adapter, name)

    def evaluate(self, function: FlatFunction, arrays: Sequence[np.ndarray], arithmetic: Arithmetic) -> Any:
        held = self._wide if arithmetic.widened else list(self._held.values())
        extended = self._extended.setdefault(function, self._extend(function))
        return self._adapter.evaluate(extended, [*held, *arrays], arithmetic)

    def _extend(self, function: FlatFunction) -> FlatFunction:
        def extended(*given: Any) -> Sequence[Any]:
            self.current = dict(zip(self._held, given, strict=False))
            try:
                return function(*given[len(self._held) :])
            finally:
                self.current = {}

        return extended


def _varied(observed: Observed, plain: Collection[str]) -> list[str]:
    arrays = {name: array for name, array in observed.before.items() if name not in plain}
    floats = [name for name, array in arrays.items() if dtypes.is_float(array.dtype)]
    varied = [name for name in floats if name not in observed.constant][:_MOST_VARIED]
    # With no float to vary, as in a model that takes token ids, the oracle would allow for no rounding.
    spare = sorted((name for name in floats if name not in varied), key=lambda name: arrays[name].size)
    varied += spare[: max(0, _FEWEST_VARIED - len(varied))]
    return varied + [name for name in arrays if name not in floats]


def _param(name: str, shape: Sequence[int], dtype: str) -> Param:
    # The text is what a message calls the axis.
    axes = (replace(parse_expression(size), text=f"axis {at}") for at, size in enumerate(shape))
    return Param(name, tuple(axes), dtypes=(dtype,))
