"""A graph as it was before the compiler changed it, and what its nodes' values are known to be."""

from __future__ import annotations

import collections
import hashlib
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from gpuemu_core.sdk.kernels import Unchecked

# Keys of a node's `custom` metadata, which torch hands on to the nodes that it makes from that one.
MADE_FROM, HOLDS = "gpuemu_made_from", "gpuemu_holds"
SUBCLASS = "a tensor subclass"

_IN_PLACE = re.compile(
    r"(__)?(setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|matmul))(__)?|.*[^_]_"
)
_NOT_IN_PLACE = (operator.and_, operator.or_, operator.not_, operator.is_)
_NORMS = {torch.nn.functional.batch_norm: "training", torch.nn.functional.instance_norm: "use_input_stats"}
_ROOT = re.compile(r"^[LG]\[[^\]]*\](\[[^\]]*\])*")
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')

# The sizes of one call, by the symbol that stands for each.
Sizes = Mapping[Any, int]


@dataclass(frozen=True)
class Array:
    shape: tuple[Any, ...]  # of numbers and symbolic expressions
    strides: tuple[Any, ...]
    dtype: Any

    def nbytes(self, sizes: Sizes) -> int:
        return int(torch.Size(numbers(self.shape, sizes)).numel() * self.dtype.itemsize)


class Source:
    """Holds no tensor of the program's, and none of the compiler's."""

    def __init__(self, module: Any) -> None:
        """Marks each node of `module` with the name of its copy."""
        graph, self.attributes = torch.fx.Graph(), dict[str, Any]()
        graph.output(self._copy(module, graph, None, ""))
        self.nodes: list[Node] = list(graph.nodes)
        self.position = {node: at for at, node in enumerate(self.nodes)}
        self.named = {node.name: node for node in self.nodes}
        self.inputs = [node for node in self.nodes if node.op == "placeholder"]
        self.outputs: Sequence[Any] = tree_leaves(self.nodes[-1].args[0])
        self.floats = {node for node in self.inputs if _is_python_float(node)}
        values = {node: value_of(node) for node in self.nodes}
        self.arrays = {node: _array(value) for node, value in values.items() if _is_dense(value)}
        self.unseen = {node: kind for node, value in values.items() if (kind := _unseen_kind(node, value))}
        self.layers = {node: _layer(node) for node in self.nodes}
        self.places = {node: _place(node) for node in self.nodes}
        self.binders = _binders([values[node] for node in self.inputs])
        self.sizes = {
            node: value.node.expr
            for node, value in values.items()
            if isinstance(value, torch.SymInt) and self.is_known([value.node.expr])
        }
        self.memory = {node: _memories(value) for node, value in values.items()}
        self.writers = self._writers(values)
        # The memory that steps get whose bodies may write to it unannounced, as an autograd function's kernel does.
        self.handed_out = {memory for node in filter(_is_opaque, self.nodes) for memory in self.touched(node)}
        self._users: dict[int, list[Node]] = collections.defaultdict(list)
        for node in self.nodes:
            node.meta = {}
            for memory in self.touched(node) & self.writers.keys():
                self._users[memory].append(node)
        steps = [(node.name, str(name_of(node)), str(node.all_input_nodes)) for node in self.nodes]
        self.digest = hashlib.sha256(repr(steps).encode()).hexdigest()
        self._graph = graph

    def sizes_of(self, args: Sequence[Any]) -> Sizes:
        return {symbol: read(args) for symbol, read in self.binders.items()}

    def is_known(self, expressions: Sequence[Any]) -> bool:
        """Whether a call's arguments settle them. A size that depends on data is not."""
        stand_ins = dict.fromkeys(self.binders, 7)
        return not any(
            getattr(each.xreplace(stand_ins), "free_symbols", ())
            for each in expressions
            if not isinstance(each, int)
        )

    def touched(self, node: Node) -> set[int]:
        return {memory for each in node.all_input_nodes for memory in self.memory[each]}

    def can_cut_at(self, node: Node) -> bool:
        """Whether a copy of its value can take its place: no older view of its memory is used later."""
        if node not in self.arrays or node.op == "placeholder":
            return False
        at, array = self.position[node], self.arrays[node]
        return self.is_known(array.shape + array.strides) and not any(
            self.position[each] < at and memory in self.memory[each]
            for memory in self.memory[node] & self.writers.keys()
            for user in self._users[memory]
            if self.position[user] > at
            for each in user.all_input_nodes
        )

    def is_written_after(self, node: Node) -> bool:
        later = (writer for memory in self.memory[node] for writer in self.writers.get(memory, ()))
        return any(self.position[writer] > self.position[node] for writer in later)

    def _copy(self, module: Any, graph: Any, given: Sequence[Any] | None, prefix: str) -> Any:
        """A checkpointed block is opened, so that it can be cut like the rest."""
        copies: dict[Node, Any] = {}
        arguments = iter(given or ())
        for node in module.graph.nodes:
            if node.op == "output":
                return torch.fx.map_arg(node.args[0], copies.__getitem__)
            if node.op == "placeholder" and given is not None:
                copies[node] = next(arguments)
            elif name_of(node) == "tag_activation_checkpoint":
                body = operator.attrgetter(node.args[0].target)(module)
                operands = torch.fx.map_arg(node.args[1:], copies.__getitem__)
                copies[node] = self._copy(body, graph, operands, f"{prefix}{node.args[0].name}_")
            elif node.target is operator.getitem and isinstance(copies.get(node.args[0]), tuple):
                copies[node] = copies[node.args[0]][node.args[1]]
            else:
                copy = copies[node] = graph.node_copy(node, copies.__getitem__)
                if node.op in ("get_attr", "call_module"):
                    copy.target = prefix + node.target.replace(".", "_")
                    self.attributes[copy.target] = operator.attrgetter(node.target)(module)
                if node.op.startswith("call"):
                    others = {k: v for k, v in node.meta.get("custom", {}).items() if k != HOLDS}
                    node.meta["custom"] = {**others, MADE_FROM: copy.name}
        return ()

    def _writers(self, values: Mapping[Node, Any]) -> dict[int, list[Node]]:
        """For each memory that is ever written to, the nodes that may do so."""
        tensors = [leaf for leaf in tree_leaves(list(values.values())) if _is_dense(leaf)]
        written = {at for t in tensors if not t.is_inference() and t._version for at in _memories(t)}
        for node in filter(_says_it_writes, self.nodes):
            written |= {at for each in _targets(node) if isinstance(each, Node) for at in self.memory[each]}
        writers: dict[int, list[Node]] = collections.defaultdict(list)
        for node in self.nodes:
            # The operators of a decorated kernel only look.
            if not node.op.startswith("call") or namespace_of(node) == "gpuemu":
                continue
            for memory in self.touched(node) & written:
                gives_it_back = memory in self.memory[node] and not _is_view(node)
                if gives_it_back or values[node] is None or _says_it_writes(node) or _is_opaque(node):
                    writers[memory].append(node)
        return dict(writers)


