"""From a plain function and one observed call to all that the judge needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import BrokenReference, Undefined, one_line
from gpuemu_core.infer.excerpts import Part, alike, furthest_off, parts_of
from gpuemu_core.infer.holding import Holding
from gpuemu_core.infer.signatures import example, op_for
from gpuemu_core.model.op import Op
from gpuemu_core.plugin.adapter import Adapter, Arithmetic
from gpuemu_core.plugin.live import Form, Loan, Unchecked

BUFFERS = ("out", "output", "dst", "result")
# The oracle spends several runs of the reference on each input that it varies, and a model has hundreds.
# The rest are held as they are: rounding in the steps that use them is still allowed for.
_MOST_VARIED, _FEWEST_VARIED = 8, 3

# The oracle holds a dozen float64 copies of what it sees. Beyond the first figure, or the second in a model,
# whose layers set the memory that a check may take, it sees an excerpt of the third.
_SEEN_WHOLE, _SEEN_WHOLE_OF_A_MODEL, _EXCERPT = 2**23, 2**19, 2**18

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Call:
    """What a kernel was given, and what it gave. No input has the name of a returned value."""

    before: Arrays
    after: Arrays  # the inputs that the kernel could have written to
    returned: Arrays
    constant: Collection[str] = ()  # inputs, such as weights, that are the last to be varied
    shared: Collection[str] = ()  # inputs that are views of the same memory
    lent: Mapping[str, Loan] = field(default_factory=dict)  # more inputs, which the reference borrows
    taken: Mapping[str, Part] = field(default_factory=dict)  # of returned values that were too large to copy
    is_of_a_model: bool = False
    # The inputs whose gradients are judged, in order, each with the part of it that is, if not the whole.
    differentiated: Mapping[str, Part | None] = field(default_factory=dict)

    @property
    def shaken(self) -> Collection[str]:
        """The lent inputs that the oracle would have had to vary."""
        floats = [name for name, x in self.before.items() if dtypes.is_float(x.dtype)]
        lent = [name for name, loan in self.lent.items() if dtypes.is_float(loan.dtype)]
        return sorted(lent, key=lambda name: math.prod(self.lent[name].shape))[
            : max(0, _FEWEST_VARIED - len(floats))
        ]


@dataclass(frozen=True)
class Reference:
    function: Callable[[Mapping[str, Any]], Mapping[str, Any]]  # from inputs by name to results by name
    adapter: Adapter
    kernel: str
    plain: Collection[str] = ()  # inputs that stay in numpy
    is_twin: bool = False  # It is the kernel's own source, so it writes to the same inputs.

    def results(self, arrays: Mapping[str, Any], inputs: Arrays) -> Mapping[str, Any]:
        return self.function({**arrays, **{name: inputs[name].copy() for name in self.plain}})

    def as_written(self, inputs: Arrays) -> Arrays:
        """What it returns in the kernel's own dtypes; nothing if it cannot run so on a CPU."""
        try:
            return self.run(inputs, widened=False)[0]
        except (BrokenReference, Unchecked, Undefined):
            return {}

    def run(
        self, inputs: Arrays, watched: Collection[str] = (), *, widened: bool = True
    ) -> tuple[Arrays, Arrays]:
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


@dataclass(frozen=True)
class Inferred:
    op: Op
    inputs: Arrays
    adapter: Adapter
    # For each output of the op that the kernel gave: the returned value, or the input, that holds it.
    sources: Mapping[str, str]
    parts: Mapping[str, Part]  # of those, where the op has only some of the elements


def infer_call(reference: Reference, call: Call, promised: Mapping[str, str] | None = None) -> Inferred:
    """Outputs have the reference's shapes, and the dtypes that are `promised`, or else the kernel's."""
    returned, written = reference.run(call.before, call.after)
    changed = [name for name, now in call.after.items() if not same_bits(now, call.before[name])]
    if any(name in call.shared for name in (*changed, *written)):
        raise Unchecked("inputs share memory")
    sources = _paired(call, returned, written, changed, reference.is_twin)
    if not sources:
        raise Undefined("nothing was returned or written that the reference could judge")
    actual, expected = {**call.after, **call.returned}, {**call.before, **written, **returned}
    kinds = {name: actual[source].dtype.name for name, source in sources.items()}
    kinds |= {name: kind for name, kind in (promised or {}).items() if name in kinds}
    # A kernel that returns anything must return it all.
    kinds |= {name: "float32" for name in returned if call.returned and name not in sources}
    varied = _varied(call, reference.plain)
    held = {name: x for name, x in call.before.items() if name not in varied and name not in reference.plain}
    inputs = {name: call.before[name] for name in varied}
    results = {name: expected[name] if name in returned else dtypes.widen(expected[name]) for name in kinds}
    parts = {} if call.differentiated else _excerpt(call, inputs, actual, results, sources)
    of_results = {name: _in_whole(call, parts, source) for name, source in sources.items()}
    of_inputs = _rows_for(call, inputs, [*filter(None, of_results.values())])
    inputs = {name: of_inputs[name].of(x) if name in of_inputs else x for name, x in inputs.items()}
    around = [(of_inputs[name], call.before[name]) if name in of_inputs else None for name in varied]
    kept = [of_results.get(name) for name in kinds]
    adapter = Holding(reference.adapter, held, around, kept, list(call.differentiated.values()))
    first = adapter.remember(list(inputs.values()), list(results.values()))

    def function(*given: Any) -> list[Any]:
        arrays = dict(zip(varied, given, strict=True)) | adapter.current
        found = {**arrays, **reference.results(arrays, call.before)}
        return [found[name] for name in kinds]

    outputs = {name: Form(x.shape, kind) for (name, kind), x in zip(kinds.items(), first, strict=True)}
    op = op_for(example(inputs, outputs), function, "eager" if reference.is_twin else "reference")
    return Inferred(op, inputs, cast(Adapter, adapter), sources, parts)


