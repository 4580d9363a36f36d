"""One run of a saved call, judged by the checks that judged it live."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from gpuemu_core.adapters import adapter_for
from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import BrokenReference, Undefined, Unsupported, UsageError, one_line
from gpuemu_core.live import frameworks, mapping, trees
from gpuemu_core.live.checks import Check, Copier, Entry, Finding, Retry, form_of
from gpuemu_core.live.contracts import Request
from gpuemu_core.live.flows import Flow
from gpuemu_core.live.observer import Observer
from gpuemu_core.live.op_calls import OpCheck, OpContract
from gpuemu_core.live.reference_calls import ReferenceCheck, ReferenceContract
from gpuemu_core.live.saved.building import Builder
from gpuemu_core.live.saved.savers import saver_for
from gpuemu_core.live.saved.values import generated, placed
from gpuemu_core.model import saved as data
from gpuemu_core.model.op import Op
from gpuemu_core.model.registration import suspended
from gpuemu_core.model.saved import Call, OpCall, Saved, Way
from gpuemu_core.model.verdict import inconclusive
from gpuemu_core.plugin.adapter import Arithmetic
from gpuemu_core.plugin.device import Session, SessionRequest
from gpuemu_core.plugin.emulation import require_session
from gpuemu_core.plugin.live import Function, Unchecked
from gpuemu_core.project import targets

Values = Sequence[np.ndarray]
_Parameter = inspect.Parameter
_ROW_GUESSES = 4  # A check of a large call may have to find out which of its axes are not rows.


class Unusable(Exception):
    """This way of making the call does not work here. That says nothing of the kernel."""


class Runner:
    def __init__(self, device: str, watch: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        """`watch` is entered round each call of the kernel."""
        self.device, self._watch = device, watch
        self.builder = Builder(device)
        self._dependent: set[str] = set()
        self._session: Session | None = None

    def run(self, saved: Saved, way: Way, values: Values) -> Finding:
        for _ in range(_ROW_GUESSES):
            try:
                with suspended():
                    return self._run(saved, way, values)
            except Retry as error:
                reason: Exception = error
            except (Unchecked, Undefined, BrokenReference) as error:
                reason = error
                break
        return Finding(inconclusive(str(reason)))

    def accepts(self, saved: Saved, way: Way, values: Values) -> bool:
        """Whether the reference runs. It checks its indices, where compiled code may not."""
        is_a_launch = isinstance(way.kernel.function, data.Launch)
        if is_a_launch or not (isinstance(way.reference, Call) or saved.is_twin):
            return True
        if has_own_twin(saved, way):
            return True
        try:
            with suspended():
                reference = self._reference(saved, way, None)
                adapter_for(saved.framework).evaluate(
                    lambda *arrays: [x for _, x in trees.results(reference(*arrays))],
                    values,
                    Arithmetic(widened=False),
                )
        except Exception:  # noqa: BLE001 - whatever the user's code raises
            return False
        return True

    def op_of(self, call: OpCall) -> Op:
        return targets.load_op(call.op)

    @contextlib.contextmanager
    def arrays(self, saved: Saved, values: Values) -> Iterator[list[Any]]:
        """On the device, which lasts as long as the context."""
        session: contextlib.AbstractContextManager[Session | None] = contextlib.nullcontext()
        if self.device == "emulated":
            session = require_session(SessionRequest())
        calling = adapter_for(saved.framework).calling(
            self.device, [each.dtype for each in saved.inputs], _refuse_fallback
        )
        with calling, session as opened:
            self._session = opened
            pairs = zip(saved.inputs, values, strict=True)
            yield [placed(given, each, saved.framework, self.device, opened) for given, each in pairs]

    def _run(self, saved: Saved, way: Way, values: Values) -> Finding:
        observer, saver = Observer(Copier(math.inf), saved.mode, is_direct=True), saver_for(saved.framework)
        try:
            # Files are imported first, since that may open a device of its own.
            self.builder.load(way)
            with self.arrays(saved, values) as arrays:
                with saver.running(saved.mode, self.device):
                    function, args, kwargs = self.builder.call(way.kernel, arrays)
                if isinstance(launch := way.kernel.function, data.Launch):
                    return self._launch(saved, way, saver_for(launch.framework), function, args, kwargs)
                if saved.gradient is not None:
                    observer.is_direct = False
                    observer.flow = _flow(saved, arrays, observer.copier)
                if has_own_twin(saved, way):
                    check = saver.twin_check(function, args, kwargs, observer, _request(saved))
                else:
                    check = self._check(saved, way, arrays, observer)
                try:
                    with self._watch(), saver.running(saved.mode, self.device), observer.watching():
                        if observer.flow is not None:
                            self._differentiate(saved, way, arrays, observer.flow, check)
                        else:
                            result = _judged_part(way, function(*args, **kwargs))
                except Exception:
                    if not observer.is_stopped:
                        raise
                if not observer.is_stopped and observer.flow is None:
                    check.finish(result, lambda array: array)
        except Unchecked:
            observer.copier.release()
            raise
        except (Exception, SystemExit) as error:
            observer.copier.release()
            raise Unusable(str(error) if isinstance(error, UsageError) else one_line(error)) from error
        try:
            return cast(Finding, check.judge())
        finally:
            observer.copier.release()

    def _differentiate(self, saved: Saved, way: Way, arrays: Sequence[Any], flow: Flow, check: Check) -> None:
        """The gradient that flowed in was a user's too, and is generated."""
        inputs, adapter = dict(flow.inputs), adapter_for(saved.framework)

        def forward(*primals: Any) -> list[Any]:
            given = dict(zip(map(id, inputs.values()), primals, strict=True))
            function, args, kwargs = self.builder.call(way.kernel, [given.get(id(x), x) for x in arrays])
            return [each for _, each in trees.results(_judged_part(way, function(*args, **kwargs)))]

        outputs, pullback = adapter.vjp(forward, list(inputs.values()))
        check.finish(outputs[0] if len(outputs) == 1 else tuple(outputs), lambda array: array)
        upstream: dict[int, Any] = {}
        for name, output in flow.results.items():
            form = form_of(output)
            if dtypes.is_differentiable(form.dtype):
                given = data.Input("upstream", form.shape, form.dtype)
                values = generated(given, "gaussian", "", 1, len(upstream))
                upstream[id(output)] = placed(given, values, saved.framework, self.device, self._session)
                flow.add_upstream(name, upstream[id(output)])
        for name, gradient in zip(
            inputs, pullback([upstream.get(id(each)) for each in outputs]), strict=True
        ):
            if gradient is not None:
                flow.add_gradient(name, gradient)

    def _launch(self, saved: Saved, way: Way, saver: Any, launch: Any, args: Any, kwargs: Any) -> Finding:
        request = _request(saved)
        if isinstance(way.reference, OpCall):
            request = _request(saved, op=request.adjust(self.op_of(way.reference)))
        elif way.reference is not None:
            request = _request(saved, reference=self.builder.build(way.reference.function))
        with self._watch():
            verdict = saver.judged_launch(launch, args, kwargs, request)
        # It was judged as a GPU's launch is, without the device's record.
        provisos = self._session.record().provisos if self._session else ()
        return Finding(inconclusive(provisos[0]) if verdict.ok and provisos else verdict)

    def _check(self, saved: Saved, way: Way, arrays: Sequence[Any], observer: Observer) -> Check:
        adjust = _request(saved).adjust
        if isinstance(call := way.reference, OpCall):
            op, inputs = adjust(self.op_of(call)), self.builder.table(call.inputs, arrays)
            more = {"out": self.builder.build(call.out, arrays), "inplace": call.inplace}
            more = {name: value for name, value in more.items() if name not in inputs}
            by_name = {param.name for param in op.inputs if param.keyword_only}
            entry = _entry([name for name in inputs if name not in by_name], by_name & inputs.keys(), more)
            contract = OpContract(op, entry, "the kernel")
            contract.dependent = self._dependent
            return OpCheck(contract, (), inputs | more, observer)
        twin_of = frameworks.adapter_named(saved.framework) if saved.is_twin else None
        entry = _entry([each.name for each in saved.inputs])
        # A reference that is bound is called as it is. This one makes its own objects from the arrays.
        unbound = ReferenceContract(tuple, entry, "the kernel", adjust, None, twin_of, self._dependent)
        return ReferenceCheck(unbound, arrays, {}, observer, self._reference(saved, way, arrays))

    def _reference(self, saved: Saved, way: Way, example: Sequence[Any] | None) -> Function:
        """A function of all the inputs. A framework may need an `example` to make a twin."""
        call = way.reference if isinstance(way.reference, Call) else data.rewritten(way.kernel, _uncompiled)
        bound = None
        if way.reference is None and example is not None:
            function, args, kwargs = self.builder.call(call, example)
            if (found := frameworks.eager_twin(function)) is not None:
                bound = found[1].bind_reference(found[0], args, kwargs)
                bound = None if bound is found[0] else bound

        def reference(*arrays: Any) -> Any:
            function, args, kwargs = self.builder.call(call, arrays)
            twin = frameworks.eager_twin(function) if way.reference is None else None
            return (bound or (twin[0] if twin else function))(*args, **kwargs)

        vars(reference).update({"precision": bound.precision} if hasattr(bound, "precision") else {})  # type: ignore[union-attr]
        return reference


