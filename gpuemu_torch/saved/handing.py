"""What the check of a compiled graph hands to the store when it fails."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpuemu_core.sdk.live import Check, Finding, config, identifier
from gpuemu_core.sdk.saving import Describer, Saving, Slot, Unsaved, data, number, saving, traced
from gpuemu_torch.saved import compiler, graphs


def save_graph(
    graph: Any,
    options: Mapping[str, Any],
    finding: Finding,
    check: Check,
    *,
    ran: Any = None,
    mode: str | None = None,
) -> Saving:
    """`graph` is a GraphModule whose placeholders are named as the check names its inputs.

    `options` are from `compiler.options_now`. `ran` is the graph as Inductor's passes left it, with the same
    placeholders. `mode` is what `LiveAdapter.prepare` returned for the call.
    """
    describer = Describer(keeps_values=bool(config.current().snapshots))
    given = [_argument(node, finding, check, describer) for node in graph.graph.find_nodes(op="placeholder")]
    try:
        source = graphs.from_fx(graph, given, describer)
    except Unsaved:  # such as one with autocast or vmap inside: the operators below them are on the list
        describer.local.append(graph.forward)
        call = data.Call(data.Missing("the graph", len(describer.local) - 1), given)
        source, mode = traced(describer, call, "torch", mode)[0], mode if mode == "tf32" else None
    is_dynamic = any(type(each) is int for each in given)
    again = compiler.saved_compiler(source.function, options, describer, dynamic=is_dynamic)
    ways = [data.Way("its graph, compiled afresh", data.Call(again, source.args), None)]
    with contextlib.suppress(Unsaved):
        if ran is not None:
            recorded = graphs.from_fx(ran, given, describer)
            ways.append(
                data.Way("its graph as Inductor's passes left it", recorded, source, is_recording=True)
            )
    return saving(describer, ways, "torch", is_twin=True, mode=mode)


def _argument(node: Any, finding: Finding, check: Check, describer: Describer) -> data.Value:
    name = identifier(str(node.target))
    if node.target in check.scalars:
        return describer.describe(check.scalars[node.target])
    if name not in check.forms:
        return None
    form = check.forms[name]
    is_float = (form.shape, form.dtype) == ((), "float64") and all(
        user.target == "item" for user in node.users
    )
    if is_float and name in finding.inputs:  # a Python float, which Dynamo wrapped
        return number(float(np.asarray(finding.inputs[name])))
    is_weight = bool(re.search("parameters|weight|bias", name))
    return data.Array(describer.index_of(Slot(form, is_weight), name))
