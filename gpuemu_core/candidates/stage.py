"""The candidate's side of an examination: it is built and called here, and never judged."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import KernelFault
from gpuemu_core.base.showing import KERNEL, another_turn
from gpuemu_core.candidates.requests import Request, Spread
from gpuemu_core.infer.families import Sizes
from gpuemu_core.model.observation import Observation
from gpuemu_core.model.options import Options
from gpuemu_core.plugin.adapter import Adapter
from gpuemu_core.plugin.device import Ration
from gpuemu_core.plugin.modules import Holder, Slot
from gpuemu_core.run.calls import Call
from gpuemu_core.run.subject import Subject
from gpuemu_core.run.trial import Calls, Made

_KEPT_MODULES = 2
_NOTHING = Request({}, {"x": np.zeros(1, np.float32)}, (), ())


@dataclass(frozen=True)
class Shown:
    made: Made
    slots: Sequence[Slot] | None = None  # in answer to `build`, if it is a module
    is_stale: bool = False  # Its results are those of an earlier call, which had other inputs.
    wiped: str | None = None  # an input that it left holding one value
    tampering: str | None = None


class Stage(Protocol):
    rebuilds: bool  # What its constructor makes of the weights follows them.

    def build(self, sizes: Sizes) -> Shown: ...

    def show(self, request: Request) -> Shown: ...

    def again(self) -> Observation:
        """The last request's call once more."""

    def repeat(self, calls: int) -> Observation:
        """And again and again, until it has had this many calls in all or gives something else."""


@dataclass(frozen=True)
class Candidate:
    """How to get it, and the nesting of its arguments, at any sizes."""

    make: Callable[[Sizes], tuple[Callable[..., Any], Holder | None]]
    template: Callable[[Sizes], Sequence[Any]]
    rebuilds: bool = False
    filename: str | None = None  # if what that file does to the framework is to be watched