def _judged_part(way: Way, result: Any) -> Any:
    result = asyncio.run(result) if inspect.iscoroutine(result) else result
    return result if way.result is None else mapping.follow(result, way.result)


def _flow(saved: Saved, arrays: Sequence[Any], copier: Copier) -> Flow:
    """Weights take turns, and that whose gradient was wrong goes first."""
    pairs = zip(saved.inputs, arrays, strict=True)
    able = {id(x) for given, x in pairs if dtypes.is_differentiable(given.dtype) and given.place != "numpy"}
    turns = {
        x.name: int(not str(saved.gradient).endswith(x.name.removeprefix("self_"))) for x in saved.inputs
    }
    return Flow(copier, lambda array: id(array) in able, turns)


def has_own_twin(saved: Saved, way: Way) -> bool:
    return saved.is_twin and way.reference is None and saver_for(saved.framework).has_twin_check


def _uncompiled(value: Any) -> Any:
    return value.function if isinstance(value, data.Compiled) else NotImplemented


def _request(saved: Saved, **more: Any) -> Request:
    return Request(atol=saved.atol, rtol=saved.rtol, precision=saved.precision, **more)


def _entry(names: Sequence[str], keywords: Any = (), optional: Any = None) -> Entry:
    by_name = functools.partial(_Parameter, kind=_Parameter.KEYWORD_ONLY)
    parameters = [_Parameter(name, _Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    parameters += [*map(by_name, keywords), *(by_name(name, default=None) for name in optional or ())]
    return Entry(inspect.Signature(parameters), False, None)


def _refuse_fallback(report: Any) -> None:
    if isinstance(report, Unsupported):
        raise Unusable(str(report))
