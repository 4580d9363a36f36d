"""Seeing the calls of known layers inside torch.compile.

Dynamo traces a wrong layer faithfully, so compiled code agrees with its graph. This looks on while Dynamo
traces, and adds no node and no guard. When the compilation is over, each layer's steps are run and judged.
"""

from __future__ import annotations

import functools
import threading
import types
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from gpuemu_core.sdk.basics import ValidationError
from gpuemu_core.sdk.kernels import SUSPENDED, Unchecked, suspended
from gpuemu_core.sdk.live import LOG, WORKER, described
from gpuemu_torch import snapshots
from gpuemu_torch.layers import cuts, eager, known, models, questions
from gpuemu_torch.layers.calls import CACHE, Call, is_cache, leaves
from gpuemu_torch.layers.cuts import Cut, Span
from gpuemu_torch.layers.known import Kind, Layer
from gpuemu_torch.layers.site import Question, precision_now
from gpuemu_torch.layers.stand_ins import Survey

# The share of the queue that may be in use, and how often and for how many seconds to wait for that.
_ROOM, _MOST_WAITS, _WAIT = 0.75, 300, 0.1
# The same steps over large weights are judged in this many graphs, such as a prefill and a decoding step.
_MOST_DEAR_TRACES = 2


@dataclass
class _Open:
    """A layer whose call is being traced."""

    layer: Layer
    module: Any
    survey: Survey
    given: dict[str, list[Span]] = field(default_factory=dict)
    is_in_cache: bool = False


@dataclass
class _Note:
    module: Any
    survey: Survey
    cut: Cut
    autocasts: Mapping[str, Any]


@dataclass
class _Compilation:
    open: list[_Open] = field(default_factory=list)
    # Inner layers end first. Dynamo may start again, and then its last trace counts.
    notes: dict[Layer, _Note | Exception] = field(default_factory=dict)
    has_begun: bool = False


class _Thread(threading.local):
    compilation: _Compilation | None = None


_thread = _Thread()


