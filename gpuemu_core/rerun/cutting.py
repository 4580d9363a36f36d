"""A part of a saved graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from gpuemu_core.model import saved as data
from gpuemu_core.model.saved import Array, Call, Compiled, Graph, Items, Use


def graph_of(call: Any) -> Graph | None:
    function = call.function if isinstance(call, Call) else None
    function = function.function if isinstance(function, Compiled) else function
    return function if isinstance(function, Graph) else None


def live_at(graph: Graph, labels: Sequence[str], count: int) -> list[str]:
    """Of the first `count` labels, those that a later node or the result needs."""
    places = _places(graph)
    kept = {places[label] for label in labels[:count]}
    needed, waiting = set(), [use.index for use in _uses(graph.result)]
    while waiting:
        if (at := waiting.pop()) not in needed:
            needed.add(at)
            waiting += [] if at in kept else _operands(graph, at)
    return [label for label in labels[:count] if places[label] in needed]


def results_of(call: Call) -> set[str]:
    graph = graph_of(call)
    returned = {use.index for use in _uses(graph.result)} if graph else set()
    return {label for label, at in _places(graph).items() if at in returned} if graph else set()


def cut(call: Call, inputs: Mapping[str, Array], outputs: Sequence[str] | None) -> Call:
    """The nodes with those labels become inputs, or the results. What is then not needed is left out."""
    graph = graph_of(call)
    assert graph is not None
    places = _places(graph)
    given: dict[int, Any] = dict(enumerate(call.args)) | {places[label]: x for label, x in inputs.items()}
    result = graph.result if outputs is None else Items("tuple", [Use(places[label]) for label in outputs])
    end = len(graph.nodes) + graph.parameters if outputs is None else max(map(places.__getitem__, outputs))
    writers = [at for at, node in enumerate(graph.nodes, graph.parameters) if node.writes and at < end]
    needed, waiting = set(), [use.index for use in _uses(result)] + writers
    while waiting:
        if (at := waiting.pop()) not in needed:
            needed.add(at)
            waiting += [] if at in given else _operands(graph, at)
    parameters, steps = sorted(needed & given.keys()), sorted(needed - given.keys())
    numbers = {at: number for number, at in enumerate([*parameters, *steps])}

    def renumbered(value: Any) -> Any:
        if isinstance(value, Use):
            return Use(numbers[value.index])
        return value if isinstance(value, Graph) else NotImplemented

    nodes, result = data.rewritten([[graph.nodes[at - graph.parameters] for at in steps], result], renumbered)
    part = msgspec.structs.replace(graph, parameters=len(parameters), nodes=nodes, result=result)
    function = data.rewritten(call.function, lambda value: part if value is graph else NotImplemented)
    return Call(function, [given[at] for at in parameters])


def _places(graph: Graph) -> dict[str, int]:
    return {node.label: at for at, node in enumerate(graph.nodes, graph.parameters) if node.label}


def _operands(graph: Graph, at: int) -> list[int]:
    return [use.index for use in _uses(graph.nodes[at - graph.parameters])] if at >= graph.parameters else []


def _uses(value: Any) -> list[Use]:
    return list(data.find(Use, value, skipping=(Graph,)))
