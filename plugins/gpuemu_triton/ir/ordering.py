"""Which of a kernel's results depend on an order that the language leaves open."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from gpuemu_triton.ir.flow import ATOMIC_WRITES, LOADS, Flow, acquires, closure
from gpuemu_triton.ir.model import Op, Value
from gpuemu_triton.ir.program import Program

_ATOMIC_EXCHANGE = 10
_WRITES = ATOMIC_WRITES | {"tt.store"}
_SUMMARIES = ("tt.reduce", "tt.histogram")


def depends_on_order(program: Program) -> bool:
    """Whether its atomics let the order of programs change its results by more than rounding."""
    return any(acquires(op) or _overwrites(op) for op in program.flow.ops)


@functools.lru_cache(maxsize=256)
def unsettled_arguments(program: Program, *, meets_nans: bool) -> frozenset[str | None]:
    """Those in which two right runs may leave quite different values. None stands for raw addresses."""
    flow = program.flow
    writes = [op for op in flow.ops if op.name in _WRITES]
    # Under a lock or behind a flag, what a load finds depends on who came before.
    shared = {root for op in writes for root in flow.roots[op]} if any(map(acquires, flow.ops)) else set()
    roots = {root for op in writes if _overwrites(op) for root in flow.roots[op]}
    while True:
        loads = [op for op in flow.roots if op.name in LOADS and flow.roots[op] & (shared | roots)]
        sources = [*loads, *(op for op in flow.ops if _is_open(op, meets_nans))]
        values = closure(
            (value for op in sources for value in op.results), functools.partial(_affected, flow)
        )
        jumps = any(op.name == "cf.cond_br" and op.operands[0] in values for op in flow.ops)
        found = {
            root
            for op in writes
            if jumps or any(not values.isdisjoint(_inputs(each)) for each in (op, *op.ancestors()))
            for root in flow.roots[op]
        }
        if found <= roots:
            return frozenset(None if root is None else program.slot_names[root] for root in roots)
        roots |= found


def _overwrites(op: Op) -> bool:
    is_exchange = op.attributes.get("atomic_rmw_op") == _ATOMIC_EXCHANGE
    return is_exchange or op.name in ("tt.atomic_cas", "tt.atomic_store")


def _is_open(op: Op, meets_nans: bool) -> bool:
    if op.name == "tt.cat" or (op.name == "tt.reshape" and "allow_reorder" in op.attributes):
        return not all(user.name in _SUMMARIES and len(user.operands) == 1 for user in op.result.users)
    if op.name in ("tt.reduce", "tt.scan"):
        steps = [each.name for each in op.walk()]
        comparisons = steps.count("arith.cmpf") + steps.count("arith.cmpi")
        leaves_ties = op.name == "tt.reduce" and len(op.operands) > 1 and comparisons == 1
        is_choice = "arith.select" in steps and "arith.addf" not in steps
        return is_choice and (meets_nans or leaves_ties)
    return acquires(op)


def _inputs(op: Op) -> list[Value]:
    """With the test of a `while`, which decides what runs inside it."""
    return [*op.operands, *op.body().ops[-1].operands[:1]] if op.name == "scf.while" else op.operands


def _affected(flow: Flow, value: Value) -> Iterator[Value]:
    yield from flow.targets[value]
    for user in value.users:
        steers = user.name == "scf.condition" and value is user.operands[0]
        if user.name == "tt.call":  # whose stores have no place among its ancestors
            yield from flow.functions[user.attributes["callee"]].body().arguments
        yield from next(user.ancestors()).results if steers else user.results
