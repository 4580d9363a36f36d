"""From the parts that failed to the layers that are wrong."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from torch.fx import Node

from gpuemu_core.sdk.kernels import Verdict
from gpuemu_torch.graphs.parts import Part
from gpuemu_torch.graphs.source import Source, name_of

_JOINS = ("add", "iadd", "add_")
_SLIGHT = 2  # times its budget


class _Fault(NamedTuple):
    layer: str
    step: Node
    is_slight: bool  # so it does not explain a gross error in another part


def layer_of(part: Part) -> str:
    """Of a part that has no verdict."""
    writers = [step for step in part.steps if part.source.layers[step]]
    return part.source.layers[part.results[0]] or (part.source.layers[writers[-1]] if writers else "")


class Blame:
    """Compiled code may work a residual sum out again wherever it needs it, so one fault can fail several parts."""

    def __init__(self) -> None:
        self._known: dict[Node, _Fault] = {}  # by the steps that it lies in

    def __call__(
        self, failed: Mapping[Part, Verdict], parts: Sequence[Part]
    ) -> dict[str, tuple[Part, Verdict]]:
        """One part for each layer that is wrong. `parts` are all the graph's."""
        found: dict[str, tuple[Part, Verdict]] = {}
        order = [part for part in parts if part in failed]
        # A fault that the oracle has put down to one term is the surest, and explains the others' share of it.
        for part in sorted(order, key=lambda part: _scaled_term(part, failed[part]) is None):
            fault, verdict = self._fault_of(part, failed[part], parts, order[order.index(part) + 1 :])
            where = f"that value comes from {name_of(fault.step)}{part.source.places[fault.step]}"
            found.setdefault(fault.layer, (part, verdict.noting(operation=where)))
        return found

    def _fault_of(
        self, part: Part, verdict: Verdict, parts: Sequence[Part], later: Sequence[Part]
    ) -> tuple[_Fault, Verdict]:
        is_slight = (verdict.score or 0) < _SLIGHT
        is_scaled = verdict.details.get("scaled") == verdict.output
        if (term := _scaled_term(part, verdict)) is not None:
            fault = _Fault(_ending_at(part.source, term, part), term, is_slight)
            self._known = dict.fromkeys(_readers(part, term), fault) | self._known
            return fault, verdict.noting(
                drift=verdict.details["drift"].replace(part.names[term], "its result")
            )
        for step in reversed(part.steps):
            known = self._known.get(step)
            if known and (step in part.results or (not is_scaled and (is_slight or not known.is_slight))):
                return known, verdict
        # Had an older step been wrong, an earlier part would have failed first. A later one that passes clears more.
        at = parts.index(part)
        older = {node for each in parts[:at] for node in _nodes(each) - set(each.results)}
        own = _nodes(part)
        shared = [each for each in later if not own.isdisjoint(each.steps)]
        suspects = own - older if is_scaled or not shared else (own & _nodes(shared[0])) - older
        if not any(step in suspects for step in part.steps):
            suspects = own - self._known.keys()
        elif not shared:
            suspects -= {node for each in parts[at + 1 :] for node in each.steps} - set(part.results)
        fault = _Fault(*_among(part, suspects, is_scaled=is_scaled), is_slight)
        self._known = dict.fromkeys(suspects & set(part.steps), fault) | self._known
        return fault, verdict


def _scaled_term(part: Part, verdict: Verdict) -> Node | None:
    """The layer's result in a sum that the error is a multiple of."""
    for node, name in part.names.items():
        is_term = node.op != "placeholder" and any(name_of(user) in _JOINS for user in _readers(part, node))
        if is_term and name == verdict.details.get("scaled"):
            return node
    return None


def _nodes(part: Part) -> set[Node]:
    return {*part.steps, *(node for node in part.inputs if node.op != "placeholder")}


def _readers(part: Part, node: Node) -> list[Node]:
    """Through the steps that take nothing else, such as a view, a cast or dropout."""
    users = [user for user in node.users if user in part.steps]
    passing = [user for user in users if len(user.all_input_nodes) == 1]
    return [*users, *(each for user in passing for each in _readers(part, user))]


def _ending_at(source: Source, node: Node, part: Part) -> str:
    """The outermost layer whose result this is: `mlp`, and not its last product."""
    layer = source.layers[node]
    joins = [user for user in _readers(part, node) if name_of(user) in _JOINS]
    outer = source.layers[joins[0]] if joins else layer
    if not _is_inside(layer, outer):
        return layer
    first, *rest = layer.removeprefix(outer).lstrip(".").split(".")
    is_list = len(rest) > 1 and rest[0].isdigit()  # `layers` is no layer, but `layers.3` is.
    return ".".join(filter(None, [outer, first, *rest[:is_list]]))


def _among(part: Part, suspects: Collection[Node], *, is_scaled: bool) -> tuple[str, Node]:
    source = part.source
    steps = [step for step in part.steps if step in suspects]
    if not steps:
        return layer_of(part), part.results[0]
    layers = {source.layers[step] for step in steps if name_of(step) not in _JOINS}
    if not layers:  # A residual sum alone: what is new in it is a layer's result.
        terms = [node for node in part.inputs if node in suspects and not is_scaled]
        layers = {_ending_at(source, terms[0], part) if terms else source.layers[steps[-1]]}
    common = _common(layers)
    innermost = {layer for layer in layers if not any(_is_inside(other, layer) for other in layers)}
    if common not in layers:
        return source.layers[steps[-1]], steps[-1]
    is_only_passed_on = len(innermost) == 1 and not any(
        len(step.all_input_nodes) > 1 and name_of(step) not in _JOINS
        for step in steps
        if source.layers[step] == common
    )
    return innermost.pop() if is_only_passed_on else common, steps[-1]


def _common(layers: Iterable[str]) -> str:
    return posixpath.commonpath([layer.replace(".", "/") for layer in layers]).replace("/", ".")


def _is_inside(layer: str, outer: str) -> bool:
    return layer != outer and (not outer or layer.startswith(f"{outer}."))
