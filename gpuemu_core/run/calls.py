"""One call of a kernel: placing its arguments, and observing what it does."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpuemu_core.adapters import to_host
from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import BuildError, KernelFault, Unsupported, UsageError, missing_extra
from gpuemu_core.base.showing import quietly
from gpuemu_core.coverage.recorder import Recorder
from gpuemu_core.inputs.case import UPSTREAM, Case
from gpuemu_core.model.calling import collect_outputs, kernel_arguments
from gpuemu_core.model.coverage import Coverage
from gpuemu_core.model.layouts import Layout, dense_strides
from gpuemu_core.model.observation import DeviceRecord, Effects, Observation
from gpuemu_core.model.registration import suspended
from gpuemu_core.model.trace import Trace
from gpuemu_core.oracle.references import differentiable_inputs
from gpuemu_core.plugin.adapter import Placed, Pullback
from gpuemu_core.plugin.device import Session, SessionRequest
from gpuemu_core.plugin.emulation import find_session
from gpuemu_core.run.computed import held_arrays
from gpuemu_core.run.exceptions import Raised, examine, recorded_cause
from gpuemu_core.run.subject import Subject

UPSTREAM_LABEL = "the upstream gradient of {}"


@dataclass(frozen=True)
class Call:
    # Any exception is a crash here. `refusals.settled` finds out whether it was meant.
    observation: Observation = Observation()
    raised: Raised | None = None
    placed: Mapping[str, Placed] = field(default_factory=dict)
    returned: Sequence[Any] = ()  # the kernel's own arrays, as its caller holds them


@quietly()
def call_kernel(
    subject: Subject,
    case: Case,
    *,
    reuse: Mapping[str, Placed] | None = None,
    exact: bool = False,
    rounds_loop_sums: bool = False,
    trace: Trace | None = None,
) -> Call:
    """With `reuse`, the values go into an earlier call's arrays. An emulated device fills `trace`."""
    arrays = {name: value for name, value in case.inputs.items() if isinstance(value, np.ndarray)}
    used = [dtypes.name_of(array.dtype) for array in arrays.values()]
    reported: list[KernelFault | Unsupported | Warning] = []
    with (
        suspended(),
        subject.adapter.calling(subject.device, used, reported.append),
        _session(subject, case, exact, rounds_loop_sums, trace) as session,
    ):
        recorder = Recorder() if subject.records_coverage and not exact else None
        run = _Run(subject, case, session, exact)
        run.call, run.trace = recorder.call if recorder else operator.call, trace
        for name, values in arrays.items():
            run.place(name, name, values, (reuse or {}).get(name))
        observation, raised = Observation(), None
        try:
            with subject.watch():
                observation = run.execute()
            observation = replace(observation, effects=run.effects())
        except (Exception, SystemExit) as error:
            if isinstance(error, BuildError if run.entered else UsageError):
                raise
            if (cause := recorded_cause(error)) is not None:
                reported.append(cause.with_traceback(None))
            else:
                raised = run.examine(error)
                observation = Observation(error=raised.fault)
        record = run.record()
    if recorder:
        record = replace(record, coverage=Coverage.merged([recorder.coverage(), record.coverage]))
    # An adapter may report as its context ends.
    return Call(replace(observation, device=with_reports(record, reported)), raised, run.placed, run.returned)


def changed_elements(
    before: Mapping[str, np.ndarray], after: Mapping[str, np.ndarray]
) -> dict[str, tuple[int, int]]:
    """For `Effects.changed`. An array that was resized has no elements to compare."""
    alike = [name for name in after if after[name].shape == before[name].shape]
    counts = {name: np.count_nonzero(dtypes.bits(before[name]) != dtypes.bits(after[name])) for name in alike}
    return {name: (int(count), after[name].size) for name, count in counts.items() if count}


