"""Following a graph's nodes through Inductor, to the buffers that hold their values.

This rests on Inductor's private functions: tests/torch/test_graph_parts.py is the canary.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import wrapt
from torch.fx import Node

from gpuemu_core.sdk.live import LOG, described
from gpuemu_torch.graphs import cuda_graphs, draws, lowered, taps
from gpuemu_torch.graphs.source import HOLDS, MADE_FROM, Source, name_of, value_of

_SAME_ORDER = frozenset({"view", "reshape", "_unsafe_view", "alias", "clone", "squeeze", "unsqueeze"})

_thread = threading.local()


@dataclass(eq=False)
class Compilation:
    source: Source
    tapped: set[str] = field(default_factory=set)  # what its code hands to a tap
    lowered: str | None = None  # its graph as the passes left it
    boxes: dict[Node, Any] = field(default_factory=dict)  # Inductor's value for each node, while it compiles


@contextlib.contextmanager
def compiling(source: Source) -> Iterator[Compilation]:
    _install()
    outer, _thread.compilation = _current(), Compilation(source)
    try:
        yield _thread.compilation
    finally:
        _thread.compilation.boxes.clear()
        _thread.compilation = outer


def mark_values(source: Source, graph: Any, *, is_backward: bool = False) -> None:
    """Of the nodes made from one of the source's, the last holds its value, until a pass rewrites them."""
    last: dict[str, Node] = {}
    for node in graph.graph.nodes:
        # Autograd gives a backward node the marks of the node that it is the gradient of.
        is_own = is_backward or "backward" not in node.meta.get("partitioner_tag", "")
        if node.op == "call_function" and is_own and (origin := _mark(node, MADE_FROM)):
            last[origin] = node
    for origin, node in last.items():
        if origin not in source.named or not _is_alike(source, source.named[origin], value_of(node)):
            continue
        # Passes take out needless views, marks and all.
        while name_of(node) in _SAME_ORDER and _mark(node.all_input_nodes[0], MADE_FROM) == origin:
            node = node.all_input_nodes[0]
        node.meta["custom"] = {**node.meta["custom"], HOLDS: origin}


def _current() -> Compilation | None:
    return getattr(_thread, "compilation", None)


@functools.cache
def _install() -> None:
    def patch(module: str, name: str, step: Callable[..., Any]) -> None:
        def wrapper(original: Any, instance: Any, args: Any, kwargs: Any) -> Any:
            run = functools.partial(original, *args, **kwargs)
            return run() if (now := _current()) is None else step(now, run, instance, *args)

        wrapt.wrap_function_wrapper(f"torch._inductor.{module}", name, wrapper)

    patch("compile_fx", "_recursive_joint_graph_passes", _before_passes)
    patch("graph", "GraphLowering.run_node", _lower)
    patch("graph", "GraphLowering.codegen", _generate)
    patch("codecache", "FxGraphHashDetails.__init__", _key_for_cache)
    patch("output_code", "CompiledFxGraph.post_compile", _load)
    wrapt.wrap_function_wrapper("torch._inductor.compile_fx", "cudagraphify", cuda_graphs.tappable)


def _before_passes(now: Compilation, run: Callable[[], Any], _: object, graph: Any, *rest: Any) -> Any:
    mark_values(now.source, graph)
    return run()


def _lower(now: Compilation, run: Callable[[], Any], _: object, node: Node) -> Any:
    box = now.boxes[node] = run()
    return box


def _key_for_cache(now: Compilation, run: Callable[[], Any], details: Any, *rest: Any) -> None:
    run()
    details.gpuemu = _own_digest(), now.source.digest


