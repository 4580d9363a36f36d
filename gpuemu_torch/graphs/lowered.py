"""A graph as Inductor's passes left it, kept in case a part of it has to be saved.

It travels as a comment in the generated code, since nothing else comes back from Inductor's cache.
"""

from __future__ import annotations

import base64
import hashlib
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import msgspec
import torch
from torch.fx import Node

from gpuemu_core.sdk.saving import Unsaved, data
from gpuemu_torch import snapshots
from gpuemu_torch.graphs.source import HOLDS, MADE_FROM, Source, name_of, value_of
from gpuemu_torch.saved import graphs, operators

_COMMENT = "# gpuemu_lowered: "
_LOST = "lost"  # a node that no record may hold
_LARGEST_CONSTANT = 4096
_RESHAPE = "ops.aten.reshape.default"


class Lowered(msgspec.Struct):
    graph: data.Graph
    # For a node of the source: the values that a tap saw for it, and their shape if it is not that node's.
    taps: dict[str, tuple[list[int], list[int] | None]]
    masks: dict[str, int]  # for a dropout of the source, the value that says what it keeps
    bases: dict[int, int]  # for a view, or the result of a write, the value whose memory it has
    constants: dict[int, str]  # the digest of each


def comment_for(graph: Any, source: Source, tapped: Mapping[str, Sequence[Node]]) -> str:
    """`tapped` has, for nodes of the source, those of `graph` whose buffer is seen."""
    writer, inputs = graphs.Writer(), graph.find_nodes(op="placeholder")
    numbers = {node: at for at, node in enumerate(inputs)}
    sizes = {
        str(value_of(node)): at for node, at in numbers.items() if isinstance(value_of(node), torch.SymInt)
    }
    masks, bases, constants = {}, dict[int, int](), {}

    def use(value: Any) -> data.Value:
        size = value_of(value) if isinstance(value, Node) else value
        if isinstance(size, torch.SymInt) and str(size) in sizes:
            return data.Use(sizes[str(size)])
        if not isinstance(value, Node):
            raise Unsaved
        return data.Use(numbers[value])

    for node in (node for node in graph.nodes if node.op not in ("placeholder", "output")):
        at = numbers[node] = len(numbers)
        schema, marks = getattr(node.target, "_schema", None), node.meta.get("custom", {})
        writes = bool(schema and schema.is_mutable)
        try:
            label = marks[HOLDS] if _is_same(source, marks.get(HOLDS), node) else None
            op = operators.name_of(node.target) or _LOST
            args, kwargs = node.args, node.kwargs
            held: Any = getattr(graph.owning_module, node.target, None) if node.op == "get_attr" else None
            if _is_small(held):
                constants[at] = _digest(held)
                if held.dim() == 0:  # It is as much a part of the code as a Python number.
                    op, kwargs = (
                        "ops.aten.full.default",
                        {"dtype": held.dtype, "device": value_of(node).device},
                    )
                    args = ([], _elements(held))
            writer.add(op, args, kwargs, use, label=label, writes=writes)
        except Unsaved:
            writer.nodes.append(data.Node(_LOST, list(map(use, node.all_input_nodes)), writes=writes))
        if (writes or getattr(node.target, "is_view", False)) and node.all_input_nodes:
            first = numbers[node.all_input_nodes[0]]
            bases[at] = bases.get(first, first)
        if name_of(node) in ("gt", "lt") and name_of(node.all_input_nodes[0]) in (
            "inductor_random",
            "rand",
            "convert_element_type",
        ):
            masks[str(marks.get(MADE_FROM))] = at
    taps = {}
    for origin, nodes in tapped.items():
        shape = [size if type(size) is int else -1 for size in value_of(nodes[0]).shape]
        taps[origin] = (
            [numbers[node] for node in nodes],
            None if _is_same(source, origin, nodes[0]) else shape,
        )
    result = data.Items(
        "tuple", [use(x) if isinstance(x, Node) else None for x in graph.output_node().args[0]]
    )
    lowered = Lowered(data.Graph("torch", len(inputs), writer.nodes, result), taps, masks, bases, constants)
    return _COMMENT + base64.b64encode(zlib.compress(msgspec.json.encode(lowered))).decode()


def comment_in(code: str) -> str | None:
    found = re.search(f"^{_COMMENT}(.*)$", code, re.MULTILINE)
    return found[1] if found else None


