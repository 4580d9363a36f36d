"""What each TTIR op is, in a trace's terms."""

from __future__ import annotations

import linecache
import re
from collections.abc import Sequence

from gpuemu_core.sdk.traces import Action, Instruction, Place
from gpuemu_triton.ir.constants import storage_dtype
from gpuemu_triton.ir.flow import ACCESSES, ATOMIC_WRITES, LOADS, LOOPS, MOVES, Flow, closure
from gpuemu_triton.ir.model import Location, Op, Type, Value

_FORWARDS = re.compile(r"\breturn [\w.]+\([\w.(), ]*\)\s*$")
_SUMS = frozenset({"arith.addf", "math.fma"})
_EXTREMES = frozenset(f"arith.{name}" for name in ("maxnumf", "minnumf", "maximumf", "minimumf"))
_CASTS = ("extf", "truncf", "extsi", "extui", "trunci", "sitofp", "uitofp", "fptosi", "fptoui", "bitcast")
_ACTIONS: dict[str, Action] = {
    **dict.fromkeys(("arith.constant", "ub.poison"), "constant"),
    **dict.fromkeys(("tt.make_range", "tt.get_program_id", "tt.get_num_programs"), "index"),
    **dict.fromkeys(ATOMIC_WRITES, "atomic"),
    **dict.fromkeys(LOADS, "load"),
    **dict.fromkeys(("tt.store", "tt.atomic_store"), "store"),
    **dict.fromkeys(("arith.cmpi", "arith.cmpf"), "compare"),
    **dict.fromkeys(("arith.select", "scf.if", *LOOPS), "select"),
    **dict.fromkeys((*(f"arith.{name}" for name in _CASTS), "tt.fp_to_fp", "tt.bitcast"), "cast"),
    **dict.fromkeys((*MOVES, "tt.gather", "tt.call"), "move"),
    "tt.dot": "product",
}
_WORDS = {
    **dict.fromkeys(("arith.addf", "arith.addi", "tt.addptr"), "+"),
    **dict.fromkeys(("arith.subf", "arith.subi"), "-"),
    **dict.fromkeys(("arith.mulf", "arith.muli"), "*"),
    **dict.fromkeys(("arith.divf", "tt.precise_divf"), "/"),
    **dict.fromkeys(("arith.divsi", "arith.divui"), "//"),
    **dict.fromkeys(("arith.remsi", "arith.remui", "arith.remf"), "%"),
    **dict.fromkeys(("arith.maxnumf", "arith.maximumf", "arith.maxsi", "arith.maxui"), "max"),
    **dict.fromkeys(("arith.minnumf", "arith.minimumf", "arith.minsi", "arith.minui"), "min"),
    "arith.andi": "&",
    "arith.ori": "|",
    "arith.select": "where",
    "tt.get_program_id": "program_id",
    "tt.make_range": "arange",
}
# By MLIR's predicates.
_TESTS = {
    "arith.cmpi": ("==", "!=", *["<", "<=", ">", ">="] * 2),
    "arith.cmpf": ("false", "==", ">", ">=", "<", "<=", "!=", "ordered", "==", ">", ">=", "<", "<=", "!="),
}


def place_of(op: Op) -> Place:
    location = _location(op)
    return Place(location.file, location.line)


def _location(op: Op) -> Location:
    """A helper from another file that only passes its argument on, as `exp` does, says less than its caller."""
    own, caller = op.location, op.location.caller
    if caller and caller.file != own.file and op.name not in ACCESSES:
        return caller if _FORWARDS.search(linecache.getline(own.file, own.line)) else own
    return own


def dtype_of(type: Type) -> str:
    return "pointer" if type.is_pointer else "bool" if type.element == "i1" else storage_dtype(type).name


def describe(flow: Flow, op: Op, value: Value) -> Instruction:
    """`value` is one of its results, what it stores, or its counter."""
    action, word = _ACTIONS.get(op.name, "compute"), _word(op)
    if op.name == "scf.for" and value.producer is None:
        return Instruction(place_of(op), "index", "range", dtype_of(value.type))
    if op.name in ("tt.reduce", "tt.scan"):
        inner = {each.name for each in op.body().ops}
        is_sum = inner <= {"arith.addf", "arith.addi", f"{op.name}.return"}
        extreme = next((_WORDS[name] for name in sorted(inner) if _WORDS.get(name) in ("max", "min")), None)
        action, word = ("sum", "sum") if is_sum else ("extreme", extreme) if extreme else (action, word)
    elif op.name in _SUMS | _EXTREMES and _accumulates(flow, op):
        action, word = ("sum", "sum") if op.name in _SUMS else ("extreme", word)
    return Instruction(place_of(op), action, word, dtype_of(value.type), _location(op).variable)


def _word(op: Op) -> str:
    if op.name in _TESTS:
        return next(iter(_TESTS[op.name][op.attributes["predicate"] :]), "unordered")
    named: str = op.attributes.get("symbol", op.name).removeprefix("__nv_").rpartition(".")[2]
    return _WORDS.get(op.name, named)


def _accumulates(flow: Flow, op: Op) -> bool:
    """Whether a loop brings its result back to it."""

    def earlier(value: Value) -> Sequence[Value]:
        return [*flow.sources[value], *(value.producer.operands if value.producer else ())]

    return any(outer.name in LOOPS for outer in op.ancestors()) and op.result in closure(op.operands, earlier)