def numbers(expressions: Sequence[Any], sizes: Sizes) -> tuple[int, ...]:
    try:
        return tuple(each if isinstance(each, int) else int(each.xreplace(sizes)) for each in expressions)
    except TypeError:
        raise Unchecked("its size depends on data") from None


def value_of(node: Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def name_of(node: Node) -> str:
    target = getattr(node.target, "overloadpacket", node.target)
    return str(getattr(target, "__name__", target))


def namespace_of(node: Node) -> str:
    """Dynamo leaves `torch.ops.library.name` as it was written, with no overload."""
    if isinstance(node.target, torch._ops.OpOverloadPacket):
        return str(node.target._qualified_op_name.partition("::")[0])
    return str(getattr(node.target, "namespace", "aten"))


def _unseen_kind(node: Node, value: Any) -> str | None:
    """What it is, if it is a computed value that no part can be judged on."""
    if isinstance(value, torch.Tensor) and not _is_dense(_unwrapped(value)):
        return SUBCLASS if value.layout == torch.strided else "a sparse or nested tensor"
    return "a Python number" if name_of(node) == "item" else None


def _is_python_float(node: Node) -> bool:
    """Dynamo passes one that varies as a tensor."""
    argument = node.meta.get("grapharg")
    return argument is not None and argument.pass_arg_as_tensor and not argument.is_tensor


def _is_dense(value: Any) -> bool:
    if (
        not isinstance(value, torch.Tensor)
        or value.layout != torch.strided
        or value.is_nested
        or _is_wrapped(value)
    ):
        return False
    return isinstance(value, torch._subclasses.FakeTensor) or type(value) is torch.Tensor


def _array(tensor: Any) -> Array:
    return Array(
        tuple(map(_expression, tensor.shape)), tuple(map(_expression, tensor.stride())), tensor.dtype
    )


def _expression(size: Any) -> Any:
    return size if isinstance(size, int) else size.node.expr


def _memories(value: Any) -> set[int]:
    return {leaf.untyped_storage()._cdata for leaf in map(_unwrapped, tree_leaves(value)) if _is_dense(leaf)}


def _is_wrapped(value: Any) -> bool:
    """By vmap or grad. It has no memory of its own."""
    return isinstance(value, torch.Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(value)


def _unwrapped(value: Any) -> Any:
    while _is_wrapped(value):
        value = torch._C._functorch.get_unwrapped(value)
    return value


def _binders(values: Sequence[Any]) -> dict[Any, Callable[[Sequence[Any]], int]]:
    """For each symbolic size, how to read it off a call's arguments."""
    binders: dict[Any, Callable[[Sequence[Any]], int]] = {}
    for at, value in enumerate(values):
        if isinstance(value, torch.SymInt) and value.node.expr.free_symbols:
            binders.setdefault(value.node.expr, operator.itemgetter(at))
    for at, value in enumerate(values):
        for axis, size in enumerate(map(_expression, value.shape) if _is_dense(value) else ()):
            if not isinstance(size, int) and not size.free_symbols <= binders.keys():
                binders.setdefault(size, lambda args, at=at, axis=axis: args[at].shape[axis])  # type: ignore[misc]
    return binders


def _schemas(node: Node) -> list[Any]:
    """An operator of torch's own with no overload is told by its name, since most have one with `out`."""
    if isinstance(node.target, torch._ops.OpOverloadPacket):
        return list(node.target._schemas.values()) if _is_opaque(node) else []
    return [node.target._schema] if hasattr(node.target, "_schema") else []


def _targets(node: Node) -> list[Any]:
    """The arguments that a step which writes may write to."""
    if _keeps_statistics(node):
        return [*node.args[1:3], node.kwargs.get("running_mean"), node.kwargs.get("running_var")]
    if not _is_opaque(node):
        return [*node.all_input_nodes[:1], *tree_leaves(node.kwargs.get("out"))]
    declared = [
        node.args[at] if at < len(node.args) else node.kwargs.get(argument.name)
        for schema in _schemas(node)
        for at, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return list(tree_leaves(declared) or node.all_input_nodes)


def _keeps_statistics(node: Node) -> bool:
    """Neither its name nor a tensor's version shows that a norm in training updates them."""
    if (flag := _NORMS.get(node.target)) is None:
        return False
    return bool(node.args[5] if len(node.args) > 5 else node.kwargs.get(flag, flag != "training"))


def _says_it_writes(node: Node) -> bool:
    if _keeps_statistics(node):
        return True
    if schemas := _schemas(node):
        return any(schema.is_mutable for schema in schemas)
    if not node.op.startswith("call") or node.target in _NOT_IN_PLACE:
        return False
    is_asked = node.kwargs.get("inplace") is True or node.kwargs.get("out") is not None
    return is_asked or bool(_IN_PLACE.fullmatch(name_of(node))) or "mutation" in name_of(node)


def _is_opaque(node: Node) -> bool:
    """It may write to any argument."""
    is_foreign = namespace_of(node) not in ("aten", "prims")
    return is_foreign or isinstance(node.target, torch._ops.HigherOrderOperator)


def _is_view(node: Node) -> bool:
    operator_ = getattr(torch.ops.aten, name_of(node), None)
    overloads = [getattr(operator_, each) for each in operator_.overloads()] if operator_ else []
    return name_of(node) in ("getitem", "getattr") or any(each.is_view for each in overloads)


def _layer(node: Node) -> str:
    """`model.layers.17.mlp`, from whatever Dynamo calls it."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    layer: list[str] = []
    for path, _ in stack.values():
        text = re.sub(r"\[?slice\([^)]*\)\]?|getattr|[LG]\['\w+'\]", "", _ROOT.sub("", path))
        words = [word for word in re.findall(r"\w+", text) if word not in ("_modules", "_orig_mod")]
        # A module that layers share, or that a global holds, goes by the layer that calls it.
        layer = words if words[: len(layer)] == layer else layer + words[-1:]
    return ".".join(layer)


def _place(node: Node) -> str:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not frame[0].startswith(f"{torch.__path__[0]}/")] or frames
    return f" at {frames[-1][0]}:{frames[-1][1]}" if frames else ""
