"""Judging one call of a compiled graph, part by part."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from gpuemu_core.sdk.basics import BrokenReference, Undefined, dtypes
from gpuemu_core.sdk.kernels import Form, Unchecked, Verdict
from gpuemu_core.sdk.live import (
    WORKER,
    Attempt,
    Cancelled,
    Copier,
    Declined,
    Finding,
    LiveSite,
    Observer,
    ReferenceCheck,
    Retry,
    checks,
    described,
    frameworks,
)
from gpuemu_torch.graphs.blame import Blame, layer_of
from gpuemu_torch.graphs.capture import Capture
from gpuemu_torch.graphs.draws import drops_unseen
from gpuemu_torch.graphs.parts import Part
from gpuemu_torch.graphs.rewrites import made_up_for
from gpuemu_torch.graphs.source import SUBCLASS, Sizes, name_of, namespace_of
from gpuemu_torch.graphs.sweep import Sweep
from gpuemu_torch.guard import is_collective
from gpuemu_torch.snapshots import is_on_host

# One call leaves the rest of the queue to other kernels.
_SHARE_OF_QUEUE = 0.75
_HALVES = (torch.float16, torch.bfloat16)


@dataclass
class Graph:
    """What the checks of one graph share."""

    site: LiveSite
    sweep: Sweep
    is_backward: bool
    doubts_replays: bool = False  # A CUDA graph's replay once differed from the same kernels, uncaptured.
    blame: Blame = field(default_factory=Blame)
    may_run_twice: bool = field(init=False)
    sets_autocast: bool = field(init=False)

    def __post_init__(self) -> None:
        source = self.sweep.source
        # A subclass, as DTensor is, has steps that the graph does not show.
        self.may_run_twice = SUBCLASS not in source.unseen.values() and not any(
            map(_reaches_outside, _with_bodies(source.nodes, source.attributes.values()))
        )
        self.sets_autocast = any("autocast" in name_of(node) for node in source.nodes)

    def label(self, layer: str) -> str:
        return f"{layer}{' (backward)' * self.is_backward}" if layer else self.site.name

    def gaps(self) -> Mapping[str, str]:
        gaps = {self.label(layer_of(part)): gap for part, gap in self.sweep.gaps().items()}
        return gaps | {self.label(layer): gap for layer, gap in self.sweep.unseen.items()}


@dataclass
class Judged:
    """One part of one call."""

    part: Part
    sizes: Sizes
    forms: Mapping[str, Form]
    scalars: Mapping[str, Any]
    finding: Finding
    precision: str | None

    def finish(self, result: Any, current: Callable[[Any], Any]) -> None:
        pass

    def judge(self) -> Finding:
        return self.finding


class PartsCheck:
    forms: Mapping[str, Form] = {}
    scalars: Mapping[str, Any] = {}

    def __init__(self, graph: Graph, args: Sequence[Any], attempt: Attempt) -> None:
        self._graph, self._sweep = graph, graph.sweep
        attempt.is_twin = True
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        self._precision = frameworks.adapter_named("torch").prepare(tensors)
        self._is_emulated = any(tensor.is_cuda and is_on_host(tensor) for tensor in tensors)
        is_training = graph.is_backward or torch.is_grad_enabled()
        self.tap = Capture(self._sweep.source, args, attempt, is_training=is_training)
        self.tap.may_run_twice, self.tap.doubts_replays = graph.may_run_twice, graph.doubts_replays
        self._parts = self._choose(attempt)
        self.tap.begin()

    def _choose(self, attempt: Attempt) -> list[Part]:
        site, sweep, tap = self._graph.site, self._sweep, self.tap
        most = attempt.copier.limit * _SHARE_OF_QUEUE
        room = most - WORKER.held
        if room < most / 2:
            raise Retry(checks.QUEUE_FULL)
        chosen: dict[Part, None] = {}
        is_full = is_too_large = False
        for part in sweep.candidates(attempt.reason, repeats_failures=site.mode == "raise"):
            needed = tap.extra_bytes(part)
            if needed > most:
                sweep.was_too_large(part)
                is_too_large = True
            elif is_full := tap.nbytes + needed > room:
                break
            else:
                tap.want(part)
                chosen[part] = None
        sweep.take(self, list(chosen))
        site.insist(is_full and bool(sweep.waiting()))
        if not chosen:
            if is_full:
                raise Retry(checks.QUEUE_FULL)
            if is_too_large:
                raise Unchecked(checks.TOO_LARGE)
            raise Declined if sweep.parts else Unchecked(next(iter(sweep.unseen.values())))
        # A backward graph may overwrite what was saved for it.
        if attempt.reason in ("first", "sweep") and tap.may_run_twice and not self._graph.is_backward:
            tap.watch_inputs(room)
        return list(chosen)

    def finish(self, result: Any, current: Callable[[Any], Any]) -> None:
        self.tap.end(result)
        if self.tap.replay_differs and not self._graph.doubts_replays:
            self._graph.doubts_replays = True
            self._sweep.reopen([part for part in self._sweep.parts if part.is_last])

    def judge(self) -> Finding:
        try:
            # Until the kernels have run twice, it is not known whether they or the replay are to blame.
            if self.tap.replay_differs and not self.tap.doubts_replays:
                raise Retry("its CUDA graph gave other results than its kernels")
            return self._judge()
        finally:
            self._sweep.give_back(self)
            self._graph.site.insist(bool(self._sweep.waiting()))

    def _judge(self) -> Finding:
        sweep, judged, reasons = self._sweep, dict[Part, Judged](), list[Exception]()
        overwrites: list[tuple[str, Finding, Judged]] = []
        for part in self._parts:
            try:
                WORKER.between_parts()
                judged[part] = found = self._judge_part(part)
            except Cancelled:
                if not judged:
                    raise
                break  # The program is exiting, and what has been found so far is still told.
            except (Unchecked, BrokenReference, Undefined) as raised:
                reasons.append(error := _cause(raised))
                reason = str(error) if isinstance(error, Unchecked) else "it cannot run in float64"
                if isinstance(error, BrokenReference):
                    text = f"{self._graph.label(layer_of(part))} cannot run in float64: {described(error)}"
                    self._graph.site.tally.log_once(logging.INFO, part.structure, text, error)
                sweep.missed(part, reason, for_good=not isinstance(error, Retry))
                continue
            if not overwrites and (node := self.tap.overwritten(part)) is not None:
                message = f"it wrote to its input {part.names[node]}, which its source only reads"
                finding = replace(found.finding, verdict=Verdict("fail", "mismatch", message))
                overwrites.append((self._graph.site.name, finding, found))
            # A mask of zeros, say, is all that a part with no float input will ever give.
            is_fixed = not any(dtypes.is_float(form.dtype) for form in found.forms.values())
            if is_fixed and "zeros_would_pass" in found.finding.verdict.rules:
                sweep.judged(part, is_wrong=False)
            elif found.finding.verdict.ok:
                sweep.judged(part, is_wrong=False)
                found.finding = Finding(found.finding.verdict)  # Its arrays can go.
            elif found.finding.verdict.status != "fail":
                sweep.missed(part, "no call could show it right or wrong")
        verdicts = {part: found.finding.verdict for part, found in judged.items()}
        passed = [part for part, verdict in verdicts.items() if verdict.ok]
        failed = {part: v for part, v in verdicts.items() if v.status == "fail" and self._stands(part)}
        wrong = overwrites + [
            (self._graph.label(layer), replace(judged[part].finding, verdict=verdict), judged[part])
            for layer, (part, verdict) in self._graph.blame(failed, sweep.parts).items()
        ]
        if passed or wrong:
            total, count = (
                sum(getattr(verdicts[part], name) for part in passed) for name in ("total", "judged")
            )
            return Finding(Verdict("pass", total=total, judged=count), framework="torch", parts=wrong)
        unsure = next((verdict for verdict in verdicts.values() if verdict.status != "fail"), None)
        if unsure is None:
            raise reasons[0] if reasons else Retry("a buffer held something else")
        return Finding(unsure, framework="torch")

    def _judge_part(self, part: Part) -> Judged:
        if not self._is_emulated and any(map(drops_unseen, part.steps)):
            raise Unchecked("random")
        arguments, results = self.tap.arguments(part), self.tap.results(part)
        contract, copier = self._sweep.twin_of(part)[1], Copier(math.inf)
        try:
            check = ReferenceCheck(
                contract, arguments, {}, Observer(copier, self._precision_of(part), "torch")
            )
            check.finish(results, lambda tensor: tensor)
            finding = check.judge()
        finally:
            copier.release()
        if not finding.verdict.ok:
            self.tap.confirm_weights(part)
        return Judged(
            part, self.tap.sizes, self.tap.forms(part), check.scalars, finding, self._precision_of(part)
        )

    def _precision_of(self, part: Part) -> str | None:
        """A part does not enter the graph's autocast regions, so their formats are read off its steps."""
        arrays = self._sweep.source.arrays
        used = {arrays[step].dtype for step in part.steps if step in arrays and self._graph.sets_autocast}
        formats = [dtypes.canonical(dtype) for dtype in _HALVES if dtype in used]
        return max(filter(None, (self._precision, *formats)), key=dtypes.unit, default=None)

    def _stands(self, part: Part) -> bool:
        """A pass may rewrite some steps so that a buffer rightly holds something else. Those that follow tell."""
        node, sweep = part.results[0], self._sweep
        if part.identity not in (each.identity for each in sweep.parts):
            return False
        if node.name in sweep.tapped and not part.is_last:
            if not any(map(self.tap.has, sweep.readers[node])) and not sweep.is_settled(part):
                sweep.missed(part, "it differed, in a call that could not show why")
                return False
            if rewritten := made_up_for(part, sweep, self.tap):
                sweep.mend(rewritten)
                return False
        sweep.judged(part, is_wrong=True)
        return True


def _cause(error: Exception) -> Exception:
    while isinstance(error, BrokenReference) and isinstance(error.__cause__, Unchecked | BrokenReference):
        error = error.__cause__
    return error


def _with_bodies(nodes: Iterable[Any], attributes: Iterable[Any]) -> Iterator[Any]:
    """With the steps of autograd functions and branches."""
    yield from nodes
    for attribute in attributes:
        for module in attribute.modules() if isinstance(attribute, torch.fx.GraphModule) else ():
            yield from module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ()


def _reaches_outside(node: Any) -> bool:
    """It may talk to other processes, or change state that it finds by name."""
    if (namespace := namespace_of(node)) in ("aten", "prims", "higher_order"):
        return False
    is_named = any(isinstance(each, str) for each in (*node.args, *node.kwargs.values()))
    return is_named or is_collective(namespace, name_of(node))
