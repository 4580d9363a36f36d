"""The steps that Dynamo traced for one call of a layer, run by themselves on generated activations."""

from __future__ import annotations

import contextlib
import operator
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from gpuemu_core.sdk.kernels import Unchecked
from gpuemu_torch.guard import draws
from gpuemu_torch.layers.activations import Wanted, generate
from gpuemu_torch.layers.calls import CACHE, Call, kept, leaves, mapped
from gpuemu_torch.layers.known import Kind
from gpuemu_torch.widening import ThreadMode

ALONE = "cannot run alone"
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_MOST_EARLIER_STEPS = 600  # for a mask or the angles; more would be the model itself
_LARGEST_COPY = 2**20


@dataclass
class Span:
    """A call in a graph. Its arguments and result have nodes in the place of tensors."""

    call: Call
    nodes: Sequence[Node]


@dataclass(frozen=True)
class _Step:
    op: str
    target: Any
    args: Any
    kwargs: Any

    def run(self, values: Mapping[Node, Any]) -> Any:
        args, kwargs = map_arg((self.args, self.kwargs), values.__getitem__)
        if self.op == "call_method":
            return getattr(args[0], self.target)(*args[1:], **kwargs)
        return self.target(*args, **kwargs)


@dataclass
class Cut:
    """Made while the graph is whole: the compiler goes on to change and erase its nodes."""

    span: Span
    given: Mapping[str, Sequence[Span]]
    steps: dict[Node, _Step] = field(default_factory=dict)  # in order
    generated: dict[Node, Wanted] = field(default_factory=dict)
    real: dict[Node, Any] = field(default_factory=dict)

    @property
    def revision(self) -> int:
        """The same for another trace of the same code, at whatever sizes."""
        steps = (self.steps[node] for node in self.span.nodes if is_tensor(node))
        parts = [(getattr(s.target, "__name__", s.target), leaves([*s.args], float)) for s in steps]
        return zlib.crc32(repr(parts).encode())


def cut_out(
    span: Span, given: Mapping[str, Sequence[Span]], activations: Mapping[Node, str], output: Any
) -> Cut:
    """Whatever else the call needs from before it, such as a mask, is computed from the graph's real inputs."""
    cut, inside, (depths, lifted) = Cut(span, given), set(span.nodes), _enclosing_graphs(output)
    # What a cache holds came from users.
    cached = {used for each in given.get(CACHE, ()) for node in each.nodes for used in node.all_input_nodes}
    made_up = {node for node in {*activations, *cached} - inside if _is_float(node)}
    calls = [span.call, *(each.call for spans in given.values() for each in spans)]
    passed = leaves([[list(each.args), dict(each.kwargs)] for each in calls], Node)
    waiting, steps = [*span.nodes, *passed, *leaves([each.result for each in calls], Node)], {}
    while waiting:
        node = waiting.pop()
        if node in steps or node in cut.generated or node in cut.real:
            continue
        example = node.meta.get("example_value")
        if node in made_up:
            sizes = tuple(map(_hint, example.shape)), tuple(map(_hint, example.stride()))
            cut.generated[node] = Wanted(activations.get(node, CACHE), *sizes, example.dtype, example.device)
        elif node not in inside and isinstance(example, _SYMBOLS):
            cut.real[node] = _hint(example)
        elif node in lifted:
            steps[node] = _Step("call_function", _same, (lifted[node],), {})
            waiting.append(lifted[node])
        elif node.op == "get_attr":
            cut.real[node] = output.nn_modules[node.target]
        elif node.op == "placeholder" and "grapharg" in node.meta:
            cut.real[node] = node.meta["grapharg"].example
        elif node.op in ("placeholder", "call_module") or len(steps) > len(inside) + _MOST_EARLIER_STEPS:
            raise Unchecked(ALONE)
        else:
            steps[node] = _Step(node.op, node.target, node.args, node.kwargs)
            waiting += node.all_input_nodes
            if node not in inside:
                waiting += [user for user in node.users if _writes(user, node) and _precedes(user, span)]
    # A number that is passed gets its node only when it is first used, which is inside the call.
    cut.real |= {node: _hint(node.meta["example_value"]) for node in passed if _is_number(node)}
    cut.steps = {
        node: steps[node] for node in sorted(steps, key=lambda node: (depths.index(node.graph), node))
    }
    return cut