def with_reports(
    record: DeviceRecord, reported: Sequence[KernelFault | Unsupported | Warning]
) -> DeviceRecord:
    if not reported:
        return record
    findings = [each for each in reported if isinstance(each, KernelFault)]
    unchecked = [f"it was not checked: {each}" for each in reported if isinstance(each, Unsupported)]
    return replace(
        record,
        findings=(*record.findings, *findings),
        unchecked=(*record.unchecked, *unchecked),
        warnings=(*record.warnings, *(str(each) for each in reported if isinstance(each, Warning))),
    )


class _Run:
    def __init__(self, subject: Subject, case: Case, session: Session | None, exact: bool) -> None:
        self.subject, self.case, self.session, self.exact = subject, case, session, exact
        self.placed: dict[str, Placed] = {}
        self.before: dict[str, np.ndarray] = {}
        self.returned: list[Any] = []
        self.skipped: list[np.ndarray] = []
        self.entered = False
        self.call: Callable[..., Any] = operator.call  # makes the calls that are recorded
        self.trace: Trace | None = None
        self.launched_forward: int | None = None  # set once the backward pass begins

    def record(self) -> DeviceRecord:
        return self.session.record() if self.session else DeviceRecord()

    def examine(self, error: BaseException) -> Raised:
        raised, op, sizes = examine(error, self.subject.kernel), self.subject.op, self.case.sizes
        if raised.by == "check":
            integers = [
                param.shape(sizes)
                for param in op.outputs
                if "int" in param.dtypes[0] and all(axis.names <= sizes.keys() for axis in param.dims or ())
            ]
            raised = replace(
                raised, held=held_arrays(error, self.subject.adapter, self.before.values(), integers)
            )
        return replace(
            raised,
            in_backward=self.launched_forward is not None,
            has_launched=len(self.record().launches) > (self.launched_forward or 0),
        )

    def place(self, name: str, layout_key: str, values: np.ndarray, earlier: Placed | None = None) -> Any:
        adapter = self.subject.adapter
        if earlier is None:
            shape = values.shape
            layout = (
                self.case.layout(layout_key, shape)
                if adapter.strided
                else Layout(shape, dense_strides(shape))
            )
            earlier = adapter.place(values, layout, self.subject.device, self.session)
        else:
            earlier.write(values)
        self.placed[name], self.before[name] = earlier, values
        self._trace(name, earlier.array)
        return earlier.array

    def forward(self, wrt: Sequence[str]) -> tuple[Sequence[Any], Pullback | None]:
        op, adapter = self.subject.op, self.subject.adapter
        values = {**self.case.inputs, **{name: placed.array for name, placed in self.placed.items()}}

        def function(*primals: Any) -> list[Any]:
            arguments = {**values, **dict(zip(wrt, primals, strict=True))}
            positional, keywords = kernel_arguments(op, arguments)
            self.entered = True
            return collect_outputs(
                op,
                self.call(self.subject.kernel, *positional, **keywords),
                arguments,
                in_place=adapter.strided,
            )

        return adapter.vjp(function, [values[name] for name in wrt]) if wrt else (function(), None)

    def execute(self) -> Observation:
        """It has no outputs if an exact run has no float64 results to give."""
        op, adapter = self.subject.op, self.subject.adapter
        able = differentiable_inputs(op, self.case.inputs) if self.subject.options.grad else []
        wrt = [name for name in able if name != self.case.frozen(able)]
        results, pullback = self.forward(wrt)
        if self.session and self.subject.sample:
            for result in filter(adapter.owns, results):
                self.session.check_covered(result)
            for name, whole in self.subject.needed().items():
                self.session.check_read(name, whole)
            results = self.subject.crop(results)
        self.returned = list(results)
        outputs = [self._read(result, param.name) for result, param in zip(results, op.outputs, strict=False)]
        wide = [self._wide(result, output) for result, output in zip(results, outputs, strict=False)]
        upstream: list[np.ndarray | None] = []
        gradients: dict[str, np.ndarray | None] = {}
        if pullback is not None and len(outputs) == len(op.outputs):
            if self.case.history == "primed":
                self._next_layer(wrt)
            flowing = []
            for position, (param, output) in enumerate(zip(op.outputs, outputs, strict=True)):
                wanted = dtypes.is_differentiable(output.dtype) and param.name not in op.no_grad
                given = (
                    self.case.upstream(position, output.shape, dtypes.name_of(output.dtype))
                    if wanted
                    else None
                )
                upstream.append(given)
                label = UPSTREAM_LABEL.format(param.name)
                flowing.append(None if given is None else self.place(label, UPSTREAM, given))
            self.launched_forward = len(self.record().launches)
            for name, gradient in zip(wrt, self.call(pullback, flowing), strict=True):
                plain = None if gradient is None else self._read(gradient, f"grad of {name}")
                gradients[name] = None if plain is None else self._wide(gradient, plain)
        if any(values is None for values in wide):
            return Observation()
        return Observation(
            outputs=[values for values in wide if values is not None],
            upstream=upstream,
            gradients=gradients,
            skipped=self.skipped,
            framework_precision=adapter.default_precision(
                self.subject.device, quietly()(lambda: self.forward(())[0])
            ),
        )

    def effects(self) -> Effects:
        op, placed = self.subject.op, self.placed
        after = {name: each.read() for name, each in placed.items() if name not in op.written}
        return Effects(
            overrun=[name for name, each in placed.items() if not each.gaps_intact()],
            changed=changed_elements(self.before, after),
            aliased=[
                (param.name, name)
                for param, result in zip(op.outputs, self.returned, strict=False)
                for name, each in placed.items()
                if each.shares_memory(result)
            ],
        )

    @quietly()
    def _next_layer(self, wrt: Sequence[str]) -> None:
        """In a model, other forward calls come before this one's backward. State that they share shows."""
        other = _Run(self.subject, self.case.earlier_call(-1, same_scalars=True), self.session, self.exact)
        for name in self.placed:
            other.place(name, name, other.case.inputs[name])
        other.forward(wrt)

    def _read(self, result: Any, label: str) -> np.ndarray:
        adapter = self.subject.adapter
        collecting: AbstractContextManager[object] = contextlib.nullcontext()
        if self.session and adapter.owns(result):
            self._trace(label, result)
            self.session.check_written(result)
            self.skipped += [self.session.unknown(result)] if self.subject.sample else []
            collecting = self.session.collecting(result)
        try:
            with collecting:
                return to_host(result, label, adapter)
        except UsageError as error:
            raise KernelFault("dtype", str(error)) from None

    def _trace(self, name: str, array: Any) -> None:
        if self.trace and self.session and (tensor := self.session.traced(name, array)):
            self.trace.tensors[name] = tensor

    def _wide(self, result: Any, plain: np.ndarray) -> np.ndarray | None:
        if not self.exact or not dtypes.is_float(plain.dtype):
            return plain
        assert self.session is not None
        return self.session.exact_values(result) if self.subject.adapter.owns(result) else None


@contextlib.contextmanager
def _session(
    subject: Subject, case: Case, exact: bool, rounds_loop_sums: bool, trace: Trace | None
) -> Iterator[Session | None]:
    options = subject.options
    found = None
    if subject.adapter.name == "torch" and subject.device != "cpu":
        request = SessionRequest(
            device="cuda" if subject.device == "cuda" else "emulated",
            arch=options.arch,
            engine=options.engine,
            ration=subject.ration,
            config=case.config,
            cold=case.history == "cold",
            exact=exact,
            rounds_loop_sums=rounds_loop_sums,
            timeout=options.timeout,
            sample=subject.sample,
            muted=subject.muted,
            records_coverage=subject.records_coverage and not exact,
            trace=trace,
        )
        found = find_session(request)
        if found is None and subject.device == "emulated":
            raise missing_extra("Triton", "triton")
    with found or contextlib.nullcontext() as session:
        yield session
