"""Checking the backward pass of a live call. It is counted apart, as `NAME (backward)`.

A call that is due is followed: its arguments are copied as for any check, and the framework's adapter reports
the gradients when they come. Nothing is counted for a call whose backward pass never does.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import logging
import math
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gpuemu_core.base.errors import BrokenReference
from gpuemu_core.live import checks, mapping, records, trees, weights
from gpuemu_core.live.attempt import NO_KEY, Attempt
from gpuemu_core.live.checks import QUEUE_FULL, TOO_LARGE, Check, Copier, Finding, Retry
from gpuemu_core.live.flows import NO_GRADIENT, Flow, NothingFlows
from gpuemu_core.live.observer import Observer
from gpuemu_core.live.op_calls import OpCheck, OpContract
from gpuemu_core.live.reference_calls import ReferenceCheck, ReferenceContract
from gpuemu_core.live.reporter import Reporter
from gpuemu_core.live.rows import GRADIENT
from gpuemu_core.live.sampler import Choice, Sampler
from gpuemu_core.model.registration import SUSPENDED
from gpuemu_core.plugin.live import Form, Tracker, Unchecked

Contract = OpContract | ReferenceContract

# How many more calls of a class are followed beyond those that are due, and for how many classes.
_MOST_TRIES, _MOST_OWED = 3, 256
# Calls that wait for their backward pass may hold this share of the queue, and after so many seconds give it up.
_WAITING_SHARE, _PATIENCE = 0.25, 300.0

_waiting: weakref.WeakSet[BackwardCheck] = weakref.WeakSet()


class _EveryAxis(set[str]):
    """A weight's gradient sums over the rows, so no axis of the call may be cut."""

    def __contains__(self, axis: object) -> bool:
        return True