def _is_large(call: Call, arrays: Iterable[np.ndarray]) -> bool:
    return sum(array.size for array in arrays) > (
        _SEEN_WHOLE_OF_A_MODEL if call.is_of_a_model else _SEEN_WHOLE
    )


def _excerpt(
    call: Call, inputs: Arrays, actual: Arrays, expected: Arrays, sources: Mapping[str, str]
) -> dict[str, Part]:
    """Every element is compared once, and the rows that hold the worst ones are among those judged."""
    given = {source: actual[source] for source in sources.values()}
    if not (call.taken or _is_large(call, given.values()) or _is_large(call, inputs.values())):
        return {}
    suspects = {
        source: furthest_off(actual[source], call.taken.get(source, Part(())).of(expected[name]))
        for name, source in sources.items()
    }
    return parts_of({source: x.shape for source, x in given.items()}, _EXCERPT, suspects)


def _in_whole(call: Call, parts: Mapping[str, Part], source: str) -> Part | None:
    if source in call.taken and source in parts:
        return parts[source].within(call.taken[source])
    return call.taken.get(source) or parts.get(source)


def _rows_for(call: Call, inputs: Arrays, results: Sequence[Part]) -> dict[str, Part]:
    """Of the inputs, the oracle varies the rows that go with the results that it sees."""
    if call.differentiated:
        return {name: part for name, part in call.differentiated.items() if part}
    shapes = {name: x.shape for name, x in inputs.items() if dtypes.is_float(x.dtype)}
    own = parts_of(shapes, _EXCERPT) if _is_large(call, inputs.values()) else {}
    chosen = {name: alike(shape, [r for r in results if r.whole == shape]) for name, shape in shapes.items()}
    chosen |= {name: chosen[name] or alike(part.whole, results) or part for name, part in own.items()}
    return {name: part for name, part in chosen.items() if part}


def same_bits(one: np.ndarray, other: np.ndarray) -> bool:
    return one.dtype == other.dtype and np.array_equal(dtypes.bits(one), dtypes.bits(other))


def _paired(
    call: Call, returned: Arrays, written: Arrays, changed: Sequence[str], is_twin: bool
) -> dict[str, str]:
    by_name = returned.keys() <= call.returned.keys()
    sources = dict(zip(returned, returned if by_name else call.returned, strict=False))
    if is_twin:
        return sources | {name: name for name in (*written, *changed)}
    # Either side may write where the other returns.
    answers, actual = returned or written, {**call.after, **call.returned}
    buffers = [name for name in call.after if name.lstrip("_") in BUFFERS]
    spare = list(dict.fromkeys([*list(call.returned)[len(sources) :], *buffers, *changed]))
    for name in [name for name in answers if name not in sources]:
        fits = [each for each in spare if actual[each].shape == answers[name].shape]
        fits = [each for each in fits if each not in answers or each == name]
        if name in fits and (len(answers) > 1 or not call.returned):
            fits = [name]
        if fits:
            sources[name] = spare.pop(spare.index(fits[0]))
        elif name in call.after:
            sources[name] = name

    def is_state(name: str) -> bool:
        """Whether both update this input beside their results. One alone may be using it as scratch space."""
        is_result = any(same_bits(actual[name], actual[source]) for source in sources.values())
        is_result = is_result or any(same_bits(written[name], value) for value in returned.values())
        return bool(returned) and name in changed and not is_result

    return sources | {name: name for name in written if is_state(name)}


def _varied(call: Call, plain: Collection[str]) -> list[str]:
    arrays = {name: array for name, array in call.before.items() if name not in plain}
    floats = [name for name, array in arrays.items() if dtypes.is_float(array.dtype)]
    varied = [name for name in floats if name not in call.constant][:_MOST_VARIED]
    varied += [name for name in call.differentiated if name not in varied]
    # With no float to vary, as in a model that takes token ids, the oracle would allow for no rounding.
    spare = sorted((name for name in floats if name not in varied), key=lambda name: arrays[name].size)
    varied += spare[: max(0, _FEWEST_VARIED - len(varied))]
    return varied + [name for name in arrays if name not in floats]
