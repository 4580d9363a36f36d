"""Cutting a graph where the compiled code's values can be seen."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from gpuemu_torch.fused_attention import FUSED_ATTENTION
from gpuemu_torch.graphs.draws import Draw, redrawing
from gpuemu_torch.graphs.source import Source, name_of

# They take no tensor, yet the steps between them need them.
_NESTING = re.compile(r"_(vmap|grad|jvp|func)_(in|de)crement_nesting")
_NESTED = re.compile(r"_(add|remove)_batch_dim|_(un)?wrap_for_grad")


@dataclass(frozen=True, eq=False)
class Part:
    """The steps from some values that can be seen to the next."""

    source: Source
    results: tuple[Node, ...]  # A graph's input stands for what it holds after the call.
    inputs: tuple[Node, ...]  # the latest first, since the oracle varies only a few
    steps: tuple[Node, ...]
    draws: tuple[Draw, ...]

    @property
    def identity(self) -> tuple[object, ...]:
        return self.results, self.inputs

    @property
    def is_last(self) -> bool:
        """Whether the program gets its results."""
        return any(node.op == "placeholder" or node in self.source.outputs for node in self.results)

    @functools.cached_property
    def varies(self) -> bool:
        """Whether one of its sizes is symbolic."""
        arrays = filter(None, map(self.source.arrays.get, (*self.inputs, *self.results)))
        return any(not isinstance(size, int) for array in arrays for size in array.shape)

    @functools.cached_property
    def names(self) -> dict[Node, str]:
        """Alike in every layer."""
        names: dict[Node, str] = {}
        for node in self.inputs:
            word = re.sub(r"^.*_(parameters|buffers)_|^l_|(_\d+)*_*$", "", node.name.lower())[-32:]
            word = "size" if node in self.source.sizes else word.strip("_0123456789") or "x"
            names[node] = f"{word}_{len(names)}"
        return names

    @functools.cached_property
    def structure(self) -> tuple[object, ...]:
        """Equal for the same part of two layers."""
        numbered = {node: f"%{at}" for at, node in enumerate((*self.inputs, *self.steps))}
        steps = [
            (node.target, repr(torch.fx.map_arg((node.args, node.kwargs), numbered.get)))
            for node in self.steps
        ]
        arrays = map(self.source.arrays.get, (*self.inputs, *self.results))
        told = [(draw.told_by, draw.seed, draw.axes) for draw in self.draws]
        return *steps, *arrays, *map(numbered.get, self.results), *told

    def module(self) -> Any:
        """It takes the inputs, then what tells each draw, and writes to none of them."""
        graph, source = torch.fx.Graph(), self.source
        copies = {node: graph.placeholder(name) for node, name in self.names.items()}
        told = {draw: graph.placeholder(f"random_{at}") for at, draw in enumerate(self.draws)}
        written = {memory for step in self.steps for memory in source.touched(step) & source.writers.keys()}
        for node in self.inputs:
            if source.memory[node] & written:
                copies[node] = graph.call_function(private_copy, (copies[node],))
        for node in self.steps:
            copy = copies[node] = graph.node_copy(node, copies.__getitem__)
            copy.target = FUSED_ATTENTION.get(copy.target, copy.target)
            if node.target is torch.ops.aten.view.default and not source.memory[node] & written:
                copy.target = torch.ops.aten.reshape.default  # A CPU may lay its operand out otherwise.
            if own := [draw for draw in self.draws if draw.node == node.name]:
                copy.args = ([told[draw] for draw in own], *copy.args)
                copy.op, copy.target = "call_function", redrawing(copy.target, own)
        graph.output(tuple(copies[node] for node in self.results))
        return torch.fx.GraphModule(source.attributes, graph)


def private_copy(tensor: Any) -> Any:
    """With its gaps, which decide whether `contiguous` copies."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def parts_of(source: Source, tapped: Collection[str]) -> list[Part]:
    """In the order in which they run."""
    seen = [source.named[name] for name in tapped if name in source.named]
    cuts = {node for node in seen if source.can_cut_at(node)}
    outputs = [node for node in source.outputs if isinstance(node, Node) and node in source.arrays]
    ends = [node for node in outputs if node.op != "placeholder"]
    ends += [node for node in source.inputs if node in source.arrays and source.is_written_after(node)]
    draws = _by_node([Draw.parse(name) for name in sorted(tapped) if "#" in name])
    if not cuts:
        return [_part(source, tuple(dict.fromkeys(ends)), set(), draws, is_final=True)] if ends else []
    cuts -= {node for node in ends if source.is_written_after(node)}
    cuts |= {node for node in ends if source.can_cut_at(node) and not source.is_written_after(node)}
    ordered = sorted({*cuts, *ends}, key=lambda node: _last_step(source, node))
    return [_part(source, (node,), cuts - {node}, draws, is_final=node not in cuts) for node in ordered]


def _last_step(source: Source, node: Node) -> int:
    writers = [each for memory in source.memory[node] for each in source.writers.get(memory, ())]
    return source.position[writers[-1] if node.op == "placeholder" else node]


def _by_node(draws: Sequence[Draw]) -> Mapping[str, Sequence[Draw]]:
    """One way to tell each draw. A node has none unless all its draws can be told."""
    found: dict[str, dict[int, Draw]] = {}
    for draw in sorted(draws, key=lambda draw: draw.told_by == "mask"):
        found.setdefault(draw.node, {}).setdefault(draw.number, draw)
    return {
        node: [told[at] for at in range(len(told))] for node, told in found.items() if max(told) < len(told)
    }


def _part(
    source: Source,
    results: tuple[Node, ...],
    cuts: Collection[Node],
    draws: Mapping[str, Sequence[Draw]],
    *,
    is_final: bool,
) -> Part:
    """With `is_final`, the results are as the call leaves them, and not as they were made."""
    inputs, steps = set[Node](), set[Node]()
    at = source.position
    waiting = [(node, len(at) if is_final else at[node]) for node in results]
    while waiting:
        node, read_at = waiting.pop()
        is_given = node in cuts or node.op == "placeholder" or node in source.sizes
        # Whatever wrote to its memory after it was made, and before it is read.
        writers = (each for memory in source.memory[node] for each in source.writers.get(memory, ()))
        waiting += [
            (each, at[each]) for each in writers if at[node] < at[each] < read_at and each not in steps
        ]
        is_given = is_given and (node in source.sizes or node.op == "placeholder" or read_at > at[node])
        if is_given:
            inputs.add(node)
        elif node not in steps:
            steps.add(node)
            waiting += [(each, at[node]) for each in node.all_input_nodes]
    if any(_NESTED.fullmatch(name_of(node)) for node in steps):
        return _with_nesting(source, results, inputs, steps)
    own = tuple(draw for node in sorted(steps, key=at.__getitem__) for draw in draws.get(node.name, ()))
    ordered = sorted(inputs - steps, key=at.__getitem__, reverse=True)
    return Part(source, results, tuple(ordered), tuple(sorted(steps, key=at.__getitem__)), own)


def _with_nesting(source: Source, results: tuple[Node, ...], inputs: set[Node], steps: set[Node]) -> Part:
    nesting = [node for node in source.nodes if _NESTING.fullmatch(name_of(node))]
    inputs |= {each for node in nesting for each in node.all_input_nodes}
    at = source.position.__getitem__
    ordered = sorted(inputs - steps, key=at, reverse=True)
    return Part(source, results, tuple(ordered), tuple(sorted({*steps, *nesting}, key=at)), ())
