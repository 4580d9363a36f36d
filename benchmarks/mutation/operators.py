"""The mutation operators for Triton. Each finds its sites in a kernel's syntax tree and edits the text in place.

An edit keeps every line where it was, so that a finding names the line of the installed file.
"""

import ast
import itertools
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Edit:
    """Put text round a node, or with `instead`, in its place."""

    node: ast.AST
    before: str = ""
    after: str = ""
    instead: str | None = None


@dataclass(frozen=True)
class Change:
    variant: str
    site: ast.AST
    edits: tuple[Edit, ...]


def _change(variant, node, **edit):
    return Change(variant, node, (Edit(node, **edit),))


def apply(source, change):
    """The source with the change made."""
    data = source.encode()  # a node's columns count bytes
    starts = [0, *itertools.accumulate(map(len, data.splitlines(keepends=True)))]
    splices = []
    for edit in change.edits:
        start = starts[edit.node.lineno - 1] + edit.node.col_offset
        end = starts[edit.node.end_lineno - 1] + edit.node.end_col_offset
        if edit.instead is None:
            # Where two edits meet, the wider one goes outside.
            splices += [(start, -end, start, edit.before), (end, -start, end, edit.after)]
        else:
            breaks = "\n" * data[start:end].count(b"\n")
            splices.append((start, -end, end, f"({edit.instead}{breaks})" if breaks else edit.instead))
    for start, _, end, text in sorted(splices, reverse=True):
        data = data[:start] + text.encode() + data[end:]
    return data.decode()


def _calls(tree, *names):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call) and ast.unparse(node.func) in names]


def _argument(call, position, name):
    given = (keyword.value for keyword in call.keywords if keyword.arg == name)
    return call.args[position] if position < len(call.args) else next(given, None)


def _names(tree, context=ast.Load):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, context)]


def _runtime_comparisons(function):
    """Not those that choose a variant of the kernel at compile time."""
    varying = {name.id for name in _names(function, ast.Store)}
    varying |= {each.arg for each in function.args.args if each.annotation is None}
    return [
        node
        for node in ast.walk(function)
        if isinstance(node, ast.Compare)
        and len(node.ops) == 1
        and type(node.ops[0]) in _FLIPS
        and any(name.id in varying for name in _names(node))
    ]


def drop_mask(function):
    for call in _calls(function, "tl.load", "tl.store", "tl.atomic_add"):
        access = call.func.attr
        if (mask := _argument(call, 1 if access == "load" else 2, "mask")) is not None:
            dropped = filter(None, [mask, _argument(call, 2, "other") if access == "load" else None])
            yield Change(access, mask, tuple(Edit(node, instead="None") for node in dropped))
    for call in _calls(function, "tl.where"):
        if re.search(r"mask|\bm_", ast.unparse(call.args[0])):
            yield _change("where", call.args[0], before="(", after=") | True")
    for node in ast.walk(function):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd):
            yield _change("left of &", node.left, before="((", after=") | True)")
            yield _change("right of &", node.right, before="((", after=") | True)")


def change_other(function):
    for call in _calls(function, "tl.load"):
        if (other := _argument(call, 2, "other")) is not None:
            value = "1.0" if isinstance(other, ast.Constant) and other.value == 0 else "0.0"
            yield _change(f"to {value}", other, instead=value)


_FLIPS = {
    ast.Lt: ("<=", ">"),
    ast.LtE: ("<", ">="),
    ast.Gt: (">=", "<"),
    ast.GtE: (">", "<="),
    ast.Eq: ("!=",),
    ast.NotEq: ("==",),
}


def flip_comparison(function):
    for node in _runtime_comparisons(function):
        left, right = ast.unparse(node.left), ast.unparse(node.comparators[0])
        for flipped in _FLIPS[type(node.ops[0])]:
            yield _change(f"to {flipped}", node, instead=f"({left}) {flipped} ({right})")


def swap_strides(function):
    """Two strides that are next to each other in the signature, as if the caller had mixed them up."""
    uses = {each.arg: [] for each in function.args.args if "stride" in each.arg}
    for name in _names(function):
        uses.get(name.id, []).append(name)
    used = [(position, name) for position, name in enumerate(uses) if uses[name]]
    for (first, one), (second, other) in itertools.pairwise(used):
        edits = [Edit(use, instead=other) for use in uses[one]]
        edits += [Edit(use, instead=one) for use in uses[other]]
        yield Change(f"{first} and {second}", min(uses[one], key=lambda use: use.lineno), tuple(edits))


def shift_bound(function):
    def shifted(what, node, *signs):
        return [_change(f"{what} {sign} 1", node, before="((", after=f") {sign} 1)") for sign in signs]

    for node in _runtime_comparisons(function):
        # One up is the flip of < to <=.
        if isinstance(node.ops[0], ast.Lt | ast.LtE):
            yield from shifted("limit", node.comparators[0], "-")
    for call in _calls(function, "range", "tl.range", "tl.static_range"):
        if len(call.args) > 1:
            yield from shifted("start", call.args[0], "+")
        yield from shifted("stop", call.args[len(call.args) > 1], "-", "+")
    for call in _calls(function, "min"):
        yield from shifted("cap", call.args[-1], "-", "+")


def narrow_accumulator(function):
    """Accumulate in the element type of the first argument. With float32 inputs, nothing changes."""
    narrow = f"{function.args.args[0].arg}.dtype.element_ty"
    for call in _calls(function, "tl.sum", "tl.cumsum"):
        summand = call.args[0]
        cast_back = Edit(call, after=f".to(({ast.unparse(summand)}).dtype)")
        yield Change(call.func.attr, call, (Edit(summand, before="(", after=f").to({narrow})"), cast_back))
    for name, writes in _loop_accumulators(function):
        edits = [Edit(use, after=".to(tl.float32)") for use in _names(function) if use.id == name]
        edits += [Edit(write.value, before="tl.cast(", after=f", {narrow})") for write in writes]
        yield Change("loop", writes[0], tuple(edits))


def _loop_accumulators(function):
    """Variables that start as a float zero and that a loop updates from themselves, with their writes."""
    writes = {}
    for node in ast.walk(function):
        target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
        if isinstance(node, ast.Assign | ast.AugAssign) and isinstance(target, ast.Name):
            writes.setdefault(target.id, []).append(node)
    loops = [node for node in ast.walk(function) if isinstance(node, ast.For | ast.While)]
    looped = {node for loop in loops for node in ast.walk(loop)}
    for name, found in writes.items():
        found.sort(key=lambda write: write.lineno)
        carried = any(
            isinstance(write, ast.AugAssign) or name in {use.id for use in _names(write.value)}
            for write in found[1:]
            if write in looped
        )
        if carried and re.fullmatch(r"0\.0|tl\.zeros\(.*float32\)", ast.unparse(found[0].value)):
            yield name, found


OPERATORS = {
    operator.__name__: operator
    for operator in (drop_mask, change_other, flip_comparison, swap_strides, shift_bound, narrow_accumulator)
}
