"""Between torch.fx graphs and saved ones."""

from __future__ import annotations

import hashlib
import operator
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import torch

from gpuemu_core.sdk.basics import UsageError
from gpuemu_core.sdk.saving import Describer, Unsaved, data, number, source_of
from gpuemu_torch.fused_attention import FUSED_ATTENTION
from gpuemu_torch.saved import operators

LABEL = "gpuemu_label"  # in a node's meta

_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
# Settings such as "tanh", and the equations of einsum.
_TEXT = re.compile(r"[A-Za-z0-9_ ,>-]{0,64}|[A-Za-z ,>-]*(\.\.\.[A-Za-z ,>-]*)+", re.ASCII)
# They compute nothing, and some hold text.
_IDLE = re.compile(
    r"_set_grad_enabled|_log_api_usage_once|_check\w*|_assert\w*|sym_constrain_range\w*|lazy_load_decompositions"
)
_IN_PLACE = re.compile(r".*[^_]_|setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|[lr]shift)")
_LITERALS = ("tensor", "as_tensor", "new_tensor")
_FRAME = re.compile(r'File "([^"]+)", line \d+')


def constant(value: Any) -> data.Constant | None:
    if isinstance(value, torch.device):
        return data.Constant("torch", "device.cpu" if value.type == "cpu" else "device.gpu")
    return (
        data.Constant("torch", str(value).removeprefix("torch.")) if isinstance(value, _CONSTANTS) else None
    )


def constant_named(name: str, device: str) -> Any:
    if name in ("device.cpu", "device.gpu"):
        return torch.device("cpu") if "cpu" in (name[7:], device) else torch.device("cuda", 0)
    found = vars(torch).get(name)
    return found if isinstance(found, _CONSTANTS) else operators.target_of(name)


def literal(value: Any, other: Callable[[Any], data.Value]) -> data.Value:
    """An operator's argument. `other` is given the tensors and nodes in it."""
    if value is None or type(value) in (bool, int):
        return value  # type: ignore[no-any-return]
    if type(value) is float:
        return number(value)
    if isinstance(value, str):
        if re.fullmatch(r"cpu|cuda(:\d+)?", value):
            return constant(torch.device(value))
        if not _TEXT.fullmatch(value):
            raise Unsaved("an operator is given text")
        return str(value)
    if value is Ellipsis:
        return data.Special("...")
    if isinstance(value, slice):
        return data.Items("slice", [literal(part, other) for part in (value.start, value.stop, value.step)])
    if isinstance(value, list | tuple):
        return data.Items("list" if isinstance(value, list) else "tuple", [literal(x, other) for x in value])
    if isinstance(value, dict):
        return data.Table({str(key): literal(part, other) for key, part in value.items()})
    return constant(value) or other(value)


def home_of(target: Any, files: Sequence[str]) -> list[str]:
    """What to import for a custom operator: where it is defined, or else the code that calls it."""
    definition = torch._library.custom_ops.OPDEFS.get(".".join(str(target).split(".")[:2]).replace(".", "::"))
    modules = [sys.modules.get(definition._init_fn.__module__)] if definition else []
    by_file = {
        getattr(module, "__dict__", {}).get("__file__"): module for module in list(sys.modules.values())
    }
    modules += [by_file.get(file) for file in files]
    own = (source_of(each) for each in modules if each and not re.match(r"torch\b|gpuemu", each.__name__))
    if (home := next(filter(None, own), None)) is None:
        raise Unsaved(f"nothing says which module registers {target}")
    return [home]


class Writer:
    """Nodes whose parameters are known only at the end, since a constant may turn out to be one."""

    def __init__(self) -> None:
        self.nodes: list[data.Node] = []
        self.imports: list[str] = []

    def add(
        self, op: str, args: Any, kwargs: Any, other: Callable[[Any], data.Value], **more: Any
    ) -> data.Use:
        given = [literal(each, other) for each in args]
        node = data.Node(op, given, {name: literal(each, other) for name, each in kwargs.items()}, **more)
        if op.startswith(operators.CUSTOM) and _has_text(node):
            raise Unsaved(f"{op.removeprefix(operators.CUSTOM)} may look up state by name")
        self.nodes.append(node)
        return data.Use(len(self.nodes) - 1)

    def label_by_content(self) -> None:
        """The same steps from the same inputs get the same label in every trace."""

        def labelled(value: Any) -> Any:
            return self.nodes[value.index].label if isinstance(value, data.Use) else NotImplemented

        for at, node in enumerate(self.nodes):
            digest = hashlib.sha256(repr(data.rewritten(node, labelled)).encode()).hexdigest()
            self.nodes[at] = msgspec.structs.replace(node, label=f"step_{digest[:12]}")

    def call(self, result: data.Value, parameters: Sequence[data.Value] = ()) -> data.Call:
        """Each `Array` among the nodes' arguments becomes a parameter. `parameters` come first."""
        used = [*parameters, *data.find(data.Array, [self.nodes, result], skipping=(data.Graph,))]
        places = {each: at for at, each in enumerate(dict.fromkeys(used))}

        def renumbered(value: Any) -> Any:
            if isinstance(value, data.Array):
                return data.Use(places[value])
            if isinstance(value, data.Use):
                return data.Use(value.index + len(places))
            return value if isinstance(value, data.Graph) else NotImplemented

        nodes, result = data.rewritten([self.nodes, result], renumbered)
        return data.Call(data.Graph("torch", len(places), nodes, result, self.imports), list(places))


