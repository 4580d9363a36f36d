"""One sampled call of a compiled program: what is copied, what is borrowed, and what is then judged."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.infer.signatures import example
from gpuemu_core.live import config, frameworks
from gpuemu_core.live.checks import Finding, Retry, elements, form_of
from gpuemu_core.live.contracts import Request
from gpuemu_core.live.log import LOG
from gpuemu_core.live.observer import Observer, judge_stopped
from gpuemu_core.live.privacy import described
from gpuemu_core.live.programs.judging import Ran, selections_for, verdict_on, whole_run, wrong_part
from gpuemu_core.live.programs.program import Deferred, Program, Value
from gpuemu_core.live.saved.calls import Made
from gpuemu_core.live.worker import WORKER
from gpuemu_core.model.verdict import Verdict
from gpuemu_core.plugin.live import Fetch, Form, Selection, Unchecked

OVERWRITTEN = "overwrites or frees more than GPUEMU_QUEUE_SIZE holds"
_GONE = "its inputs were freed before they were judged"
# Elements that the float64 run may hold at once, beyond a few copies of its largest input.
_MOST_HELD, _COPIES = 2**27, 8
_SMALL_BYTES = 2**16


class ProgramCheck:
    def __init__(
        self,
        program: Program,
        arrays: Sequence[Any],
        results: Callable[[Any], Sequence[Any]],
        observer: Observer,
        request: Request,
        *,
        overwritten: Collection[int] = (),
        arguments: Mapping[str, Any] | None = None,
    ) -> None:
        """`arrays` are the program's inputs, and `results` gives its outputs from what the call returned.

        `arguments` are the call's, by the names of its parameters.
        """
        self._outputs_of: Callable[[Any], Sequence[Any]] = results
        self.program, self._observer, self.request = program, observer, request
        self._room = config.current().queue_size // 4
        forms = self.input_forms = list(map(form_of, arrays))
        self.shapes = [form.shape for form in forms]
        data_first = sorted(range(len(forms)), key=lambda at: at in program.weights)
        self.scalars = {n: v for n, v in (arguments or {}).items() if type(v) in (int, float, bool)}
        self.forms = {
            program.inputs[at]: forms[at] for at in data_first if program.inputs[at] not in self.scalars
        }
        self._order = list(arguments or ())
        # From a Slot for each input, the call of the user's own function. Asked only of a failure.
        self.as_called: Callable[[Sequence[Any]], Made] | None = None
        if not program.outputs:
            raise Unchecked("computes no array")
        if program.peak(self.shapes) > _MOST_HELD + _COPIES * max(map(elements, self.shapes), default=0):
            raise Unchecked("its activations are too large")
        self._observer.begin(arrays)
        self._is_lost = False
        copied = self._to_copy(list(map(_nbytes, forms)), data_first, {*overwritten, *program.fleeting})
        self._copies = self._observer.copier.copy({program.inputs[at]: (arrays[at], {}) for at in copied})
        self._loans = {
            at: (program.lend(array), forms[at]) for at, array in enumerate(arrays) if at not in copied
        }
        self._results: Mapping[str, Fetch] = {}
        self.can_wait = not self._loans

    def _to_copy(self, sizes: Sequence[int], order: Sequence[int], needed: set[int]) -> set[int]:
        """All of a small model. Of a large one its data, and whatever will not be there later."""
        room = self._room
        if sum(sizes[at] for at in needed) > self._observer.copier.limit:
            raise Unchecked(OVERWRITTEN)
        if sum(sizes) <= room:
            return set(order)
        for at in order:
            if (at not in self.program.weights or sizes[at] <= _SMALL_BYTES) and sizes[at] <= room:
                needed.add(at)
                room -= sizes[at]
        return needed

    def finish(self, result: Any, current: Callable[[Any], Any]) -> None:
        arrays = dict(zip(self.program.outputs, self._outputs_of(result), strict=True))
        del self._outputs_of  # It may hold the arguments.
        self._result_forms = {name: form_of(array) for name, array in arrays.items()}
        forms = list(self._result_forms.values())
        # Outputs that the queue has no room for are cut on the device, where rows can only be drawn at random.
        has_room = sum(map(_nbytes, forms)) <= max(
            self._room, (self._observer.copier.limit - WORKER.held) / 2
        )
        self._selections = None if has_room else selections_for([form.shape for form in forms])
        rows = self._selections or [{} for _ in forms]
        self._results = self._observer.copier.copy(
            dict(zip(arrays, zip(arrays.values(), rows, strict=True), strict=True))
        )

    def judge(self) -> Finding:
        program = self.program
        if self._observer.is_stopped:
            return Finding(judge_stopped(self._observer.record), framework=program.framework)
        outputs = [fetch() for fetch in self._results.values()]
        copies = {name: self._copies.pop(name)() for name in list(self._copies)}
        inputs = [
            copies[name] if name in copies else self._borrowed(at) for at, name in enumerate(program.inputs)
        ]
        self._results = {}
        try:
            if self._selections is None:
                ran = whole_run(program, inputs, outputs, self.request.adjust)
            else:
                ran = Ran(program, inputs, outputs, self._selections, self.request.adjust)
            verdict, op = verdict_on(ran, self._observer.record)
        finally:
            # The oracle takes a probe that raises for one outside the function's domain.
            if self._is_lost:
                raise Retry(_GONE)
        if verdict.status == "fail":
            verdict = self._with_layer(verdict, ran)
        given = {**self.forms, **self.scalars}
        named = {name: given[name] for name in (*self._order, *given) if name in given}
        text = example(named, self._result_forms).text
        results = dict(zip(program.outputs, ran.outputs, strict=True))
        finding = Finding(
            verdict, op.changed(signature=text, reference=None), program.framework, copies, results
        )
        return replace(finding, example=text) if self._order else finding

    def _with_layer(self, verdict: Verdict, ran: Ran) -> Verdict:
        if self.program.culprit is None:  # Once: it takes a compilation.
            self.program.culprit = ""
            try:
                self.program.culprit = wrong_part(ran) or ""
            except Exception as error:  # noqa: BLE001 - the failure stands without a name
                LOG.debug("gpuemu: no layer could be named: %s", described(error))
        if self._is_lost:
            self.program.culprit = None
        culprit = self.program.culprit
        return verdict.noting(operation=f"the first wrong step is {culprit}") if culprit else verdict

    def _borrowed(self, at: int) -> Value:
        lent, form = self._loans[at]
        return Deferred(form.shape, dtypes.to_numpy(form.dtype), functools.partial(self._load, at), lent)

    def _load(self, at: int, selection: Selection) -> np.ndarray:
        try:
            array = self._loans[at][0]()
            if (adapter := frameworks.owner(type(array))) is None:
                raise Retry(_GONE)
            return adapter.snapshot(array, selection)()
        except Exception:
            self._is_lost = True
            self.program.fleeting |= {each for each, (lent, _) in self._loans.items() if lent() is None}
            raise


def _nbytes(form: Form) -> int:
    return elements(form.shape) * dtypes.to_numpy(form.dtype).itemsize
