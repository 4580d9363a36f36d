"""Faults that a compiler's pass might make, planted in chosen layers of a model."""

import re

import torch

aten = torch.ops.aten


def scaled(graph, value):
    return graph.call_function(aten.mul.Tensor, (value, 1.02))


def first_column_lost(graph, value):
    return graph.call_function(aten.slice_scatter.default, (value, _zeros(graph, value), -1, 0, 1))


def reversed_columns(graph, value):
    return graph.call_function(torch.ops.prims.rev.default, (value, [value.meta["val"].dim() - 1]))


FAULTS = {"scaled": scaled, "column": first_column_lost, "reversed": reversed_columns}


def _zeros(graph, value):
    column = graph.call_function(aten.slice.Tensor, (value, -1, 0, 1))
    return graph.call_function(aten.mul.Tensor, (column, 0))


def _layers(node):
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    return [".".join(re.findall(r"\w+", path)).replace("_modules.", "") for path, _ in stack.values()]


def planting(faults, *, backward=False):
    """A pass for `post_grad_custom_post_pass` that changes the result of each named layer."""

    def plant(graph):
        if backward != any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder")):
            return
        for layer, fault in faults.items():
            own = [node for node in graph.nodes if any(path.endswith(f".{layer}") for path in _layers(node))]
            own = [node for node in own if isinstance(node.meta.get("val"), torch.Tensor) and node.users]
            if not own:
                continue
            last = own[-1]
            users = list(last.users)
            with graph.inserting_before(last.next):
                wrong = FAULTS[fault](graph, last)
            for user in users:
                user.replace_input_with(last, wrong)
            for node in graph.nodes:
                if node.op == "call_function" and "val" not in node.meta:
                    with last.meta["val"].fake_mode:
                        given = torch.fx.map_arg(node.args, lambda each: each.meta["val"])
                        node.meta["val"] = node.target(*given)

    return plant
