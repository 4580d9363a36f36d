"""Judging one call of a known layer, on a few of its tokens."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from gpuemu_core.sdk.kernels import Function, Selection, Unchecked, Verdict, adapter_for
from gpuemu_core.sdk.live import (
    Attempt,
    Axis,
    Finding,
    Lineage,
    LiveSite,
    Reference,
    ReferenceCheck,
    ReferenceContract,
    Request,
    Retry,
    Rows,
    checks,
    frameworks,
)
from gpuemu_core.sdk.saving import slots_at_the_call
from gpuemu_torch import snapshots

# A model has hundreds of layers. With these, a call is judged whole up to 32 to 128 tokens, by its width.
_NARROWEST, _WIDEST, _THRIFT = 256, 1024, 32
_MOST_ELEMENTS = 2**22 + 2**20
MISFIT = "the original cannot take this call"
ROWS = "rows"  # an input that tells the reference of attention which queries it has


@dataclass(frozen=True)
class Question:
    inputs: Mapping[str, Any]
    outputs: Mapping[str, Any]
    reference: Function  # takes the inputs by name, and gives the outputs by name
    kernel: Function  # likewise, by the layer's own code and weights, so that a failure can be saved
    save: Callable[[Finding, LayerCheck], Any]  # a failure as data
    weights: Collection[str]
    exact: Collection[str]  # inputs, such as a mask, that the oracle need not vary
    tokens: int | None  # None: the first input's longest axis counts them. 0: they cannot be judged apart.
    whole: Collection[str]  # inputs that every token needs
    lineage: Lineage  # Layers that share one are probed once for what the oracle must know of their formula.
    excuse: Callable[[], str | None]  # asked of a failure: why it need not be this layer's


class LayerSite(LiveSite):
    def __init__(self, name: str) -> None:
        super().__init__(LayerSite, Request(name=name, kind="known layer"))
        self.has_failed = False
        self.dependent: set[str] = set()
        self.saving = _save
        self.start()

    def ask(self, question: Callable[[], Question], precision: str | None, *, generated: bool) -> None:
        """Judge the call that `due` has just counted."""
        attempt = self._claim()
        attempt.is_generated = generated  # It stays private: the weights are real.
        attempt.observer.precision, attempt.observer.framework = precision, "torch"
        if attempt.open(lambda: LayerCheck(self, question, attempt)):
            attempt.finish(None)


def _save(finding: Finding, check: Any) -> Any:
    return check.save(finding, check)


def precision_now(tensors: list[Any]) -> str | None:
    """Raises Unchecked if these tensors cannot be copied, or not now."""
    live = frameworks.adapter_named("torch")
    precision = live.prepare(tensors)
    for tensor in tensors:
        if not tensor.is_complex():
            live.form(tensor)
    return precision


class LayerCheck:
    """`forms` has the shapes at which `kernel` can run. What is judged may have fewer tokens."""

    def __init__(self, site: LayerSite, ask: Callable[[], Question], attempt: Attempt) -> None:
        with snapshots.unobserved():
            question = ask()
            self._rows = rows = _rows_of(question, site.dependent)
            inputs = {name: _select(each, rows.of_input(name)) for name, each in question.inputs.items()}
            self._outputs = {
                name: _select(each, rows.of_output(name, each.shape))
                for name, each in question.outputs.items()
            }
            self.weights = {name: inputs.pop(name) for name in question.weights}
            if _work(inputs, question) > _MOST_ELEMENTS:
                raise Unchecked(checks.TOO_LARGE)
            held = {name: _as_weight(each) for name, each in self.weights.items()}
            held |= {name: _as_weight(each) for name, each in inputs.items() if name in question.exact}
        self._site, self._excuse = site, question.excuse
        self.reference, self.kernel, self.save = question.reference, question.kernel, question.save
        self.precision = attempt.observer.precision
        names = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in inputs | held]
        entry = checks.Entry(inspect.Signature(names), takes_receiver=False, receiver=None)
        contract = ReferenceContract(
            _unbound,
            entry,
            site.name,
            site.request.adjust,
            dependent=site.dependent,
            lends=True,
            lineage=question.lineage,
        )
        self._check = ReferenceCheck(contract, (), inputs | held, attempt.observer, question.reference)
        self.forms = {
            name: checks.form_of(each) for name, each in question.inputs.items() if not each.is_complex()
        }
        self.forms = {n: self.forms[n] for n in (*inputs, *self.weights) if n != ROWS and n in self.forms}
        self.scalars = self._check.scalars
        # A snapshot has all the tokens.
        cut = [n for n in self.forms if n not in self.weights] if site.config.snapshots and rows.kept else []
        slots = slots_at_the_call([question.inputs[n] for n in cut], attempt.copier, site.config.snapshots)
        self.whole = {name: slot.fetch for name, slot in zip(cut, slots, strict=True)}

    def finish(self, result: Any, current: Callable[[Any], Any]) -> None:
        outputs, self._outputs = self._outputs, {}
        self._check.finish(outputs, current)

    def judge(self) -> Finding:
        findings: list[Finding] = []
        # To show that tokens are independent, the reference runs on fewer of these.
        inputs: dict[str, Any] = {}

        def verdict() -> Verdict:
            findings.append(self._check.judge())
            if findings[0].verdict.status == "fail" and (reason := self._excuse()):
                raise Unchecked(reason)
            if self._rows.kept and not findings[0].verdict.ok:
                inputs.update(
                    {n: np.asarray(x) for n, x in findings[0].inputs.items() if n not in self.weights}
                )
            return findings[0].verdict

        try:
            judged = self._rows.judged(verdict, self._evaluate, inputs)
        except Unchecked as reason:
            if str(reason) == MISFIT and self._rows.kept:  # The next call is judged whole.
                self._site.dependent.update(axis.name for axis in self._rows.kept)
                raise Retry(MISFIT) from reason
            raise
        self._site.has_failed |= judged.status == "fail"
        return replace(findings[0], verdict=judged, example=None)

    def _evaluate(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        live = frameworks.adapter_named("torch")
        guarded = live.guarded(self.reference)
        loans = {name: live.lend(each) for name, each in self.weights.items()}

        def run(arrays: Mapping[str, Any]) -> Any:
            return guarded(**arrays, **{name: loan.borrow(shaken=False) for name, loan in loans.items()})

        return Reference(run, adapter_for("torch"), self._site.name).run(inputs)[0]


def _unbound() -> None:
    """Each call has a reference of its own."""


def _as_weight(tensor: Any) -> Any:
    """The oracle holds it as it is, and a large one is lent and not copied."""
    is_plain = type(tensor) is torch.Tensor and tensor.is_floating_point()
    return torch.nn.Parameter(tensor.detach(), requires_grad=False) if is_plain else tensor


def _select(tensor: Any, selection: Selection) -> Any:
    for axis, kept in selection.items():
        tensor = torch.cat([tensor.narrow(axis, at, 1) for at in kept], axis)
    return tensor


def _work(inputs: Mapping[str, Any], question: Question) -> int:
    """The inputs' elements, and for attention between all tokens, about as many as the scores have."""
    first = next(iter(inputs.values()))
    scores = first.numel() * first.shape[-2] // 64 if question.tokens == 0 and first.dim() > 1 else 0
    return int(scores + sum(each.numel() for each in inputs.values()))


