"""The values that a saved call is tried on: those of its snapshot, and generated ones for the rest."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Mapping

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import UsageError
from gpuemu_core.inputs.case import Case
from gpuemu_core.live.saved.values import DRAWS, generated
from gpuemu_core.model.binding import bind_sizes
from gpuemu_core.model.saved import Array, Input, Launch, OpCall, Read, Saved, Way, find
from gpuemu_core.model.signature import LEADING, leading_rank
from gpuemu_core.plugin.live import Form
from gpuemu_core.rerun.running import Runner, Values, has_own_twin
from gpuemu_core.store.failures import ARGUMENT, INPUT

# For integers that index nothing, such as positions.
_UNBOUNDED = 2048


class Draws:
    def __init__(self, runner: Runner, saved: Saved, arrays: Mapping[str, np.ndarray], seed: int) -> None:
        self._runner, self._saved, self._seed = runner, saved, seed
        self._stored = {
            at: x for at, each in enumerate(saved.inputs) if (x := _stored(each, arrays)) is not None
        }
        self.is_exact = len(self._stored) == len(saved.inputs)
        self.guesses_integers = any(
            _is_integer(each) and at not in self._stored for at, each in enumerate(saved.inputs)
        )
        self._bounds: dict[int, int] = {}

    @property
    def numbers(self) -> range:
        return range(1 if self.is_exact else len(DRAWS))

    @property
    def description(self) -> str:
        if self._stored and not self.is_exact:
            return "its own inputs, with generated values for those that the snapshot had no room for"
        return "its own inputs" if self.is_exact else "generated values"

    def prepare(self, way: Way) -> None:
        """Raises whatever shows that the way does not fit its inputs."""
        self._bounds = self._find_bounds(way)
        self._from_op(way, DRAWS[0][0])

    def values(self, way: Way, number: int) -> Values | None:
        """None if the reference does not take them."""
        family, pattern = DRAWS[number]
        known = self._from_op(way, family) | self._stored
        values = [
            known[at]
            if at in known
            else generated(each, family, pattern, self._bounds.get(at, 1), self._seed)
            for at, each in enumerate(self._saved.inputs)
        ]
        return values if not self.guesses_integers or self._runner.accepts(self._saved, way, values) else None

    def _find_bounds(self, way: Way) -> dict[int, int]:
        """An index counts along some axis of some input. The reference shows which, by refusing a larger one."""
        inputs = self._saved.inputs
        unknown = [at for at, each in enumerate(inputs) if _is_integer(each) and at not in self._stored]
        is_unchecked = isinstance(way.reference, OpCall) or has_own_twin(self._saved, way)
        if not unknown or is_unchecked or isinstance(way.kernel.function, Launch):
            return dict.fromkeys(
                unknown, min([size for x in inputs for size in x.shape if size > 1], default=1)
            )
        sizes = sorted({2, _UNBOUNDED, *(size for each in inputs for size in each.shape if size > 1)})
        base = [self._stored.get(at, generated(x, "gaussian", "zeros", 1, 0)) for at, x in enumerate(inputs)]

        def bound_of(at: int) -> int:
            def is_refused(size: int) -> bool:
                highest = generated(inputs[at], "", "highest", size, 0)
                return not self._runner.accepts(self._saved, way, [*base[:at], highest, *base[at + 1 :]])

            count = bisect.bisect_left(sizes, True, key=is_refused)
            return _UNBOUNDED if count == len(sizes) and sizes[-1] == _UNBOUNDED else [1, *sizes][count]

        return {at: bound_of(at) for at in unknown}

    def _from_op(self, way: Way, family: str) -> dict[int, np.ndarray]:
        """An op knows which values its inputs may have."""
        if not isinstance(call := way.reference, OpCall) or self.is_exact or not call.inputs:
            return {}
        if any(find(Read, call)):  # A map makes its inputs from the kernel's.
            return {}
        inputs = self._saved.inputs
        places = {name: value.index for name, value in call.inputs.items() if isinstance(value, Array)}
        with contextlib.suppress(UsageError):
            op = self._runner.op_of(call)
            forms = {name: Form(inputs[at].shape, inputs[at].dtype) for name, at in places.items()}
            scalars = {n: self._runner.builder.build(x) for n, x in call.inputs.items() if n not in places}
            names = [param.name for param in op.inputs]
            sizes = bind_sizes(op, dict.fromkeys(names) | scalars | forms)
            op = op.changed(omitted=frozenset(names - call.inputs.keys()))
            dtype = next(filter(dtypes.is_float, (form.dtype for form in forms.values())), None)
            sizes = sizes if leading_rank(sizes) else {**sizes, LEADING: []}  # type: ignore[dict-item]
            made = Case(op, sizes=sizes, dtype=dtype, values=family, seed=self._seed, inputs=scalars).inputs
            return {
                at: dtypes.round_to(dtypes.widen(np.asarray(made[name])), inputs[at].dtype)
                for name, at in places.items()
                if name in op.domains and np.shape(made[name]) == inputs[at].shape
            }
        return {}


def _is_integer(given: Input) -> bool:
    return not dtypes.is_float(given.dtype) and given.dtype != "bool"


def _stored(given: Input, arrays: Mapping[str, np.ndarray]) -> np.ndarray | None:
    found = arrays.get(ARGUMENT + given.name, arrays.get(INPUT + given.name))
    return (
        found if found is not None and (found.shape, found.dtype.name) == (given.shape, given.dtype) else None
    )