class Backward:
    """The backward passes of one kernel."""

    def __init__(self, forward: Reporter, contract: Callable[[Any], Contract]) -> None:
        self._forward, self._contract = weakref.ref(forward), contract
        self._owed: set[Hashable] = set()
        self._answered: set[Hashable] = set()
        self._tries: collections.Counter[Hashable] = collections.Counter()
        self._turns: collections.Counter[str] = collections.Counter()
        self._dependent = {weights.CHANGED}  # An optimiser's step follows at once.

    @property
    def forward(self) -> Reporter:
        forward = self._forward()
        if forward is None:
            raise NothingFlows
        return forward

    @functools.cached_property
    def _site(self) -> tuple[Reporter, Sampler]:
        """And the sampler that counts its calls. Those that are followed are chosen by the kernel's own."""
        forward = self.forward
        target = forward.request.target or records.spell_kernel(forward.public, forward.module, forward.name)
        site = Reporter(
            forward.public, replace(forward.request, name=f"{forward.name} (backward)", target=target)
        )
        counting, site.sampler, site.config, site.mode = (
            site.sampler,
            forward.sampler,
            forward.config,
            forward.mode,
        )
        site.saving = forward.saving
        site.tally.samplers.add(counting)
        site.tally.is_watched = True
        return site, counting

    def before(self, key: Hashable) -> None:
        """A call that is to be followed is not for that reason a new class to the kernel's sampler."""
        if key in self._owed:
            self.forward.sampler.see_again(key)

    def follow(
        self, key: Hashable, args: Sequence[Any], kwargs: Mapping[str, Any], attempt: Attempt | None
    ) -> BackwardCheck | None:
        """Before the kernel runs. `attempt` checks its result. This never raises: the program may not be training."""
        if not (attempt or key in self._owed) or SUSPENDED.get():
            return None
        self._owed.discard(key)
        with contextlib.suppress(Exception):
            contract = self._contract(self.forward)
            adapter = checks.framework_of(arrays := trees.arrays_in([args, kwargs]))
            hidden = getattr(contract, "twin_of", None) is not None or contract.entry.receiver is not None
            if (tracker := adapter.track(args, arrays, has_state=hidden)) is None:
                return None
            limit = self.forward.config.queue_size if self.forward.mode == "warn" else math.inf
            if not _has_room(limit):
                self.owe(key, counts=False)
                return None
            check = BackwardCheck(self, key, Observer(Copier(limit), adapter.prepare(arrays)), tracker)
            check.is_budgeted = attempt is not None and attempt.reason == "budget"
            check.begin(contract, args, kwargs, tracker.takes_gradient)
            return check
        return None

    def due(self, key: Hashable) -> bool:
        """For a framework that tells of each backward pass: count one, and say whether to `submit` it."""
        if SUSPENDED.get():
            return False
        site, sampler = self._site
        next(sampler.counter)
        if (choice := sampler.decide(key)) is not None:
            sampler.note_cost(cost := site.sampler.cost, cost)
            sampler.settle(choice, cost, cost, is_judged=True)
        return choice is not None

    def error(self, error: Exception) -> None:
        """Count a backward pass that was due and could not be checked."""
        Attempt(self._site[0]).refuse(error)

    def submit(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        result: Any,
        upstream: Sequence[Any],
        gradients: Mapping[int, Any],
        *,
        framework: str,
        precision: str | None = None,
        generated: bool = False,
        is_private: bool = False,
    ) -> None:
        """As `LiveSite.submit`, for a backward pass that is over.

        `upstream` has one gradient, or None, for each value of `trees.results(result)`. `gradients` are those of
        the arguments' arrays, by their `id`.
        """
        limit = self.forward.config.queue_size if self.forward.mode == "warn" else math.inf
        check = BackwardCheck(self, NO_KEY, Observer(Copier(limit), precision, framework), None)
        flowing = {id(value): each for (_, value), each in zip(trees.results(result), upstream, strict=True)}
        with contextlib.suppress(NothingFlows):
            check.begin(self._contract(self.forward), args, kwargs, lambda array: id(array) in gradients)
            with check.noting_errors():
                check.finish_forward(result)
                for name, value in check.flow.results.items():
                    if (given := flowing.pop(id(value), None)) is not None:
                        check.flow.add_upstream(name, given)
                if any(given is not None for given in flowing.values()):
                    raise Unchecked("a result that the reference does not differentiate has a gradient")
                for name, array in check.flow.inputs.items():
                    check.flow.add_gradient(name, gradients[id(array)])
            check.flow.let_go()
            check.arrived(generated=generated, is_private=is_private)

    def awaits(self, key: Hashable) -> None:
        """A trial run has no backward pass, so more calls of a class are followed until one has come."""
        if key not in self._answered:
            self.owe(key)

    def owe(self, key: Hashable, *, counts: bool = True) -> None:
        """The next call of this class is followed, whether or not it is due."""
        forward = self._forward()
        if forward is None or key is NO_KEY or (key not in self._tries and len(self._tries) >= _MOST_OWED):
            return
        self._tries[key] += counts
        if self._tries[key] <= _MOST_TRIES:
            self._owed.add(key)
            forward.sampler.seen.discard(key)

    def new_flow(self, copier: Copier, takes_gradient: Callable[[Any], bool]) -> Flow:
        return Flow(copier, takes_gradient, self._turns)

    def variants(self, contract: Contract) -> list[Contract]:
        """For the whole call, and failing that for some of its rows."""
        found = [copy.copy(contract), copy.copy(contract)]
        vars(found[0])["dependent"], vars(found[1])["dependent"] = _EveryAxis(), self._dependent
        return found

    def attempt(self, key: Hashable, flow: Flow, choice: Choice | None) -> Attempt:
        site, counting = self._site
        if key is not NO_KEY:
            next(counting.counter)
        if key not in self._answered and key in self._tries:
            self._answered.add(key)
            self.before(key)
            self._owed.discard(key)
            self._tries[key] = 0
        self._turns.update(flow.wanted)
        if not all(self._turns[name] for name in flow.left_out):
            self.owe(key)
        if flow.beyond_reach and flow.wanted:
            message = (
                f"{site.name}: the gradient of {', '.join(flow.beyond_reach[:3])} is too large to be judged"
            )
            site.tally.log_once(logging.WARNING, "beyond reach", message)
        return Attempt(site, key, choice)