def _rows_of(question: Question, dependent: set[str]) -> Rows:
    inputs = {name: each for name, each in question.inputs.items() if name not in question.weights}
    lead = next((each for each in inputs.values() if each.is_floating_point()), next(iter(inputs.values())))
    axes = list(_axes(question, inputs, tuple(lead.shape)))
    tokens = math.prod(axis.size for axis in axes)
    width = _THRIFT * min(max(lead.numel() // max(1, tokens), _NARROWEST), _WIDEST)

    def work(shorter: Mapping[str, int]) -> int:
        return width * math.prod(shorter.get(axis.name, axis.size) for axis in axes)

    return Rows(axes, work, dependent, most=2**62)


def _axes(question: Question, inputs: Mapping[str, Any], lead: tuple[int, ...]) -> Iterator[Axis]:
    """Guesses, which `Rows` confirms before a layer is accused."""
    has_batch = len(lead) > 2

    def batch_axis(name: str, tensor: Any) -> int | None:
        return 0 if tensor.dim() > 1 and len(tensor) == lead[0] else None

    def token_axis(name: str, tensor: Any) -> int | None:
        last = tensor.dim() - (tensor.is_floating_point() or (tensor.dim() > 2 and has_batch))
        places = range(has_batch and tensor.dim() > 1, 0 if name in question.whole else last)
        return next((at for at in reversed(places) if tensor.shape[at] == tokens), None)

    tokens = max(lead[has_batch:-1], default=0) if question.tokens is None else question.tokens
    for label, size, place in (
        ("batch", lead[0] if has_batch else 0, batch_axis),
        ("tokens", tokens, token_axis),
    ):
        outputs = {name: place(name, each) for name, each in question.outputs.items()}
        if size > 1 and None not in outputs.values():
            found = {name: at for name, each in inputs.items() if (at := place(name, each)) is not None}
            # ReferenceCheck puts `output_` before each name.
            placed = {key: at or 0 for name, at in outputs.items() for key in (name, f"output_{name}")}
            yield Axis(label, size, found, placed.__getitem__, is_batch=True)
