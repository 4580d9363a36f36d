"""Autograd's use of streams. Each step of a backward pass runs on the stream of its forward op.

It waits for the steps that give it gradients, the first for the caller's stream, and that stream for all.
"""

from __future__ import annotations

import bisect
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gpuemu_device.patches import Patch, around
from gpuemu_device.recording import emulating
from gpuemu_device.streams import clocks
from gpuemu_device.streams.clocks import DEFAULT_STREAM, Stream
from gpuemu_device.streams.recycling import TENANCIES, Tenancy
from gpuemu_device.streams.timeline import Mark, Timeline
from gpuemu_device.torch_cuda.modes import is_compiling
from gpuemu_device.torch_cuda.storage import known, unobserved

_REMEMBERED = 1 << 16
_LEAF = 2**64 - 1  # the number of a node that adds to `.grad`


class _Switches(threading.local):
    """Autograd numbers a thread's nodes as it makes them. From each of `numbers` on, a stream was current."""

    def __init__(self) -> None:
        self.numbers, self.streams = [0], [DEFAULT_STREAM]


_switches = _Switches()


def note_switch(stream: Stream) -> None:
    numbers, streams, number = _switches.numbers, _switches.streams, torch.autograd._get_sequence_nr()
    if numbers[-1] == number:
        del numbers[-1], streams[-1]
    if streams[-1:] != [stream]:
        numbers.append(number)
        streams.append(stream)
    if len(numbers) > _REMEMBERED:
        del numbers[1 : _REMEMBERED // 2], streams[1 : _REMEMBERED // 2]


def _stream_of(number: int) -> Stream:
    return _switches.streams[bisect.bisect_right(_switches.numbers, number) - 1]


class _Pass:
    def __init__(self, timeline: Timeline, roots: Sequence[Any]) -> None:
        self._timeline, self._caller = timeline, clocks.current_stream()
        self._givers: dict[Any, list[Any]] = {root: [] for root in roots}
        nodes = list(self._givers)
        for node in nodes:
            for taker in _takers(node):
                if taker not in self._givers:
                    nodes.append(taker)
                self._givers.setdefault(taker, []).append(node)
        self.streams = {node: _stream_of(self._number(node)) for node in nodes}
        self._roots, self._running = set(roots), None
        self._marks: dict[Any, Mark] = {}  # of the steps that have run
        self._gradients: dict[Any, list[Tenancy]] = defaultdict(list)

    def run(self, backward: Callable[[], Any]) -> Any:
        self._start = self._timeline.record(self._caller)
        hooks = [node.register_hook(self._has_given) for node in self.streams]
        outer, clocks.current.steer = clocks.current.steer, self._steer
        try:
            result = backward()
            self._steer()
            return result
        finally:
            clocks.current.steer, clocks.current.stream = outer, self._caller
            note_switch(self._caller)
            for hook in hooks:
                hook.remove()

    def _number(self, node: Any) -> int:
        """A leaf's node is made with the first op that uses the leaf."""
        if node._sequence_nr() != _LEAF:
            return int(node._sequence_nr())
        return min((each._sequence_nr() for each in self._givers[node]), default=_LEAF)

    def _steer(self) -> None:
        node = torch._C._current_autograd_node()
        if node is self._running or not (node is None or node in self.streams):
            return
        if self._running is not None:
            self._marks[self._running] = self._timeline.record(self.streams[self._running])
        self._running = node
        stream = clocks.current.stream = self.streams.get(node, self._caller)
        note_switch(stream)
        if node in self._roots and stream != self._caller:
            self._timeline.wait(stream, self._start)
        self._wait(stream, list(self._marks) if node is None else self._givers[node])
        for tenancy in self._gradients.pop(node, ()):
            tenancy.recorded.add(stream)

    def _has_given(self, given: Sequence[Any], taken: Sequence[Any]) -> None:
        """Autograd is about to add these gradients to those that other steps gave."""
        self._steer()
        node = self._running
        if node is None:
            return
        for (taker, _), gradient in zip(node.next_functions, given, strict=False):
            if taker is not None:
                self._wait(self.streams[node], self._givers[taker])
                for tenancy in self._gradients[taker]:
                    tenancy.recorded.add(self.streams[node])
                with unobserved():
                    if gradient is not None and (allocation := known(gradient)):
                        self._gradients[taker].append(TENANCIES.setdefault(allocation, Tenancy()))

    def _wait(self, stream: Stream, nodes: Sequence[Any]) -> None:
        for node in nodes:
            if node in self._marks and self.streams[node] != stream:
                self._timeline.wait(stream, self._marks[node])


def _takers(node: Any) -> list[Any]:
    return [taker for taker, _ in node.next_functions if taker is not None]


def _run_backward(original: Callable[..., Any], outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    session = emulating()
    if session is None or not session.timeline.is_shared or is_compiling():
        return original(outputs, *args, **kwargs)
    roots = [each.grad_fn if isinstance(each, torch.Tensor) else each.node for each in outputs]
    steps = _Pass(session.timeline, [root for root in roots if root is not None])
    if set(steps.streams.values()) <= {clocks.current_stream()}:
        return original(outputs, *args, **kwargs)
    return steps.run(lambda: original(outputs, *args, **kwargs))


def patches() -> list[Patch]:
    return [around(torch.autograd, "_engine_run_backward", _run_backward)]