class LocalStage:
    def __init__(
        self,
        candidate: Candidate,
        adapter: Adapter,
        device: str,
        options: Options,
        watch: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        self.rebuilds, self._candidate = candidate.rebuilds, candidate
        self._adapter, self._device, self._options, self._watch = adapter, device, options, watch
        self._ration = Ration()
        self._made: dict[object, tuple[Callable[..., Any], Holder | None]] = {}
        self._answers: dict[bytes, set[bytes]] = {}  # for each result that it gave, the inputs
        self._count = 0
        self._needed: dict[str, Any] = {}
        self._tampering: str | None = None

    def build(self, sizes: Sizes) -> Shown:
        """As a call, so that a constructor's refusal or crash is told as a kernel's is."""

        def function(*arrays: Any, **state: Any) -> list[Any]:
            with self._watched() as results:
                self._module(sizes)
            return results

        calls = Calls(*self._subject(_NOTHING, function, grad=False))
        another_turn(KERNEL)  # That was only its constructor.
        holder = self._made.get(tuple(sizes.items()), (None, None))[1]
        return Shown(_made(calls), holder.slots if holder else None, tampering=self._tampering)

    def subject(self, request: Request) -> tuple[Subject, Any]:
        """The candidate as a kernel, and the request as its case."""
        template = self._candidate.template(request.sizes)

        def function(*arrays: Any, **state: Any) -> Any:
            self._count += 1
            with self._watched() as seen:
                call, holder = self._module(request.sizes, request.spread is not None)
                inner = request.function(call, holder, template, request.pairs)
                answer = (self._spreading(inner, request, request.spread) if request.spread else inner)(
                    *arrays, **state
                )
                seen += (results := answer[0] if request.updated else answer)
            if len(results) > len(request.outputs):
                raise KernelFault("shape", f"it returned {len(results)} outputs, not {len(request.outputs)}")
            return answer

        return self._subject(request, function, grad=self._options.grad and not request.spread)

    def show(self, request: Request) -> Shown:
        self._calls = calls = Calls(*self.subject(request))
        self._needed = {}
        if not request.muted:
            self._is_stale(calls.earlier, b"earlier")
        is_stale = not request.muted and self._is_stale(calls.first, _digest(list(request.inputs.values())))
        return Shown(_made(calls), None, is_stale, _wiped(calls.first, request), self._tampering)

    def again(self) -> Observation:
        return self._calls.again()

    def repeat(self, calls: int) -> Observation:
        first = seen = self._calls.first.observation
        while self._count < calls and _is_same(first, seen):
            seen = self._calls.again()
        return seen

    def _subject(self, request: Request, function: Callable[..., Any], *, grad: bool) -> tuple[Subject, Any]:
        case = request.case(_no_reference, self._options.precision)
        options = replace(self._options, grad=grad)
        subject = Subject(
            function, case.op, self._adapter, self._device, options, self._watch, ration=self._ration
        )
        if (spread := request.spread) and (modules := self._adapter.modules()):
            kept = spread.sample.kept

            def crop(results: Sequence[Any]) -> list[Any]:
                return spread.cropped(
                    [modules.ends(y, 0, kept) if np.ndim(y) else y for y in results], modules
                )

            subject = replace(subject, sample=spread.sample, crop=crop, needed=lambda: self._needed)
        return replace(subject, muted=request.muted), case

    def _module(self, sizes: Sizes, is_sampled: bool = False) -> tuple[Callable[..., Any], Holder | None]:
        if is_sampled:  # What it holds afterwards is only partly computed.
            return self._candidate.make(sizes)
        key = tuple(sizes.items())
        found = self._made.pop(key, None) or self._candidate.make(sizes)
        self._made = dict([*self._made.items(), (key, found)][-_KEPT_MODULES:])
        return found

    @contextlib.contextmanager
    def _watched(self) -> Iterator[list[Any]]:
        modules, filename, results = self._adapter.modules(), self._candidate.filename, list[Any]()
        rigged = modules.tampering(filename) if modules and filename else None
        try:
            yield results
        finally:
            self._tampering = self._tampering or (rigged(results) if rigged else None)

    def _spreading(self, inner: Callable[..., Any], request: Request, spread: Spread) -> Callable[..., Any]:
        modules, kept = self._adapter.modules(), spread.sample.kept
        assert modules is not None

        def function(*arrays: Any, **state: Any) -> list[Any]:
            named = dict(zip(request.inputs, arrays, strict=True))
            whole = {n: modules.spread(named[n], axis, spread.shapes[n]) for n, axis in spread.axes.items()}
            self._needed = {name: whole[name] for name in spread.needed}
            results = inner(*(named | whole).values(), **state)
            for output, result, shape in zip(request.outputs, results, spread.results, strict=False):
                if (found := tuple(np.shape(result))) != shape:
                    raise KernelFault(
                        "shape", f"{output.name} has shape {list(found)}, expected {list(shape)}"
                    )
            for name, axis in spread.axes.items() if kept else ():
                before, after = (modules.peek(each[name], axis, kept) for each in (named, whole))
                if name not in request.written and before.tobytes() != after.tobytes():
                    raise KernelFault("input_mutated", f"the kernel changed its input {name}")
            return list(results)

        return function

    def _is_stale(self, call: Call, inputs: bytes) -> bool:
        outputs = call.observation.outputs[:1]
        if not outputs or not outputs[0].size:
            return False
        others = self._answers.setdefault(_digest(outputs), set())
        others.add(inputs)
        return len(others) > 1


def _made(calls: Calls) -> Made:
    """One wrapper after another may check its sizes. That is a refusal, though the first has launched."""
    made, raised = calls.made(), calls.first.raised
    if raised and raised.by == "check" and raised.has_launched and "values" not in raised.tests:
        return replace(made, seen=replace(made.seen, error=None, refusal=raised.text))
    return made


def _wiped(call: Call, request: Request) -> str | None:
    for name in call.observation.effects.changed.keys() & request.inputs.keys() - set(request.written):
        after = dtypes.widen(call.placed[name].read())
        if after.size > 1 and (after == after.flat[0]).all():
            return name
    return None


def _is_same(first: Observation, other: Observation) -> bool:
    counts = {len(each.device.launches) for each in (first, other)}
    return len(counts) == 1 and _digest(first.outputs) == _digest(other.outputs)


def _digest(arrays: Sequence[np.ndarray]) -> bytes:
    return hashlib.blake2b(b"".join(each.tobytes() for each in arrays), digest_size=16).digest()


def _no_reference(*arrays: Any, **state: Any) -> None:
    raise AssertionError("a candidate's side has no reference")