def run(cut: Cut, seed: int, kind: Kind) -> Call:
    """Nothing that the program can see is written to, and no random number of its is drawn."""
    generator = torch.Generator().manual_seed(seed)
    values = {node: generate(form, generator, kind) for node, form in cut.generated.items()}
    for node, value in cut.real.items():
        is_state = type(value) is torch.Tensor and value.numel() <= _LARGEST_COPY
        values[node] = value.clone() if is_state else value
    guard = _Harmless([value for node, value in cut.real.items() if values[node] is value])
    spans = [cut.span, *(span for spans in cut.given.values() for span in spans)]
    calls = {id(span): Call((), {}) for span in spans}

    def now(value: Any) -> Any:
        return mapped(values.__getitem__, value, Node)

    def note(node: Node | None, end: int) -> None:
        for span in spans:
            if (span.nodes[end] if span.nodes else None) is node:
                call, traced = calls[id(span)], span.call
                if end:
                    call.result = kept(now(traced.result))
                else:
                    call.args, call.kwargs = kept(now(tuple(traced.args))), kept(now(dict(traced.kwargs)))

    inside = set(cut.span.nodes)
    for node in sorted(cut.steps, key=inside.__contains__):
        note(node, 0)
        step = cut.steps[node]
        # Dispatch modes cannot see into these, which launch Triton kernels among other things.
        with contextlib.nullcontext() if isinstance(step.target, torch._ops.HigherOrderOperator) else guard:
            values[node] = step.run(values)
        note(node, -1)
    note(None, 0)
    note(None, -1)
    whole = calls[id(cut.span)]
    whole.given = {path: [calls[id(span)] for span in some] for path, some in cut.given.items()}
    return whole


def run_on(cut: Cut, given: Mapping[Node, Any]) -> Any:
    """The call's result if its arguments are these, for whoever records the steps."""
    values = {**cut.real, **given}

    def value(node: Node) -> Any:
        if node not in values:
            step = cut.steps[node]
            map_arg((step.args, step.kwargs), value)
            values[node] = step.run(values)
        return values[node]

    for node in cut.span.nodes:
        value(node)
    return mapped(value, cut.span.call.result, Node)


@contextlib.contextmanager
def modes(autocasts: Mapping[str, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        for device, dtype in autocasts.items():
            stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False))
        yield


class _Harmless(ThreadMode):
    def __init__(self, shared: Sequence[Any]) -> None:
        super().__init__()
        self._shared = {_memory(tensor) for tensor in leaves(list(shared))}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, parameters = kwargs or {}, func._schema.arguments
        given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
        if torch.Tag.nondeterministic_seeded in func.tags and draws(func.overloadpacket.__name__, given):
            raise Unchecked("random")
        if "c10d" in func.namespace or func.namespace == "symm_mem":
            raise Unchecked("talks to other processes")
        if func.namespace not in ("aten", "gpuemu") and any(
            isinstance(value, str) for value in given.values()
        ):
            raise Unchecked(f"{func.overloadpacket.__name__} may look up state by name")
        written = [
            given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write
        ]
        if any(_memory(tensor) in self._shared for tensor in leaves(written)):
            raise Unchecked("writes to the program's state")
        return func(*args, **kwargs)


def _memory(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else id(tensor)


def _enclosing_graphs(output: Any) -> tuple[list[Any], dict[Node, Node]]:
    """From the outermost, as under checkpointing; and for each input of an inner one, the node that it stands for."""
    tracers = [output.current_tracer]
    while tracers[0].parent is not None:
        tracers.insert(0, tracers[0].parent)
    lifted = {inner.node: outer.node for each in tracers for outer, inner in each.lifted_freevars.items()}
    return [each.graph for each in tracers], lifted


def _same(value: Any) -> Any:
    return value


def _is_number(node: Node) -> bool:
    return isinstance(node.meta.get("example_value"), _SYMBOLS)


def _hint(size: Any) -> Any:
    """`int(size)` would make the graph fit only that size."""
    if isinstance(size, _SYMBOLS) and (size := size.node.hint) is None:
        raise Unchecked(ALONE)
    return size


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("example_value"), torch.Tensor)


def _is_float(node: Node) -> bool:
    return is_tensor(node) and node.meta["example_value"].is_floating_point()


def _writes(user: Node, node: Node) -> bool:
    name = getattr(user.target, "__name__", str(user.target))
    is_in_place = user.target is operator.setitem or (name.endswith("_") and not name.endswith("__"))
    return is_in_place and name not in ("and_", "or_") and user.args[:1] == (node,)


def _precedes(node: Node, span: Span) -> bool:
    return not span.nodes or node.graph is not span.nodes[0].graph or bool(node < span.nodes[0])