def from_fx(module: Any, given: Sequence[data.Value], describer: Describer | None) -> data.Call:
    """`given` has an Array or a number for each placeholder. Raises Unsaved for a node that is not on the list."""
    writer, values = Writer(), dict[Any, data.Value]()
    placeholders = iter(given)

    def other(value: Any) -> data.Value:
        if isinstance(value, torch.fx.Node):
            return values[value]
        if isinstance(value, torch.fx.GraphModule):
            count = len(value.graph.find_nodes(op="placeholder"))
            return from_fx(value, [data.Array(at) for at in range(count)], None).function
        if isinstance(value, torch.Tensor) and describer is not None:
            return data.Array(describer.index_of(value))
        raise Unsaved(f"its graph holds a {type(value).__name__}")

    for node in module.graph.nodes:
        name = _short_name(node)
        if node.op == "placeholder":
            values[node] = next(placeholders)
        elif node.op == "get_attr":
            values[node] = other(operator.attrgetter(node.target)(module))
        elif node.op == "output":
            arrays = [each for each in given if isinstance(each, data.Array)]
            return writer.call(literal(node.args[0], other), arrays)
        elif name == "item" and isinstance(values[node.args[0]], float | data.Special):
            values[node] = values[node.args[0]]  # Dynamo passes a float that varies as a tensor.
        elif not (_IDLE.fullmatch(name) or getattr(node.target, "namespace", "") == "gpuemu"):
            op, args = _operation(node)
            if op.startswith(operators.CUSTOM):
                files = _FRAME.findall(node.meta.get("stack_trace") or "")
                writer.imports = list({*writer.imports, *home_of(node.target, files[::-1])})
            if describer is not None and not describer.keeps_values:
                args = _without_lists(name, args)
            if op == "torch.tensor" and isinstance(args[0], torch.Tensor):
                op = "torch.as_tensor"
            label = node.meta.get(LABEL, node.name)
            values[node] = writer.add(op, args, node.kwargs, other, label=label, writes=_writes(node, name))
    raise Unsaved("its graph has no output")


def to_fx(graph: data.Graph, build: Callable[[data.Value], Any], *, to_compile: bool = False) -> Any:
    """torch.fx writes source for a graph. No stored text reaches it but names on the list, and checked words."""
    made, attributes = torch.fx.Graph(), dict[str, Any]()
    values = [made.placeholder(f"x{at}") for at in range(graph.parameters)]

    def argument(value: data.Value) -> Any:
        match value:
            case data.Use(index):
                return values[index]
            case data.Items("list" | "tuple" | "slice" as kind, items):
                parts = [argument(each) for each in items]
                return slice(*parts) if kind == "slice" else tuple(parts) if kind == "tuple" else parts
            case data.Table(items):
                return {argument(key): argument(part) for key, part in items.items()}
            case data.Graph():
                name = f"graph{len(attributes)}"
                attributes[name] = to_fx(value, build, to_compile=to_compile)
                return made.get_attr(name)
            case data.Constant() if isinstance(found := build(value), (*_CONSTANTS, torch.device)):
                return found
            case str() if _TEXT.fullmatch(value):
                return value
            case None | bool() | int() | float() | data.Special():
                return build(value)
        raise UsageError(f"a saved graph may not hold this {type(value).__name__.lower()}")

    for node in graph.nodes:
        target = operators.target_of(node.op)
        if node.op.startswith(operators.CUSTOM) and _has_text(node):
            raise UsageError(f"a saved graph may not pass text to {node.op}")
        args, kwargs = tuple(map(argument, node.args)), {name: argument(x) for name, x in node.kwargs.items()}
        is_on_a_node = bool(args) and isinstance(args[0], torch.fx.Node)
        if isinstance(target, str) and not is_on_a_node:
            raise UsageError(f"{node.op} is not given a tensor")
        if node.op.startswith(operators.ATTRIBUTE):
            target, args = getattr, (args[0], target)
        if target in FUSED_ATTENTION and not to_compile:
            target = _on_any_device(target)
        kind = "call_method" if isinstance(target, str) else "call_function"
        values.append(made.create_node(kind, target, args, kwargs, name=f"v{len(values)}"))
        values[-1].meta[LABEL] = node.label
    made.output(argument(graph.result))
    try:
        return torch.fx.GraphModule(attributes, made)
    except Exception as error:  # noqa: BLE001 - torch.fx asserts how many operands each of Python's operators has
        raise UsageError(f"a saved graph is malformed: {type(error).__name__}") from None


