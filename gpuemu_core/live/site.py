"""One decorated kernel: from a call that is due to its verdict."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from gpuemu_core.live import checks, exits, frameworks, idle, mapping, metrics, notices, trees
from gpuemu_core.live.attempt import Attempt
from gpuemu_core.live.backward import Backward
from gpuemu_core.live.budget import BUDGET
from gpuemu_core.live.checks import Check, Finding, Retry
from gpuemu_core.live.contracts import Request, contract_for
from gpuemu_core.live.coverage import Coverage
from gpuemu_core.live.names import family_of
from gpuemu_core.live.op_calls import OpCheck, OpContract
from gpuemu_core.live.privacy import described
from gpuemu_core.live.reference_calls import ReferenceCheck, ReferenceContract
from gpuemu_core.live.reporter import Reporter
from gpuemu_core.live.seen_shapes import SEEN
from gpuemu_core.live.tallies import TALLIES
from gpuemu_core.live.worker import WORKER
from gpuemu_core.live.wrapper import KeyOf, write_wrapper
from gpuemu_core.model.observation import DeviceRecord
from gpuemu_core.model.registration import SUSPENDED
from gpuemu_core.model.verdict import Verdict
from gpuemu_core.plugin.live import Form, Function, LiveAdapter, Unchecked

SITES: weakref.WeakValueDictionary[str, LiveSite] = weakref.WeakValueDictionary()
_FAMILIES: weakref.WeakValueDictionary[str, Coverage] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class LiveSite(Reporter):
    def __init__(self, kernel: Any, request: Request) -> None:
        super().__init__(kernel, request)
        self.kernel = kernel
        # GPUEMU_MODE or GPUEMU_SAMPLE_RATE is set: the operator asked for live values.
        self.mode_is_set = self.config.mode is not None or self.config.sample_rate is not None
        self.receiver_names: tuple[str, ...] | None = None
        # For a kernel that is judged in parts: those that have no verdict yet, and why. Any thread may ask.
        self.gaps: Callable[[], Mapping[str, str]] = dict
        self.token = f"kernel {next(_numbers)}"
        self.tally.samplers.add(self.sampler)
        if request.kind is not None:
            # What `auto` finds is too much to promise each its own classes, unless the program waits for them.
            self.sampler.has_promise = self.mode == "raise"
            if (family := family_of(self.name)) != self.name:
                self.sampler.coverage = _FAMILIES.setdefault(family, self.sampler.coverage)
        self._due = threading.local()
        self.backward = Backward(self, lambda site: site.contract)
        weakref.finalize(self, self.tally.retire, self.sampler).atexit = False
        SITES[self.token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        # cloudpickle sends a script's functions by value, with all that they refer to.
        return LiveSite, (self.kernel, self.request), {"receiver_names": self.receiver_names}

    @functools.cached_property
    def contract(self) -> OpContract | ReferenceContract:
        return contract_for(self.kernel, self.request, self.name)

    def start(self) -> None:
        """From now on it counts as watched."""
        self.tally.is_watched, self.tally.kind = True, self.request.kind
        self.tally.is_in_script = self.module == "__main__" and hasattr(sys.modules["__main__"], "__file__")
        idle.note_watching()
        notices.CENSUS.note_found()
        _get_ready()
        metrics.start(self.config)

    def checked(self, function: Function, key: KeyOf | None = None) -> Function:
        """A plain function that samples its calls of `function`, which takes the kernel's arguments."""
        return write_wrapper(function, self, key)

    def call(self, function: Function, key: Hashable, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Where a wrapper sends a call that it cannot wave through. `key` is None if it could not make one."""
        if key is None and not SUSPENDED.get() and (tracer := self._tracer_among(args, kwargs)) is not None:
            return tracer.call_traced(self, function, args, kwargs)
        self.backward.before(key)
        attempt = self.begin(key, lambda: (args, kwargs), is_direct=True)
        # A compiler's backend has the backward graph to check.
        followed = None if self.request.twin else self.backward.follow(key, args, kwargs, attempt)
        if attempt is None and followed is None:
            return function(*args, **kwargs)
        with attempt.running() if attempt else contextlib.nullcontext():
            result = function(*args, **kwargs)
        if followed is not None:
            followed.follow(result)
        if attempt is not None:
            attempt.finish(result)
        return result

    async def call_async(
        self, function: Function, key: Hashable, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        attempt = self.begin(key, lambda: (args, kwargs))
        if attempt is None:
            return await function(*args, **kwargs)
        with attempt.running():
            result = await function(*args, **kwargs)
        attempt.finish(result)
        return result

    def begin(
        self,
        key: Hashable,
        arguments: Callable[[], Any],
        precision: str | None = None,
        *,
        is_direct: bool = False,
    ) -> Attempt | None:
        """If the call just counted is due, copy its inputs. `arguments` gives them as (args, kwargs)."""
        if (attempt := self._attempt(key)) is None:
            return None

        def check() -> Check:
            if WORKER.held + self.last_bytes > attempt.copier.limit:
                raise Retry(checks.QUEUE_FULL)
            args, kwargs = arguments()
            arrays = trees.arrays_in([args, kwargs])
            adapter = checks.framework_of(arrays)
            asked = adapter.narrow_precision(adapter.prepare(arrays), self.kernel, args, kwargs)
            attempt.observer.precision, attempt.observer.is_direct = precision or asked, is_direct
            return self._open(attempt, args, kwargs)

        return attempt if attempt.open(check) else None

    def sample(self, key: Hashable, make: Callable[[Attempt], Check]) -> Attempt | None:
        """Count one call of this class and, if it is due, begin the check that `make` gives.

        `make` reads the attempt's `reason`, copies through its `copier`, and may raise Unchecked or Declined.
        Run the kernel inside `attempt.running()`, then call `attempt.finish`.
        """
        sampler = self.sampler
        if next(sampler.counter) < sampler.due_at and key in sampler.seen:
            return None
        attempt = self._attempt(key)
        return attempt if attempt is not None and attempt.open(functools.partial(make, attempt)) else None

    def count_as(self, other: LiveSite, reason: str) -> None:
        """It judges the calls that `other` would skip for this reason, and in that one's name."""
        TALLIES.pop(next(key for key, tally in TALLIES.items() if tally is self.tally))
        self.name, self.tally = other.name, other.tally
        other.left_to_others.add(reason)

    def insist(self, insists: bool) -> None:
        """While this is on, every call is due whatever the budget, as a "sweep". Any thread may switch it."""
        self.sampler.insist(insists)

    def due(self, key: Hashable) -> bool:
        """Count one call of this class, and say whether to check it. `checked` does this by itself."""
        next(self.sampler.counter)
        if (unused := vars(self._due).pop("attempt", None)) is not None:
            unused.settle()
        self._due.attempt = self._attempt(key)
        return self._due.attempt is not None

    def submit(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        result: Any,
        *,
        framework: str,
        precision: str | None = None,
        generated: bool = False,
        is_private: bool = False,
        reference: Function | None = None,
        record: DeviceRecord | None = None,
    ) -> None:
        """Judge a finished call that wrote to none of its arguments. Nothing is sampled or counted as a call.

        The arguments and result are nested as the kernel took and gave them, with numpy arrays or the
        framework's own at the leaves. `generated` says that they are made up, and hold no user's data unless
        `is_private`. The judging is done on the worker thread in every mode; in `raise` mode this waits for
        it and raises ValidationError.
        `reference` is an eager twin that `bind_reference` has already seen. `record` is what a device saw of
        the call; if it stopped the kernel, the result is not looked at.
        """
        attempt = self._claim()
        attempt.is_generated, attempt.is_private = generated, is_private or not generated
        attempt.observer.precision, attempt.observer.framework = precision, framework
        attempt.observer.record = record or DeviceRecord()
        if attempt.open(lambda: self._open(attempt, args, kwargs, reference)):
            attempt.finish(result)

    def submit_task(self, task: Callable[[], Verdict], forms: Mapping[str, Form], nbytes: int) -> None:
        """As `submit`, for a check that makes its own verdict on the worker and holds `nbytes` until then."""
        attempt = self._claim()
        attempt.can_wait = self.request.is_bare

        def check() -> Check:
            attempt.copier.reserve(nbytes)
            return _Task(task, forms)

        if attempt.open(check):
            attempt.finish(None)

    def skip(self, reason: str) -> None:
        """Count a call that was due and could not be checked."""
        self.error(Unchecked(reason))

    def error(self, error: Exception) -> None:
        """Count and log, once, an error of gpuemu's own. Never raises in `warn` mode."""
        self._claim().refuse(error)

    def noted_gaps(self) -> Mapping[str, str]:
        try:
            gaps = dict(self.gaps())
        except Exception as error:  # noqa: BLE001 - this also runs in the program's own threads
            gaps = {"its parts": f"error in gpuemu: {described(error)}"}
        self.tally.note_gaps(self.token, gaps)
        return gaps

    def _claim(self) -> Attempt:
        return vars(self._due).pop("attempt", None) or Attempt(self, gaps=self.noted_gaps)

    def _attempt(self, key: Hashable) -> Attempt | None:
        if SUSPENDED.get():
            self.sampler.uncount()
            return None
        choice = self.sampler.decide(key, WORKER.held / self.config.queue_size)
        if choice is None:
            return None
        if choice.reason in ("first", "sweep"):
            _get_ready()
        return Attempt(self, key, choice, self.noted_gaps)

    def _open(
        self,
        attempt: Attempt,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        bound_twin: Function | None = None,
    ) -> Check:
        if isinstance(contract := self.contract, OpContract):
            attempt.can_wait = True
            check: Check = OpCheck(contract, args, kwargs, attempt.observer)
        else:
            attempt.is_twin = contract.twin_of is not None
            twin = bound_twin or contract.reference
            own = contract.twin_of and contract.twin_of.twin_check(twin, args, kwargs, attempt)
            check = own or ReferenceCheck(contract, args, kwargs, attempt.observer, bound_twin)
        check = mapping.with_result(check, contract.entry)
        self.remember(check, self.kernel, contract, (args, kwargs), attempt.observer)
        return check

    def _tracer_among(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> LiveAdapter | None:
        try:
            kinds = map(type, trees.arrays_in([args, kwargs]))
            return next((a for kind in kinds if (a := frameworks.owner(kind)) and a.is_tracer(kind)), None)
        except (Unchecked, RecursionError):
            return None


class _Task:
    def __init__(self, task: Callable[[], Verdict], forms: Mapping[str, Form]) -> None:
        self.task, self.forms = task, forms
        self.scalars: Mapping[str, Any] = {}

    def finish(self, result: Any, current: Callable[[Any], Any]) -> None:
        pass

    def judge(self) -> Finding:
        on_gpu = any(form.device != "cpu" for form in self.forms.values())
        return Finding(self.task(), framework="torch" if on_gpu else "numpy")


def _get_ready() -> None:
    """A forked worker has neither the thread nor its parent's arrangements for the end."""
    WORKER.start()
    WORKER.add_tick(notices.CENSUS.tick)
    WORKER.add_tick(SEEN.tick)
    exits.at_end(_finish)
    exits.outlast_termination()


def _finish() -> None:
    try:
        WORKER.close()
    finally:
        SEEN.write()
        metrics.publish()
        for site in list(SITES.values()):
            site.noted_gaps()
        notices.report_gaps()


def _forget_parent() -> None:
    """A forked worker counts its own calls, and checks its own first ones."""
    BUDGET.reset()
    notices.CENSUS.reset()
    for tally in dict.fromkeys(list(TALLIES.values())):
        tally.reset()
        for sampler in list(tally.samplers):
            tally.was_called_before_fork |= sampler.calls > 0
            sampler.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