class Slice:
    """The steps from some of the graph's values to others. Raises Unsaved where they need anything else."""

    def __init__(self, comment: str, source: Source) -> None:
        self._lowered = msgspec.json.decode(zlib.decompress(base64.b64decode(comment)), type=Lowered)
        self._source, self._graph, self.writer = source, self._lowered.graph, graphs.Writer()
        if self._graph.parameters != len(source.inputs):
            raise Unsaved("a pass changed its inputs")
        self._given: dict[int, Callable[[], data.Value]] = {}

    def give(self, node: Node, value: data.Value, *, is_copied: bool = False) -> None:
        """`node` is the source's."""

        def made(shape: list[int] | None) -> data.Value:
            if isinstance(value, float | data.Special):  # The compiler gets it as a tensor.
                settings: Any = {"dtype": graphs.constant(torch.float64)}
                return self._add(data.Node("ops.aten.scalar_tensor.default", [value], settings))
            own = self._add(data.Node("ops.aten.clone.default", [value])) if is_copied else value
            return (
                own if shape is None else self._add(data.Node(_RESHAPE, [own, data.Items("list", [*shape])]))
            )

        if node.op == "placeholder":
            self._given[self._source.inputs.index(node)] = lambda: made(None)
        elif node not in self._source.sizes:
            places, shape = self._lowered.taps.get(node.name) or ([self._output_for(node)], None)
            self._given |= dict.fromkeys(places, lambda: made(shape))

    def give_constant(self, tensor: Any, value: data.Value) -> None:
        """One of the source's, which has become an input."""
        for at, digest in self._lowered.constants.items() if _is_small(tensor) else ():
            if digest == _digest(tensor):
                self._given[at] = lambda: value

    def give_mask(self, origin: str, value: data.Value) -> None:
        if origin in self._lowered.masks:
            self._given[self._lowered.masks[origin]] = lambda: value

    def of_part(self, results: Mapping[Node, Sequence[int]]) -> data.Value:
        """Each result with its shape. An input stands for what it holds after the call."""
        places = [self._place_of(node) for node in results]
        written = [node.op == "placeholder" for node in results]
        values = self._run(
            places, len(self._graph.nodes) + self._graph.parameters if any(written) else max(places)
        )
        shaped = zip(places, results.values(), strict=True)
        return data.Items(
            "tuple",
            [
                self._add(data.Node(_RESHAPE, [values[at], data.Items("list", [*shape])]))
                for at, shape in shaped
            ],
        )

    def of_whole(self) -> data.Value:
        outputs = [
            self._output_for(node) if isinstance(node, Node) else None for node in self._source.outputs
        ]
        values = self._run([at for at in outputs if at is not None], None)
        return data.Items("tuple", [None if at is None else values[at] for at in outputs])

    def _place_of(self, node: Node) -> int:
        if node.op == "placeholder":
            return self._source.inputs.index(node)
        return (
            self._lowered.taps[node.name][0][0] if node.name in self._lowered.taps else self._output_for(node)
        )

    def _output_for(self, node: Node) -> int:
        outputs = cast(data.Items, self._graph.result).items
        at = self._source.outputs.index(node) if node in self._source.outputs else len(outputs)
        if at >= len(outputs) or not isinstance(found := outputs[at], data.Use):
            raise Unsaved(f"nothing holds {node.name}")
        return found.index

    def _run(self, wanted: Sequence[int], end: int | None) -> dict[int, data.Value]:
        """With the writes before `end` to memory that is needed; with all writes if there is no end."""
        first, bases = self._graph.parameters, self._lowered.bases
        writers = [
            at for at, node in enumerate(self._graph.nodes, first) if node.writes and at not in self._given
        ]
        needed, waiting = set[int](), [*wanted, *(writers if end is None else ())]
        while waiting:
            if (at := waiting.pop()) in needed:
                continue
            needed.add(at)
            # What a tap saw has had all its writes.
            if at < first or at not in self._given:
                waiting += [each for each in writers if bases.get(each) == at and (end is None or each < end)]
            if at not in self._given:
                if at < first or self._graph.nodes[at - first].op == _LOST:
                    raise Unsaved("it needs a value that was not kept")
                waiting += [use.index for use in data.find(data.Use, self._graph.nodes[at - first])]
        values: dict[int, data.Value] = {}

        def renumbered(value: Any) -> Any:
            return values[value.index] if isinstance(value, data.Use) else NotImplemented

        for at in sorted(needed):
            given = self._given.get(at)
            values[at] = (
                given() if given else self._add(data.rewritten(self._graph.nodes[at - first], renumbered))
            )
        return values

    def _add(self, node: data.Node) -> data.Use:
        self.writer.nodes.append(node)
        return data.Use(len(self.writer.nodes) - 1)


def _is_small(value: Any) -> Any:
    return type(value) is torch.Tensor and value.numel() <= _LARGEST_CONSTANT


def _elements(tensor: Any) -> Any:
    with snapshots.unobserved():
        return tensor.tolist()


def _digest(tensor: Any) -> str:
    return hashlib.sha256(repr((tensor.dtype, _elements(tensor))).encode()).hexdigest()


def _is_same(source: Source, origin: str | None, node: Node) -> bool:
    array, value = source.arrays.get(source.named.get(origin or "")), value_of(node)
    if array is None or not isinstance(value, torch.Tensor):
        return False
    return bool(array.dtype == value.dtype and list(map(str, array.shape)) == list(map(str, value.shape)))