def labelled_values(module: Any, args: Sequence[Any]) -> Mapping[str, Any]:
    found = {}

    class Keeping(torch.fx.Interpreter):  # type: ignore[misc]
        def run_node(self, node: Any) -> Any:
            value = super().run_node(node)
            if node.meta.get(LABEL) and isinstance(value, torch.Tensor):
                found[node.meta[LABEL]] = value.clone()
            return value

    Keeping(module).run(*args)
    return found


def _on_any_device(attention: Any) -> Callable[..., Any]:
    def attend(*args: Any, **kwargs: Any) -> Any:
        return (attention if args[0].is_cuda else FUSED_ATTENTION[attention])(*args, **kwargs)

    return attend


def _short_name(node: Any) -> str:
    target = getattr(node.target, "overloadpacket", node.target)
    return str(getattr(target, "__name__", target))


def _operation(node: Any) -> tuple[str, Sequence[Any]]:
    op, args = None, node.args
    if node.op == "call_method":
        op = operators.METHOD + node.target
    elif node.target is getattr:
        op, args = f"{operators.ATTRIBUTE}{args[1]}", args[:1]
    elif node.op == "call_function":
        op = operators.name_of(node.target)
    if op is None or not operators.is_listed(op):
        raise Unsaved(f"its graph calls {_short_name(node)}")
    return op, args


def _writes(node: Any, name: str) -> bool:
    is_declared = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
    is_named = _IN_PLACE.fullmatch(name) and name not in ("and_", "or_", "not_")
    return bool(is_declared or is_named or node.kwargs.get("inplace") or node.kwargs.get("out"))


def _has_text(node: data.Node) -> bool:
    def holds(value: Any) -> bool:
        if isinstance(value, data.Items | data.Table):
            return any(map(holds, data.parts_of(value.items)))
        return isinstance(value, str)

    return any(map(holds, [*node.args, *node.kwargs.values()]))


def _without_lists(name: str, args: Sequence[Any]) -> Sequence[Any]:
    """A list that Dynamo folded into a graph may be a user's tokens. As a tensor, only its form is kept."""

    def replaced(value: Any) -> Any:
        if isinstance(value, list | tuple) and value and not _holds_nodes(value):
            return torch.tensor(value)
        return value

    if name in _LITERALS:
        return [replaced(each) for each in args]
    if name in ("getitem", "setitem") and isinstance(args[1], list | tuple):
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        return [args[0], tuple(replaced(x) if isinstance(x, list) else x for x in index), *args[2:]]
    return args


def _holds_nodes(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_nodes, value))
    return not isinstance(value, int | float)


def spelling(op: str) -> str:
    """Of a function on the list, in Python."""
    operators.target_of(op)
    is_operator = op.startswith((operators.OPERATOR, operators.CUSTOM))
    return f"torch.ops.{op.partition('.')[2]}" if is_operator else op


def source_of_graph(graph: data.Graph, spell: Callable[[data.Value], str]) -> str:
    """A function called NAME. `spell` gives a `Use` as its number after a "v"."""
    lines = [f"def NAME({', '.join(f'v{at}' for at in range(graph.parameters))}):"]
    for at, node in enumerate(graph.nodes, graph.parameters):
        given = [*map(spell, node.args), *(f"{name}={spell(each)}" for name, each in node.kwargs.items())]
        if node.op.startswith(operators.ATTRIBUTE):
            step = f"{given[0]}.{operators.target_of(node.op)}"
        elif node.op.startswith(operators.METHOD):
            step = f"{given[0]}.{operators.target_of(node.op)}({', '.join(given[1:])})"
        else:
            step = f"{spelling(node.op)}({', '.join(given)})"
        lines.append(f"    v{at} = {step}")
    return "\n".join([*lines, f"    return {spell(graph.result)}"])
