"""A compiled graph that failed, or a part of one, as data: its source, and what Inductor's passes made of it."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpuemu_core.sdk.basics import dtypes
from gpuemu_core.sdk.kernels import Arithmetic, Form, adapter_for
from gpuemu_core.sdk.live import LOG, Check, Finding, config, described, identifier
from gpuemu_core.sdk.saving import Builder, Describer, Saving, Slot, Unsaved, data, number, saving, traced
from gpuemu_torch.fused_attention import FUSED_ATTENTION
from gpuemu_torch.graphs.lowered import Slice
from gpuemu_torch.graphs.parts import private_copy
from gpuemu_torch.graphs.source import Source, numbers
from gpuemu_torch.saved import compiler, graphs

_MOST_CONFIRMED = 2**26  # elements of the inputs, which are copied in float64


@dataclass(frozen=True)
class Compiled:
    source: Source
    options: Mapping[str, Any]  # from `compiler.options_now`
    lowered: str | None  # from `lowered.comment_in`
    backend: Any = None  # from `compiler.own_backend`


def save_whole(compiled: Compiled, module: Any, finding: Finding, check: Check) -> Saving:
    describer = Describer(keeps_values=bool(config.current().snapshots))
    pairs = zip(module.graph.find_nodes(op="placeholder"), compiled.source.inputs, strict=True)
    given = [_argument(own, node in compiled.source.floats, finding, check, describer) for own, node in pairs]

    def lowered(piece: Slice) -> data.Value:
        for node, value in zip(compiled.source.inputs, given, strict=True):
            piece.give(node, value)
        return piece.of_whole()

    return _saved(compiled, module, given, lowered, describer, finding, getattr(check, "mode", None))


def save_part(compiled: Compiled, finding: Finding, check: Any) -> Saving:
    describer, part, source = (
        Describer(keeps_values=bool(config.current().snapshots)),
        check.part,
        compiled.source,
    )
    module = part.module()
    inputs = module.graph.find_nodes(op="placeholder")[: len(part.inputs)]
    pairs = zip(inputs, part.inputs, strict=True)
    given = [_argument(own, node in source.floats, finding, check, describer) for own, node in pairs]
    copied = {node.args[0] for node in module.graph.nodes if node.target is private_copy}
    masks = _as_compiled(module, len(inputs), finding, check, describer)

    def lowered(piece: Slice) -> data.Value:
        for node in source.inputs:
            if node in source.sizes:
                piece.give(node, numbers([source.sizes[node]], check.sizes)[0])
        for node, own, value in zip(part.inputs, inputs, given, strict=True):
            piece.give(node, value, is_copied=own in copied)
        for origin, mask in masks.items():
            piece.give_mask(origin, mask)
        return piece.of_part({node: numbers(source.arrays[node].shape, check.sizes) for node in part.results})

    return _saved(compiled, module, [*given, *masks.values()], lowered, describer, finding, check.precision)


def _saved(
    compiled: Compiled,
    module: Any,
    given: Sequence[data.Value],
    lowered: Callable[[Slice], data.Value],
    describer: Describer,
    finding: Finding,
    mode: str | None,
) -> Saving:
    try:
        source = graphs.from_fx(module, given, describer)
    except Unsaved:  # such as one with autocast or vmap inside: the operators below them are on the list
        describer.local.append(module.forward)
        call = data.Call(data.Missing("the graph", len(describer.local) - 1), list(given))
        source = traced(describer, call, "torch", mode)[0]
    is_dynamic = bool(compiled.source.sizes)
    again = compiler.saved_compiler(
        source.function, compiled.options, describer, compiled.backend, dynamic=is_dynamic
    )
    if compiled.backend is not None and again.backend is None and compiled.lowered is None:
        raise Unsaved("it needs its backend, which is not at the top level of a file")
    ways = [data.Way("its graph, compiled afresh", data.Call(again, source.args), None)]
    try:
        piece = Slice(compiled.lowered, compiled.source) if compiled.lowered else None
        if piece is not None:
            for at, slot in enumerate(describer.slots):
                piece.give_constant(slot.array, data.Array(at))
            result = lowered(piece)
            piece.writer.imports = source.function.imports  # type: ignore[union-attr]
            recorded = piece.writer.call(result)
            if _shows_the_fault(recorded, source, describer, finding):
                ways.append(
                    data.Way("its graph as Inductor's passes left it", recorded, source, is_recording=True)
                )
    except Exception as error:  # noqa: BLE001 - the source is still saved
        LOG.debug("gpuemu: the graph that Inductor's passes left is not saved: %s", described(error))
    return saving(describer, ways, "torch", is_twin=True, mode=mode)


def _shows_the_fault(recorded: data.Call, source: data.Call, describer: Describer, finding: Finding) -> bool:
    """Whether it gives what the compiled code gave. A wrong cut does not, nor does it if the fault came later."""
    used = sorted({array.index for array in data.find(data.Array, [recorded, source])})
    actual = finding.outputs.get(finding.verdict.output or "")
    if actual is None or sum(math.prod(describer.inputs[at].shape) for at in used) > _MOST_CONFIRMED:
        return True
    slots = {at: describer.slots[at].fetch for at in used}
    values = [
        fetch() if fetch else np.asarray(finding.inputs[describer.inputs[at].name])
        for at, fetch in slots.items()
    ]
    position, builder = re.fullmatch(r"output_(\d+)", finding.verdict.output or ""), Builder("cpu")
    if position is None:
        return True

    def run(call: data.Call, *tensors: Any) -> list[Any]:
        function, args, _ = builder.call(call, dict(zip(used, tensors, strict=True)))  # type: ignore[arg-type]
        return [function(*args)[int(position[1])]]

    distances = []
    for call in (recorded, source):
        wide = list(map(dtypes.widen, values))
        result = adapter_for("torch").evaluate(functools.partial(run, call), wide, Arithmetic())[0]
        if (
            result is None or result.shape != actual.shape
        ):  # Only some rows were copied, or the shape is wrong.
            return True
        with np.errstate(invalid="ignore"):
            gaps = np.abs(result.astype(float) - dtypes.widen(actual))
        unlike = np.isnan(result.astype(float)) != np.isnan(dtypes.widen(actual).astype(float))
        distances.append((int(unlike.sum()), float(gaps.sum(where=np.isfinite(gaps)))))
    return distances[0] < (distances[1][0], 0.9 * distances[1][1])


def _as_compiled(
    module: Any, count: int, finding: Finding, check: Any, describer: Describer
) -> dict[str, data.Value]:
    """Takes a twin's own steps out of it. Each dropout gets its mask as an input; returns those, by its name."""
    graph, masks = module.graph, dict[str, data.Value]()
    originals = {substitute: operator for operator, substitute in FUSED_ATTENTION.items()}
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        node.target = torch.clone if node.target is private_copy else originals.get(node.target, node.target)
        if not hasattr(node.target, "draws"):
            continue
        told, values, *rest = node.args
        if getattr(node.target.step, "__name__", "") != "dropout" or len(told) != 1:
            raise Unsaved("it draws random numbers, other than for a plain dropout")
        rate, origin = rest[0] if rest else node.kwargs.get("p", 0.5), node.target.draws[0].node
        shape = numbers(check.part.source.arrays[check.part.source.named[origin]].shape, check.sizes)
        device = next(iter(check.forms.values())).device
        fetch = functools.partial(_mask, node.target, finding.inputs[told[0].target], shape, rate)
        masks[origin] = data.Array(
            describer.index_of(Slot(Form(shape, "bool", None, device), fetch=fetch), "kept")
        )
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            mask = graph.placeholder(f"kept_{len(masks)}")
        with graph.inserting_before(node):
            node.args = (graph.call_function(torch.mul, (values, mask)), 1 / (1 - rate))
        node.target, node.kwargs = torch.mul, {}
    for node in graph.find_nodes(op="placeholder")[count:][: len(check.part.draws)]:
        graph.erase_node(node)
    module.recompile()
    return masks


def _mask(redrawn: Any, told: Any, shape: Sequence[int], rate: float) -> np.ndarray:
    def kept(given: Any) -> list[Any]:
        return [redrawn([given], torch.ones(tuple(shape)), rate, True) != 0]

    return np.asarray(adapter_for("torch").evaluate(kept, [dtypes.widen(np.asarray(told))], Arithmetic())[0])


def _argument(node: Any, is_float: bool, finding: Finding, check: Check, describer: Describer) -> data.Value:
    name = identifier(str(node.target))
    if node.target in check.scalars:
        return describer.describe(check.scalars[node.target])
    if name not in check.forms:
        return None
    form = check.forms[name]
    is_read = bool(node.users) and all(user.target == "item" for user in node.users)
    if is_float and is_read and name in finding.inputs:
        return number(float(np.asarray(finding.inputs[name])))
    is_weight = bool(re.search("parameters|weight|bias", name))
    return data.Array(describer.index_of(Slot(form, is_weight), name))