@functools.cache
def install() -> None:
    from torch._dynamo import convert_frame, symbolic_convert

    translator, converter = symbolic_convert.InstructionTranslatorBase, convert_frame.CatchErrorsWrapper
    trace, convert = translator.call_function, converter.__call__

    @functools.wraps(trace)
    def call_function(self: Any, fn: Any, args: Any, kwargs: Any) -> Any:
        compilation = _thread.compilation
        if compilation is None or (watched := _guarded(_watched, compilation, self, fn)) is None:
            return trace(self, fn, args, kwargs)
        graph, given = self.output.graph, (list(args), dict(kwargs))
        last, depth = next(iter(reversed(graph.nodes)), None), len(compilation.open)
        if isinstance(watched, _Open):
            compilation.open.append(watched)
        elif watched == CACHE:
            compilation.open[-1].is_in_cache = True
        try:
            result = trace(self, fn, args, kwargs)
        finally:
            del compilation.open[depth:]
            if watched == CACHE:
                compilation.open[-1].is_in_cache = False
        if not self.output.should_exit:
            _guarded(_ended, compilation, self, watched, given, _since(graph, last))
        return result

    @functools.wraps(convert)
    def convert_and_check(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _thread.compilation is not None or SUSPENDED.get() or torch.compiler._is_exporting_flag:
            return convert(self, *args, **kwargs)
        compilation = _thread.compilation = _Compilation()
        try:
            with eager.unprofiled():
                result = convert(self, *args, **kwargs)
        finally:
            _thread.compilation = None
        with eager.unprofiled():
            _judge_all(compilation.notes)
        return result

    translator.call_function, converter.__call__ = call_function, convert_and_check


def _guarded(step: Any, *args: Any) -> Any:
    try:
        return step(*args)
    except Exception as error:  # noqa: BLE001 - it must not stop the compilation
        _complain(described(error))
        return None


@functools.cache
def _complain(text: str) -> None:
    LOG.warning("gpuemu: some layers inside torch.compile go unchecked: %s", text)


def _watched(compilation: _Compilation, tx: Any, fn: Any) -> _Open | str | None:
    """A known layer, or else the path of a call whose result the layer that makes it is given."""
    if not compilation.has_begun:
        compilation.has_begun = True
        models.refresh_all()
    parts = vars(fn.realize())  # Dynamo is about to realise it too.
    callee = _callee(fn.realize())
    if compilation.open:
        outer = compilation.open[-1]
        if "obj" in parts and getattr(callee, "__name__", "") == "update":
            return CACHE if is_cache(_read(parts["obj"])) and not outer.is_in_cache else None
        if path := next((path for path, child in outer.survey.foreign.items() if child is callee), None):
            return path
        for inner in outer.layer.functions:
            current = inner.current(outer.module)
            if callee is (current.func if isinstance(current, functools.partial) else current):
                return _opened(compilation, inner, outer.module)
    if not isinstance(callee, torch.nn.Module):
        return None
    if id(callee) not in known.LAYERS:
        known.adopt(callee, lambda: [*eager.callers(), *_modules_in(tx.output.root_tx.f_locals)])
    layer = known.layer_of(callee)
    return None if layer is None else _opened(compilation, layer, callee)


def _opened(compilation: _Compilation, layer: Layer, module: Any) -> _Open | None:
    try:
        return _Open(layer, module, questions.survey_of(layer, module))
    except Unchecked as reason:
        compilation.notes[layer] = reason
        return None


def _callee(variable: Any) -> Any:
    parts = vars(variable)
    if "func" in parts and "keywords" in parts:
        return _callee(parts["func"].realize())
    return next((parts[name] for name in ("wrapper_obj", "fn", "value") if name in parts), None)


def _modules_in(variables: Mapping[str, Any]) -> list[Any]:
    return leaves(dict(variables), torch.nn.Module)


def _since(graph: Any, last: Node | None) -> list[Node]:
    nodes = []
    for node in reversed(graph.nodes):
        if node is last or node.op == "placeholder":
            break
        nodes += [node] * (node.op != "get_attr")
    return nodes[::-1]


def _ended(
    compilation: _Compilation, tx: Any, watched: _Open | str, given: Any, nodes: Sequence[Node]
) -> None:
    args, kwargs = given
    call = Call(
        tuple(map(_read, args)), {name: _read(each) for name, each in kwargs.items()}, _read(tx.stack[-1])
    )
    span = Span(call, nodes)
    if isinstance(watched, str):
        compilation.open[-1].given.setdefault(watched, []).append(span)
        return
    layer = watched.layer
    compilation.notes.pop(layer, None)
    try:
        arguments = questions.named(layer, call)
        free = {name: part for name, part in arguments.items() if not questions.is_structural(name)}
        activations = {node: name for name, part in free.items() for node in leaves(part, Node)}
        cut = cuts.cut_out(span, watched.given, activations, tx.output)
    except Unchecked as reason:
        compilation.notes[layer] = reason
        return
    devices = {"cpu", *(form.device.type for form in cut.generated.values())}
    autocasts = {d: torch.get_autocast_dtype(d) if torch.is_autocast_enabled(d) else None for d in devices}
    compilation.notes[layer] = _Note(watched.module, watched.survey, cut, autocasts)


def _read(variable: Any) -> Any:
    """Dynamo's view of a value, with nodes for tensors and sizes. Realising a lazy one would add a guard."""
    if not variable.is_realized():
        return variable.peek_value()
    variable = variable.realize()
    parts = vars(variable)
    if isinstance(parts.get("proxy"), torch.fx.Proxy):
        return parts["proxy"].node
    if isinstance(items := parts.get("items"), dict):
        return {_read(key.vt): _read(part) for key, part in items.items()}
    if isinstance(items, list):
        return (list if variable.python_type() is list else tuple)(map(_read, items))
    return parts.get("value", types.SimpleNamespace())


def _judge_all(notes: dict[Layer, _Note | Exception]) -> None:
    raised: list[Exception] = []
    while notes:
        layer = next(iter(notes))
        try:
            _judge(layer, notes.pop(layer))
        except Exception as error:  # noqa: BLE001 - only `raise` mode raises, and the other layers are owed a verdict
            raised.append(error)
    if raised:
        wrong = [error for error in raised if isinstance(error, ValidationError)]
        for other in wrong[1:]:
            wrong[0].add_note(str(other).partition("\n")[0])
        raise (wrong or raised)[0]


def _judge(layer: Layer, note: _Note | Exception) -> None:
    site = layer.site
    if isinstance(note, Exception):
        site.due("uncut")
        site.error(note)
        return
    is_new, layer.traces = layer.is_new(note.cut.revision), layer.traces + 1
    is_dear = layer.kind in (Kind.MLP, Kind.ATTENTION_BLOCK) and site.mode != "raise"
    if is_dear and not is_new and layer.traces > _MOST_DEAR_TRACES:
        next(site.sampler.counter)
        return
    if not (site.due(tuple((form.shape, form.dtype) for form in note.cut.generated.values())) or is_new):
        return
    # These calls never come again, so they wait for room.
    for _ in range(_MOST_WAITS):
        if WORKER.held < site.config.queue_size * _ROOM or WORKER.flush(_WAIT):
            break
    with cuts.modes(note.autocasts):
        try:
            marks = [torch.empty(0, device=form.device) for form in note.cut.generated.values()]
            precision = precision_now([*marks, *note.survey.tensors.values()])
        except Unchecked as reason:
            site.error(reason)
            return
        site.ask(functools.partial(_question, layer, note), precision, generated=True)


def _question(layer: Layer, note: _Note) -> Question:
    try:
        with suspended():
            call = cuts.run(note.cut, zlib.crc32(layer.name.encode()), layer.kind)
    except Unchecked:
        raise
    except Exception as error:
        raise Unchecked(cuts.ALONE) from error
    with snapshots.unobserved():
        return questions.question_for(
            layer, note.module, note.survey, call, functools.partial(_again, layer, note)
        )


def _again(layer: Layer, note: _Note, arguments: Mapping[str, Any]) -> Any:
    traced = questions.named(layer, note.cut.span.call)
    given = {
        node: tensor
        for name, value in arguments.items()
        for node, tensor in zip(
            filter(cuts.is_tensor, leaves(traced[name], Node)), leaves(value), strict=False
        )
    }
    with cuts.modes(note.autocasts):
        return cuts.run_on(note.cut, given)
