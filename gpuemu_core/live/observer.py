"""Making the Observation of one live call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpuemu_core.adapters import adapter_for
from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import KernelFault
from gpuemu_core.infer.excerpts import Part
from gpuemu_core.infer.signatures import example, op_for
from gpuemu_core.live import frameworks
from gpuemu_core.live.checks import MOST_ELEMENTS, TOO_LARGE, Copier, elements, form_of
from gpuemu_core.live.flows import Flow, Selected
from gpuemu_core.model.observation import DeviceRecord, Observation
from gpuemu_core.model.op import Op
from gpuemu_core.model.verdict import Verdict
from gpuemu_core.oracle.judge import judge
from gpuemu_core.plugin.live import Fetch, Form, Onlooker, Selection, Unchecked, Witness
from gpuemu_core.run.trial import with_replays


@dataclass
class Observer:
    copier: Copier
    precision: str | None = None  # in which the framework's settings let float32 be computed
    framework: str | None = None  # Only a call that is over has this, and it wrote to no argument.
    is_direct: bool = False  # The kernel runs inside `witness`, and nothing else does.
    witness: Witness | None = None
    record: DeviceRecord = field(default_factory=DeviceRecord)
    flow: Flow | None = None  # for a check of the call's backward pass
    looks_on: bool = True  # False where nothing may come between the kernel and its framework
    _onlooker: Onlooker | None = None
    _launched_tf32: bool = False
    _undefined: Mapping[str, KernelFault] = field(default_factory=dict)
    _selections: Mapping[str, Selection] = field(default_factory=dict)

    def begin(self, inputs: Sequence[Any]) -> None:
        for adapter in frameworks.adapters() if self.is_direct else ():
            self.witness = self.witness or adapter.witness(inputs, self.copier.limit)
            if self.looks_on and self.precision in (None, "tf32"):
                self._onlooker = self._onlooker or adapter.onlooker(inputs)

    def copy_inputs(self, inputs: Selected) -> dict[str, Fetch]:
        if self.flow is not None:
            self.flow.note_inputs(inputs)
        return self.copier.copy(inputs)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with contextlib.ExitStack() as stack:
                if self._onlooker is not None:
                    stack.enter_context(self.watching_launches())
                    stack.enter_context(self._onlooker.watching())
                if self.witness is not None:
                    stack.enter_context(self.witness.watching())
                yield
        finally:
            self.record = self.witness.record() if self.witness else self.record

    @contextlib.contextmanager
    def watching_launches(self) -> Iterator[None]:
        def launched(arguments: Sequence[Any], is_tf32: bool) -> None:
            self._launched_tf32 |= is_tf32
            if self._onlooker is not None:
                self._onlooker.launched(arguments)

        with contextlib.ExitStack() as stack:
            for adapter in frameworks.adapters():
                stack.enter_context(adapter.launches(launched))
            yield

    def rule_out_products(self, *, is_certain: bool = False) -> None:
        """The reference multiplies no matrices, so the framework's leave to do that in tf32 excuses nothing."""
        if self.precision == "tf32" and (is_certain or self._onlooker):
            self.precision = None

    @property
    def is_stopped(self) -> bool:
        """The device stopped the kernel, so whatever came back is not the kernel's."""
        return bool(self.record.findings or self.record.unchecked)

    def on_gpu(self, forms: Mapping[str, Form]) -> bool:
        """An emulated one that nobody watched hides as much as a real one."""
        return self.witness is None and any(form.device != "cpu" for form in forms.values())

    def copy_results(
        self, results: Selected, arguments: Selected, most: int = MOST_ELEMENTS
    ) -> dict[str, Fetch]:
        """`arguments` are inputs as they are now."""
        if sum(elements(form_of(value).shape, rows) for value, rows in results.values()) > most:
            raise Unchecked(TOO_LARGE)
        both = {**results, **arguments}
        if self.flow is not None:
            self.flow.note_results(results)
        if self._onlooker is not None:
            self._onlooker.collect([value for value, _ in (results or arguments).values()])
        if self.witness is not None:
            self._undefined = self.witness.collect({name: value for name, (value, _) in both.items()})
            self.record = self.witness.record()  # A result may show that native code wrote it.
            self.copier.reserve(self.witness.nbytes)
            self._selections = {name: rows for name, (_, rows) in both.items()}
        return self.copier.copy(both)

    def observation(
        self,
        op: Op,
        names: Sequence[str],
        values: Mapping[str, np.ndarray],
        *,
        whole: bool = True,
        parts: Mapping[str, Part] | None = None,
    ) -> Observation:
        """`names` are the results that stand for the op's outputs. With `whole`, all their elements count.

        `parts` are those of the copies that are judged.
        """

        def judged(name: str, copy: np.ndarray) -> np.ndarray:
            return parts[name].of(copy) if parts and name in parts else copy

        findings = [self._undefined[name] for name in names if whole and name in self._undefined]
        if op.builtin and op.cost is None:
            self.rule_out_products()
        outputs, record = (
            [judged(name, values[name]) for name in names],
            replace(self.record, findings=findings),
        )
        seen, witness = Observation(outputs, device=record, framework_precision=self.precision), self.witness
        seen = self.flow.added_to(seen, op, names) if self.flow else seen
        if self._launched_tf32 or (self._onlooker and self._onlooker.saw_tf32):
            seen = replace(seen, framework_precision=self.precision or "tf32")
        elif self._onlooker and not self._onlooker.missed_some and _is_float32(outputs):
            seen = replace(seen, device=replace(record, narrowings=()), framework_precision=None)
        if witness is None or findings:
            return seen

        def replay(rounds_loop_sums: bool) -> Observation:
            again = witness.replay(names, rounds_loop_sums)
            rows = (self._selections[name] for name in names)
            return replace(again, outputs=list(map(judged, names, map(select, again.outputs, rows))))

        return with_replays(op, seen, replay)


def _is_float32(outputs: Sequence[np.ndarray]) -> bool:
    """The steps on the way to a half result are not followed."""
    return all(x.dtype.itemsize >= 4 for x in outputs if dtypes.is_float(x.dtype))


def judge_stopped(record: DeviceRecord) -> Verdict:
    """For a call that the device stopped. It gave no values, so any op will do."""
    op = op_for(example({}, {}), tuple, "the call")
    return judge(op, {}, Observation(device=record), adapter_for("numpy"))


def select(array: np.ndarray, selection: Selection) -> np.ndarray:
    return frameworks.NUMPY.snapshot(array, selection)()
