"""Reading the gradients of one call off autograd's graph, which stays exactly as the program built it.

The nodes that the call made get hooks. What reaches its results is the upstream gradient, and what leaves on
edges to its inputs is its own share of their gradients, whatever else adds to them.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from gpuemu_core.sdk.kernels import Function, GradientSink, NotNow, Unchecked
from gpuemu_torch.snapshots import unobserved

Edge = tuple[Any, int]  # a node, and which of its forward results

_MOST_NODES = 20_000
_RESHAPES = ("ViewBackward", "ReshapeAliasBackward", "SqueezeBackward", "UnsqueezeBackward")
_FROM_OUTSIDE = "a gradient entered from outside the call"
_unclaimed = threading.local()


def track(args: Sequence[Any], arrays: Sequence[Any], *, has_state: bool) -> TorchTracker | None:
    context = args[0] if args and isinstance(args[0], BackwardCFunction) else None
    if torch.is_inference_mode_enabled() or _has_compiled_autograd():
        return None
    if context is not None:
        is_forward = context is not torch._C._current_autograd_node() and context.next_functions
        return TorchTracker(context, args[1:]) if is_forward else None
    if getattr(_unclaimed, "applying", False):
        _unclaimed.applying = False
        return TorchTracker(None, args, is_function=True)
    takes_any = has_state or any(getattr(array, "requires_grad", False) for array in arrays)
    return TorchTracker(None, args) if takes_any and torch.is_grad_enabled() else None


def has_own_setup(kind: Any) -> bool:
    is_function = isinstance(kind, type) and issubclass(kind, torch.autograd.Function)
    return is_function and kind.setup_context is not torch.autograd.Function.setup_context


def follow_contexts(kind: Any, check: Callable[[Function], Function]) -> None:
    """For an autograd function whose `forward` is given no context. `setup_context` gets it just afterwards."""
    own_forward, own_setup = kind.forward, kind.setup_context

    def marking(function: Function, is_applying: bool) -> Function:
        @functools.wraps(own_forward)
        def marked(*args: Any, **kwargs: Any) -> Any:
            _note_applying(is_applying)
            return function(*args, **kwargs)

        return marked

    def setup_context(ctx: Any, inputs: Any, output: Any) -> Any:
        _claim(ctx)
        return own_setup(ctx, inputs, output)

    # Only the check sees the mark: a kernel that `forward` calls has no context coming.
    kind.forward = staticmethod(marking(check(marking(own_forward, False)), True))
    kind.setup_context = staticmethod(setup_context)


def _note_applying(is_applying: bool) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _unclaimed.applying, _unclaimed.attach = is_applying, None


def _claim(context: Any) -> None:
    if not torch.compiler.is_dynamo_compiling() and (attach := vars(_unclaimed).pop("attach", None)):
        with contextlib.suppress(Exception):
            attach(context)


class TorchTracker:
    """Implements `plugin.live.Tracker`."""

    def __init__(self, context: Any, args: Sequence[Any], *, is_function: bool = False) -> None:
        self._context, self._is_function = context, is_function or context is not None
        self._args = [arg for arg in args if isinstance(arg, torch.Tensor)]
        self._inputs: dict[str, tuple[Any, Edge | None, int]] = {}
        self._first = torch.autograd._get_sequence_nr()

    def takes_gradient(self, array: Any) -> bool:
        if not (isinstance(array, torch.Tensor) and array.requires_grad and array.is_floating_point()):
            return False
        if (
            array.grad_fn is not None
            and self._first <= array.grad_fn._sequence_nr() < torch.autograd._get_sequence_nr()
        ):
            raise Unchecked("an argument is computed for the reference alone")
        # An autograd function differentiates only its own arguments.
        return not self._is_function or any(array is arg for arg in self._args)

    def before(self, inputs: Mapping[str, Any]) -> None:
        with torch._C.DisableTorchFunction():
            self._inputs = {
                name: (tensor, _edge_of(tensor), tensor._version) for name, tensor in inputs.items()
            }
        self._first = torch.autograd._get_sequence_nr()

    def attach(self, results: Mapping[str, Any], returned: Any, sink: GradientSink) -> bool:
        if not self._is_function:
            with torch._C.DisableTorchFunction():
                return self._attach_to_graph(results, sink)
        outputs = returned if isinstance(returned, tuple) else (returned,)
        slots = {at: name for at, each in enumerate(outputs) for name, x in results.items() if x is each}
        names = {id(tensor): name for name, (tensor, *_) in self._inputs.items()}
        attach = functools.partial(_attach_to_node, slots, [names.get(id(arg)) for arg in self._args], sink)
        if self._context is None:
            _unclaimed.attach = attach
        else:
            attach(self._context)
        return True

    def _attach_to_graph(self, results: Mapping[str, Any], sink: GradientSink) -> bool:
        last = torch.autograd._get_sequence_nr()
        edges = {edge: name for name, (_, edge, _) in self._inputs.items() if edge}
        leaves = {id(tensor): name for name, (tensor, edge, _) in self._inputs.items() if not edge}

        def is_inner(node: Any) -> bool:
            return node is not None and self._first <= node._sequence_nr() < last

        def input_at(node: Any, slot: int) -> str | None:
            if (node, slot) in edges or node is None:
                return edges.get((node, slot))
            # Autocast casts a weight once, for every call in its block.
            is_cast = node.name() == "ToCopyBackward0" and (node, slot) not in roots
            return leaves.get(id(getattr(node.next_functions[0][0] if is_cast else node, "variable", None)))

        # A result that is one of the inputs takes no step of the call's.
        tensors = {name: x for name, x in results.items() if isinstance(x, torch.Tensor)}
        made = ((_edge_of(_source(x, tensors.values(), is_inner)), name) for name, x in tensors.items())
        roots = {edge: name for edge, name in made if edge and is_inner(edge[0])}
        inner: dict[Any, list[tuple[Any, int, str | None]]] = {}
        waiting = [node for node, _ in roots]
        while waiting and len(inner) < _MOST_NODES:
            if (node := waiting.pop()) not in inner:
                inner[node] = [(each, slot, input_at(each, slot)) for each, slot in node.next_functions]
                waiting += [each for each, _, name in inner[node] if name is None and is_inner(each)]
        if waiting:
            sink.refuse(Unchecked("too large"))
        is_nested = any("Checkpoint" in node.name() for node in inner)
        for name, (tensor, _, version) in self._inputs.items():
            # Each of these gets its gradient by some other way than its edge.
            is_rebased = tensor._is_view() and tensor._version != version
            if is_rebased or (is_nested and tensor.is_leaf and not self._is_argument(tensor)):
                sink.drop(name)
        _Recorder(sink, {name: x.shape for name, x in tensors.items()}).hook(inner, roots)
        return bool(roots)

    def _is_argument(self, tensor: Any) -> bool:
        return not isinstance(tensor, torch.nn.Parameter) and any(tensor is arg for arg in self._args)


def _attach_to_node(
    slots: Mapping[int, str], names: Sequence[str | None], sink: GradientSink, node: Any
) -> None:
    if node.next_functions:
        edges = [(each, slot, name) for (each, slot), name in zip(node.next_functions, names, strict=True)]
        _Recorder(sink, {}).hook({node: edges}, {(node, slot): name for slot, name in slots.items()})


class _Recorder:
    """Follows the first backward pass that reaches a result. It holds none of the nodes that hold it."""

    def __init__(self, sink: GradientSink, shapes: Mapping[str, Any]) -> None:
        self._shapes = shapes  # of the results
        self._sink: GradientSink | None = sink
        self._task: int | None = None
        self._results: dict[Edge, str] = {}
        self._ends: dict[str, list[Any]] = collections.defaultdict(list)
        # What the call's own nodes have sent along each inner edge, added up in the engine's order.
        self._sent: dict[Edge, Any] = {}
        self._taken: dict[int, list[int]] = {}
        self._watching: dict[int, contextlib.ExitStack] = {}
        self._has_upstream = False

    def hook(
        self, inner: Mapping[Any, Sequence[tuple[Any, int, str | None]]], roots: Mapping[Edge, str]
    ) -> None:
        numbers = {node: number for number, node in enumerate(inner)}
        self._results = {
            (numbers[node], slot): name for (node, slot), name in roots.items() if node in numbers
        }
        for node, edges in inner.items():
            targets = [
                name or ((numbers[each], slot) if each in numbers else None) for each, slot, name in edges
            ]
            for each, _, name in edges:
                if name is not None:
                    self._ends[name].append(each)
                    # Some trainers add a weight's gradient to a buffer of their own, and return nothing.
                    if hasattr(getattr(each, "variable", None), "main_grad") and self._sink:
                        self._sink.drop(name)
            is_python = isinstance(node, BackwardCFunction)
            node.register_prehook(functools.partial(_safely, self, self._before, numbers[node], is_python))
            node.register_hook(functools.partial(_safely, self, self._after, numbers[node], targets))

    def step(self, step: Callable[..., None], *arguments: Any) -> None:
        if (sink := self._sink) is None or self._task not in (
            None,
            task := torch._C._current_graph_task_id(),
        ):
            return
        try:
            if self._task is None:
                self._task = task
                torch.autograd.Variable._execution_engine.queue_callback(self._end)
                for name, nodes in self._ends.items():
                    if not all(map(_is_needed, nodes)):
                        sink.drop(name)
                self._ends.clear()
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                raise NotNow("capturing a CUDA graph")
            step(sink, *arguments)
        except Exception as error:  # noqa: BLE001 - counted; it must not stop the program's backward pass
            sink.refuse(error)

    def _before(self, sink: GradientSink, number: int, is_python: bool, received: Sequence[Any]) -> None:
        self._taken[number] = [0 if each is None else each._cdata for each in received]
        for slot, gradient in enumerate(received):
            sent, name = self._sent.pop((number, slot), None), self._results.get((number, slot))
            if gradient is None or gradient is sent:
                continue
            if name is not None:
                self._has_upstream = True
                # What was sent came from another result, which this one feeds.
                for sign, share in [(1, gradient), *[(-1, sent)] * (sent is not None)]:
                    with unobserved():
                        share = share.reshape(self._shapes.get(name, share.shape))
                    sink.upstream(name, share, sign)
                continue
            # An intermediate value that the call left somewhere, as a router does its auxiliary loss.
            with unobserved():
                differs = gradient != 0 if sent is None else (gradient != sent) & ~gradient.isnan()
                is_added = differs.any()
            sink.refuse_if(is_added, _FROM_OUTSIDE)
        if is_python:
            self._watching[number] = contextlib.ExitStack()
            self._watching[number].enter_context(sink.watching())

    def _after(
        self,
        sink: GradientSink,
        number: int,
        targets: Sequence[Any],
        given: Sequence[Any],
        received: Sequence[Any],
    ) -> None:
        self._watching.pop(number, contextlib.ExitStack()).close()
        if self._taken.pop(number, None) != [0 if each is None else each._cdata for each in received]:
            raise Unchecked(_FROM_OUTSIDE)  # through a later hook
        for target, gradient in zip(targets, given, strict=True):
            if gradient is None or target is None:
                continue
            if isinstance(target, str):
                sink.gradient(target, gradient)
            elif target in self._sent:
                with unobserved():
                    self._sent[target] = self._sent[target] + gradient
            else:
                self._sent[target] = gradient

    def _end(self) -> None:
        sink, self._sink = self._sink, None
        self._sent.clear()
        if sink is not None and self._has_upstream:
            sink.arrived()


def _safely(recorder: _Recorder, step: Callable[..., None], *arguments: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():  # Compiled autograd traces hooks.
        recorder.step(step, *arguments)


def _edge_of(tensor: Any) -> Edge | None:
    return None if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


def _source(result: Any, results: Iterable[Any], is_inner: Callable[[Any], bool]) -> Any:
    """What a result is only a new shape of. If the program writes to a view, autograd bypasses its node."""
    base = result._base
    if base is None or not is_inner(base.grad_fn) or not result.requires_grad:
        return result
    is_shared = sum(each is base or each._base is base for each in results) > 1
    is_whole = result.is_contiguous() and base.is_contiguous() and result.numel() == base.numel()
    is_plain = _leads_to(result.grad_fn, base.grad_fn)
    return base if is_whole and is_plain and not is_shared and result.dtype == base.dtype else result


def _leads_to(node: Any, end: Any) -> bool:
    while node is not end and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    return node is end


def _is_needed(node: Any) -> bool:
    """`autograd.grad` and `backward(inputs=...)` leave out what was not asked for."""
    try:
        return node is not None and bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # It declines to say so of a leaf whose gradient `autograd.grad` returns.
        return True


def _has_compiled_autograd() -> bool:
    config = getattr(sys.modules.get("torch._dynamo"), "config", None)
    compiler = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(
        getattr(config, "compiled_autograd", False) or getattr(compiler, "compiled_autograd_enabled", False)
    )