class BackwardCheck:
    """Implements `Check` and `plugin.live.GradientSink`. Only the framework's graph keeps it alive."""

    def __init__(self, kernel: Backward, key: Hashable, observer: Observer, tracker: Tracker | None) -> None:
        self._kernel, self._key, self._observer, self._tracker = kernel, key, observer, tracker
        self.forms: Mapping[str, Form] = {}
        self.scalars: Mapping[str, Any] = {}
        self.flow = kernel.new_flow(observer.copier, bool)
        self.started, self.is_budgeted, self._is_twin = time.monotonic(), False, False
        self._check: Check | None = None
        self._error: Exception | None = None
        self._doubts: list[tuple[str, Callable[[], Any]]] = []
        self._unclaimed = weakref.finalize(self, observer.copier.release)
        self._unclaimed.atexit = False

    @property
    def held(self) -> int:
        return self._observer.copier.held

    def begin(
        self,
        contract: Contract,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        takes_gradient: Callable[[Any], bool],
    ) -> None:
        observer, self._is_twin = self._observer, getattr(contract, "twin_of", None) is not None
        for each in self._kernel.variants(contract):
            self._error, self.flow = None, self._kernel.new_flow(observer.copier, takes_gradient)
            observer.flow = self.flow
            with self.noting_errors():
                kind: Any = OpCheck if isinstance(each, OpContract) else ReferenceCheck
                self._check = mapping.with_result(kind(each, args, kwargs, observer), each.entry)
                self.forms, self.scalars = self._check.forms, self._check.scalars
            if str(self._error) not in (TOO_LARGE, QUEUE_FULL):
                break
        forward = self._kernel.forward
        forward.remember(self, getattr(forward, "kernel", forward.public), contract, (args, kwargs), observer)
        if self._tracker is not None:
            self._tracker.before(self.flow.inputs)

    def finish_forward(self, result: Any) -> None:
        if self._check is not None:
            self._check.finish(result, lambda array: array)

    def follow(self, result: Any) -> None:
        """After the kernel has run. Even a call that cannot be judged is followed, to be counted."""
        with self.noting_errors():
            self.finish_forward(result)
        tracker, self._tracker = self._tracker, None
        results = dict(trees.results(result)) if self._error else self.flow.results
        self.flow.let_go()
        with contextlib.suppress(Exception):
            assert tracker is not None
            if tracker.attach(results, result, self):
                _waiting.add(self)
                self._kernel.awaits(self._key)

    @contextlib.contextmanager
    def noting_errors(self) -> Iterator[None]:
        try:
            yield
        except NothingFlows:
            raise
        except Exception as error:  # noqa: BLE001 - counted when the backward pass comes
            self.refuse(error)

    def refuse(self, error: Exception) -> None:
        # A traceback would keep the program's arrays alive.
        if isinstance(error, Unchecked):
            error.__traceback__ = error.__context__ = None
        self._error = self._error or error
        self._check = None
        self._observer.copier.release()

    def upstream(self, name: str, gradient: Any, sign: int = 1) -> None:
        with self.noting_errors():
            if self._check is not None:
                self.flow.add_upstream(name, gradient, sign)

    def gradient(self, name: str, gradient: Any) -> None:
        with self.noting_errors():
            if self._check is not None and name in self.flow.wanted:
                self.flow.add_gradient(name, gradient)

    def drop(self, name: str) -> None:
        self.flow.drop(name)

    def refuse_if(self, flag: Any, reason: str) -> None:
        with self.noting_errors():
            if self._check is not None:
                self._doubts.append((reason, self._observer.copier.copy({"": (flag, {})})[""]))

    def watching(self) -> contextlib.AbstractContextManager[object]:
        on_gpu = any(form.device == "cuda" for form in self.forms.values())
        return self._observer.watching_launches() if on_gpu else contextlib.nullcontext()

    def arrived(self, *, generated: bool = False, is_private: bool = True) -> None:
        _waiting.discard(self)
        if self._kernel._forward() is None:
            return
        self._unclaimed.detach()
        attempt = self._kernel.attempt(self._key, self.flow, Choice("budget") if self.is_budgeted else None)
        attempt.copier, attempt.is_twin = self._observer.copier, self._is_twin
        attempt.is_generated, attempt.is_private = generated, is_private or not generated
        if self._error is not None:
            attempt.refuse(self._error)
        elif attempt.open(lambda: self):
            attempt.finish(None)

    def finish(self, result: Any, current: Callable[[Any], Any]) -> None:
        pass

    def judge(self) -> Finding:
        for reason, is_so in self._doubts:
            if is_so():
                raise Unchecked(reason)
        while True:
            finding = self._judged()
            verdict = finding.verdict
            if verdict.status == "fail" and verdict.kind != "gradient":
                raise Unchecked("the forward result is wrong")
            if verdict.status != "fail" or verdict.comparison is None or verdict.comparison.expected.any():
                return finding
            # The reference detaches this input, or is a staircase that the kernel passes gradients through.
            self.flow.drop(verdict.comparison.name.removeprefix(GRADIENT))

    def _judged(self) -> Finding:
        assert self._check is not None
        try:
            return self._check.judge()
        except BrokenReference as error:
            if isinstance(error.__cause__, Unchecked):
                raise
            # If it cannot run at all, the check of the forward pass says so.
            raise Unchecked(NO_GRADIENT) from None


def _has_room(limit: float) -> bool:
    waiting = list(_waiting)
    for check in waiting:
        if time.monotonic() - check.started > _PATIENCE:
            check.refuse(Retry("the backward pass came too late"))
    return sum(check.held for check in waiting) <= _WAITING_SHARE * limit