@functools.cache
def _own_digest() -> str:
    """Code that another version tapped must not be taken from the cache."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def _load(now: Compilation, run: Callable[[], Any], code: Any, *rest: Any) -> Any:
    now.tapped |= taps.names_in(code.source_code or "")
    now.lowered = lowered.comment_in(code.source_code or "")
    return run()


def _generate(now: Compilation, run: Callable[[], Any], lowering: Any) -> Any:
    wrapper, kernels = run()
    if not (lowering.cpp_wrapper or lowering.aot_mode) and isinstance(getattr(wrapper, "value", 0), str):
        try:
            names = _names(now, lowering, wrapper.value)
            wrapper.value = taps.with_taps(wrapper.value, now.source.digest, names)
            wrapper.value += _as_lowered(now, lowering.graph, names)
        except Exception as error:  # noqa: BLE001 - the graph is then judged whole
            LOG.warning("gpuemu: a compiled graph cannot be checked layer by layer: %s", described(error))
    return wrapper, kernels


def _as_lowered(now: Compilation, graph: Any, names: Mapping[str, Sequence[str]]) -> str:
    tapped = collections.defaultdict(list)
    for node in graph.nodes:
        for origin in names.get(_buffer(now.boxes.get(node)) or "", ()):
            tapped[origin].append(node)
    try:
        return f"\n{lowered.comment_for(graph, now.source, tapped)}\n"
    except Exception as error:  # noqa: BLE001 - a failure is then saved without it
        LOG.debug("gpuemu: the graph that Inductor's passes left is not kept: %s", described(error))
        return ""


def _names(now: Compilation, lowering: Any, code: str) -> Mapping[str, Sequence[str]]:
    """For each buffer, the source's nodes whose elements it holds in order, and the random numbers that it holds."""
    nodes = [node for node in lowering.graph.nodes if node in now.boxes]
    # A pass gives the marks of a node that it replaces to all that it puts there.
    holders = {origin: node for node in nodes if (origin := _mark(node, HOLDS)) in now.source.named}
    held = set(holders.values())
    names: dict[str, list[str]] = collections.defaultdict(list)
    for origin, node in holders.items():
        array = now.source.arrays.get(now.source.named[origin])
        if array is None or array.dtype != getattr(value_of(node), "dtype", None):
            continue
        if _buffer(now.boxes.get(node)) is None:
            node = _as_handed_on(now.source.named[origin], node)
        while (buffer := _buffer(now.boxes.get(node))) is None and name_of(node) in _SAME_ORDER:
            node = node.args[0]
            if node in held or node.op == "placeholder":
                break
        if buffer is not None and buffer not in lowering.mutated_buffers and not names[buffer]:
            names[buffer].append(origin)
    made = [(node, origin) for node in nodes if (origin := _mark(node, MADE_FROM)) in now.source.named]
    for buffer, draw in draws.found_in(made, lambda node: _buffer(now.boxes.get(node), inputs=True), code):
        names[buffer].append(str(draw))
    return names


def _as_handed_on(origin: Node, node: Node) -> Node:
    """A pass may put steps of its own between a value and its readers. What they read then stands for it."""
    readers, last = {user.name for user in origin.users}, node
    while (
        len(last.users) == 1 and not _mark(user := next(iter(last.users)), MADE_FROM) and user.op != "output"
    ):
        last = user
    before, after = value_of(node), value_of(last)
    is_alike = isinstance(after, torch.Tensor) and (after.dtype, str(after.shape)) == (
        before.dtype,
        str(before.shape),
    )
    return last if is_alike and all(_mark(user, MADE_FROM) in readers for user in last.users) else node


def _buffer(box: Any, *, inputs: bool = False) -> str | None:
    from torch._inductor import ir

    if not isinstance(box, ir.TensorBox) or not isinstance(box.data, ir.StorageBox):
        return None
    buffer = box.data.data
    if not isinstance(buffer, ir.Buffer) or (isinstance(buffer, ir.InputBuffer) and not inputs):
        return None
    return None if isinstance(buffer.layout, ir.NonOwningLayout) else str(buffer.get_name())


def _is_alike(source: Source, node: Node, value: Any) -> bool:
    array = source.arrays.get(node)
    if array is None or not isinstance(value, torch.Tensor):
        return False
    sizes = zip(array.shape, value.shape, strict=False)
    is_same_size = all(one == other for one, other in sizes if type(one) is type(other) is int)
    return bool(array.dtype == value.dtype and len(array.shape) == value.dim() and is_same_size)


def _mark(node: Node, key: str) -> str:
    return str(node.meta.get("custom", {}).get(key, ""))
