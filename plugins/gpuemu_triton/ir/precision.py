"""Finds the steps of a kernel that are less precise than float32, and those with no float64 twin."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuemu_core.sdk.kernels import Narrowing
from gpuemu_device.formats import FLOATS
from gpuemu_triton.ir.constants import constant_value, storage_dtype
from gpuemu_triton.ir.flow import LOOPS, Flow, closure, moved_operands
from gpuemu_triton.ir.model import Op, Type, Value

_CASTS = frozenset({"arith.truncf", "arith.extf", "tt.fp_to_fp"})
_FROM_INTEGER = frozenset({"arith.sitofp", "arith.uitofp"})
_TO_INTEGER = frozenset({"arith.fptosi", "arith.fptoui"})
_SUMS = frozenset({"arith.addf", "arith.subf"})
_NEEDS_NO_WIDENING = _SUMS | _FROM_INTEGER | {"arith.mulf", "math.fma", "tt.load"}
_DOTS = frozenset({"tt.dot", "tt.dot_scaled"})
_COMBINERS = frozenset({"tt.reduce", "tt.scan"})
_EXTREMES = frozenset(f"arith.{name}f" for name in ("maxnum", "minnum", "maximum", "minimum"))
# Each result element is one of the operands' elements, give or take its sign.
_CHOICES = _EXTREMES | {"arith.negf", "math.absf", "tt.clampf"}
_ARITHMETIC = _SUMS | {"arith.mulf", "arith.divf", "tt.elementwise_inline_asm", "tt.extern_elementwise"}
_PASSES_ON = frozenset({"scf.yield", "scf.condition", "tt.return", "tt.call", "cf.br", "cf.cond_br"}) | LOOPS
_STEPS = ("floor", "ceil", "rint", "round", "trunc", "nearbyint", "llrint", "llround", "float2", "double2")
_TF32, _BF16X3 = 0, 3  # tt.dot's inputPrecision
_ATOMIC_FADD = 5
_SMALLEST_MAGIC = 128  # adding 2^7 rounds a bfloat16 to an integer


@dataclass(frozen=True)
class RoundedStore:
    op: Op
    narrowing: Narrowing
    may_be_reloaded: bool  # a load through the same argument can run after it


@dataclass(frozen=True)
class Precision:
    narrowings: tuple[Narrowing, ...]
    rounded_stores: tuple[RoundedStore, ...]
    no_twin: Op | None  # the first op that has no float64 counterpart
    loop_sums: frozenset[Op]  # the steps of the narrow sums that loops carry, and of demoted ones


def analyse(flow: Flow) -> Precision:
    loop_sums = _loop_sums(flow)
    accumulating, demoted = _block_sums(flow) | loop_sums, _demoted_sums(flow)
    narrowings: list[Narrowing] = []
    stores: list[RoundedStore] = []
    for op in flow.ops:
        narrowings.extend(_built_in_steps(flow, op))
        for result in op.results:
            if not _rounds(flow, op, result):
                continue
            dtype = FLOATS[result.type.element].dtype
            if op in accumulating:
                step = _step("accumulator", dtype, op)
                narrowings.append(replace(step, looped=op in loop_sums, demoted=op in demoted))
                continue
            for value, user in _uses(flow, result):
                if user.name == "tt.store" and value.type.element == result.type.element:
                    step = _step("intermediate", dtype, op)
                    stores.append(RoundedStore(user, step, _may_be_reloaded(flow, user)))
                    if not _rounds_once(op):
                        narrowings.append(step)
                elif not _is_term_of_narrow_sum(user, accumulating):
                    operand = user.name in _DOTS and value in user.operands[:2]
                    narrowings.append(_step("dot_operand" if operand else "intermediate", dtype, op))
    no_twin = next((op for op in flow.ops if _has_no_twin(flow, op)), None)
    return Precision(tuple(dict.fromkeys(narrowings)), tuple(stores), no_twin, frozenset(loop_sums | demoted))


def _is_term_of_narrow_sum(user: Op, accumulating: set[Op]) -> bool:
    """Rounding a term is part of summing narrowly, so it must not earn the allowance that would hide the sum."""
    adds = user in accumulating and user.name in _SUMS | _COMBINERS
    return adds and any(result.type.is_narrow for result in user.results)


def _step(role: Any, dtype: str, op: Op) -> Narrowing:
    return Narrowing(role, dtype, op.location.file, op.location.line, tree=op.name in _COMBINERS)


def _built_in_steps(flow: Flow, op: Op) -> Iterator[Narrowing]:
    """Lost precision that no result's type shows."""
    if op.name == "tt.dot" and op.operands[0].type.element == "f32":
        mode = op.attributes.get("inputPrecision")
        if mode in (_TF32, _BF16X3) and not all(_fits(flow, value, "f16") for value in op.operands[:2]):
            yield _step("dot_operand", "tf32", op)
    elif op.name == "tt.dot" and op.operands[0].type.bits == 8 and op.attributes.get("maxNumImpreciseAcc"):
        if op.result.type.is_float:  # Ada's and Hopper's tensor cores keep about 13 bits of each partial sum
            yield _step("approximation", "float16", op)
    elif op.name == "tt.atomic_rmw" and op.attributes["atomic_rmw_op"] == _ATOMIC_FADD:
        if op.result.type.is_narrow:
            yield _step("accumulator", FLOATS[op.result.type.element].dtype, op)
    elif op.name == "tt.elementwise_inline_asm":
        text = op.attributes["asm_string"]
        if "tanh.approx" in text:  # PTX gives a relative error of 2^-11
            yield _step("approximation", "float16", op)
        if ".tf32." in text:
            yield _step("dot_operand", "tf32", op)
    elif op.name == "tt.extern_elementwise" and op.attributes["symbol"] == "__nv_fast_tanhf":
        yield _step("approximation", "float16", op)
    elif _is_rounded_constant(op) and any(user.name != "tt.load" for _, user in _uses(flow, op.result)):
        yield _step("intermediate", FLOATS[op.result.type.element].dtype, op)


def _only_chooses(op: Op) -> bool:
    """True for a reduction or scan, such as max or argmax, that does no arithmetic."""
    inner = (step for step in op.walk() if step is not op and step.results and step.result.type.is_float)
    exact = _CHOICES | _CASTS | {"arith.select", "arith.constant", "scf.if"}
    return op.name in _COMBINERS and all(step.name in exact for step in inner)


def _chosen_from(op: Op) -> Sequence[Value]:
    if op.name in _CHOICES or (op.name in _COMBINERS and _only_chooses(op)):
        return [value for value in op.operands if value.type.is_float]
    if op.name in _SUMS and _is_constant(op.operands[0], 0):  # Triton spells -x as 0 - x
        return op.operands[1:]
    if op.name in _SUMS and _is_constant(op.operands[1], 0):  # the first term of a sum
        return op.operands[:1]
    return op.operands if op.name in _CASTS and _holds(op.result.type, op.operands[0].type) else ()


def _is_constant(value: Value, number: float) -> bool:
    op = value.producer
    return op is not None and op.name == "arith.constant" and bool(np.all(constant_value(op) == number))


def _holds(wide: Type, narrow: Type) -> bool:
    outer, inner = FLOATS[wide.element], FLOATS[narrow.element]
    return outer.mantissa >= inner.mantissa


def _fits(flow: Flow, value: Value, element: str) -> bool:
    """Whether the value's significands are known to fit the format already."""
    target = Type(element)

    def earlier(value: Value) -> Sequence[Value]:
        if _holds(target, value.type):
            return ()
        return flow.sources[value] or (_chosen_from(value.producer) if value.producer else ())

    def fits(value: Value) -> bool:
        op = value.producer
        if _holds(target, value.type) or op is None:
            return _holds(target, value.type)
        if op.name == "arith.constant":
            number = constant_value(op)
            with np.errstate(all="ignore"):
                return bool(np.all(number.astype(storage_dtype(target)).astype(number.dtype) == number))
        return op.name in _FROM_INTEGER and op.operands[0].type.bits <= FLOATS[element].mantissa + 1

    return all(fits(leaf) for leaf in closure([value], earlier) if not earlier(leaf))


def _rounds(flow: Flow, op: Op, result: Value) -> bool:
    if not result.type.is_narrow or any(outer.name in _COMBINERS for outer in op.ancestors()):
        return False
    if op.name in _CASTS:
        return not _fits(flow, op.operands[0], result.type.element)
    if op.name in _FROM_INTEGER:
        return op.operands[0].type.bits > FLOATS[result.type.element].mantissa + 1
    if op.name == "tt.bitcast":  # rounding written by hand, or packed data
        return op.operands[0].producer is None or op.operands[0].producer.name != "tt.load"
    if _chosen_from(op):
        return False
    return op.name in _ARITHMETIC | _DOTS | _COMBINERS or op.name.startswith("math.")


def _rounds_once(op: Op) -> bool:
    return op.name not in _COMBINERS and op.name != "tt.elementwise_inline_asm"


def _uses(flow: Flow, start: Value) -> Iterator[tuple[Value, Op]]:
    """The ops that consume a value, looking through those that only pass it on."""

    def later(value: Value) -> Iterator[Value]:
        yield from flow.targets[value]
        for user in value.users:
            if value in _chosen_from(user):
                yield from (result for result in user.results if result.type.is_float)

    found = [
        (value, user)
        for value in closure([start], later)
        for user in value.users
        if user.name not in _PASSES_ON and value not in (*moved_operands(user), *_chosen_from(user))
    ]
    return iter(sorted(found, key=lambda use: flow.positions[use[1]]))


def _may_be_reloaded(flow: Flow, store: Op) -> bool:
    position = flow.positions[store]
    loops = {op for op in store.ancestors() if op.name in LOOPS}
    return any(
        op.name != "tt.store"
        and (flow.roots[op] & flow.roots[store] or None in flow.roots[op])
        and (flow.positions[op] > position or not loops.isdisjoint(op.ancestors()))
        for op in flow.roots
    )


def _block_sums(flow: Flow) -> set[Op]:
    found = {op for op in flow.ops if op.name in _DOTS}
    return found | {
        op for op in flow.ops if op.name in _COMBINERS and any(i.name in _SUMS for i in op.walk())
    }


def _demoted_sums(flow: Flow) -> set[Op]:
    """The steps of block sums that interrupt float32 arithmetic: nothing but the sum sees its terms in half.

    A kernel that works in half has to widen for exp or a division, so their results are no such terms.
    """

    def earlier(value: Value) -> Sequence[Value]:
        return flow.sources[value] or (_chosen_from(value.producer) if value.producer else ())

    def makers(value: Value) -> set[Op | None]:
        return {leaf.producer for leaf in closure([value], earlier) if not earlier(leaf)}

    def demotes(cast: Op) -> bool:
        if cast.name in _FROM_INTEGER:
            return cast.operands[0].type.bits == 1  # a count
        sources = makers(cast.operands[0]) if cast.name == "arith.truncf" else ()
        return any(source and source.name in _NEEDS_NO_WIDENING for source in sources)

    found: set[Op] = set()
    for op in _block_sums(flow):
        if op.name not in _COMBINERS or len(op.results) > 1 or not op.result.type.is_narrow:
            continue
        casts = {maker for maker in makers(op.operands[0]) if maker and demotes(maker)}
        if casts and all(user is op for cast in casts for _, user in _uses(flow, cast.result)):
            found |= {*casts, *op.walk()}
    return found


def _loop_sums(flow: Flow) -> set[Op]:
    found: set[Op] = set()
    for loop in (op for op in flow.ops if op.name in LOOPS):
        for carried in loop.body().arguments:
            if carried.type.is_float:
                found |= _rounded_sum(flow, loop, carried)
    return found


def _rounded_sum(flow: Flow, loop: Op, carried: Value) -> set[Op]:
    """The ops on the way from a narrow loop variable back to itself, if new terms are added on it."""

    def terms(op: Op) -> Sequence[Value]:
        if op.name in _DOTS:
            return op.operands[2:3]
        return op.operands if op.name in _SUMS | _CASTS | {"arith.mulf", "math.fma"} else ()

    def earlier(value: Value) -> Sequence[Value]:
        return flow.sources[value] or (terms(value.producer) if value.producer else ())

    def later(value: Value) -> Iterator[Value]:
        yield from flow.targets[value]
        yield from (user.result for user in value.users if value in terms(user))

    def is_new_term(value: Value) -> bool:
        return value not in after and (value.producer is None or value.producer.name != "arith.constant")

    if not carried.type.is_narrow and not _fits(flow, carried, "f16"):
        return set()
    after = closure([carried], later)
    cycle = {value.producer for value in after & closure([carried], earlier) if value.producer}
    cycle = {op for op in cycle if loop in op.ancestors()}
    sums = (op for op in cycle if op.name in _SUMS | _DOTS | {"math.fma"})
    return cycle if any(is_new_term(value) for op in sums for value in op.operands) else set()


def _is_rounded_constant(op: Op) -> bool:
    """A narrow constant such as 0.1, which the front end has probably rounded, and arithmetic uses."""
    if op.name != "arith.constant" or not op.result.type.is_narrow:
        return False

    def looks_exact(number: float) -> bool:
        if not math.isfinite(number) or (math.frexp(number)[0] * 8).is_integer():
            return True
        return abs(number) <= 256 and (number.is_integer() or float(f"{number:.2g}") == number)

    return not all(looks_exact(float(number)) for number in constant_value(op).flat)


def _rounds_by_adding(op: Op) -> bool:
    """(x + c) - c, which rounds x only because the sum has too few bits."""

    def same_size(a: Value, b: Value) -> bool:
        if a.producer and b.producer and a.producer.name == b.producer.name == "arith.constant":
            sizes = [np.abs(constant_value(each)) for each in (a.producer, b.producer)]
            return bool(np.all(sizes[0] == sizes[1]) and np.all(sizes[0] >= _SMALLEST_MAGIC))
        return a is b and a.producer is not None and _is_signed_constant(a.producer)

    return any(
        same_size(added, removed)
        for total, removed in (op.operands, op.operands[::-1])
        if total.producer and total.producer.name in _SUMS | {"math.fma"}
        for added in total.producer.operands
    )


def _is_signed_constant(op: Op) -> bool:
    """±c, as `where` or `copysign` gives it."""
    chooses = op.name == "arith.select" or "copysign" in op.attributes.get("symbol", "")
    return chooses and any(
        value.producer and value.producer.name == "arith.constant" for value in op.operands
    )


def _has_no_twin(flow: Flow, op: Op) -> bool:
    """True where float64 would change the meaning: bit patterns, quantisation and rounded constants."""
    source = op.operands[0].type if op.operands else None
    result = op.result.type if op.results else None
    if op.name == "arith.constant":
        return _is_rounded_constant(op)
    if source is None or result is None:
        return False
    if op.name in _SUMS:
        return _rounds_by_adding(op)
    if op.name in ("tt.bitcast", "arith.bitcast") and source.is_pointer:
        return source.pointee != result.pointee and (source.pointee.is_float or result.pointee.is_float)
    if op.name in ("tt.bitcast", "arith.bitcast"):
        return source.is_float or (result.is_narrow and _rounds(flow, op, op.result))
    if op.name in _CASTS | _FROM_INTEGER:
        return result.bits == 8 and _rounds(flow, op, op.result)
    if op.name == "tt.extern_elementwise":
        name = op.attributes["symbol"].removeprefix("__nv_")
        return name.startswith((*_STEPS, "nextafter")) or "_as_" in name
    if op.name == "tt.elementwise_inline_asm":
        return "cvt." in op.attributes["asm_string"] and ".tf32." not in op.attributes["asm_string"]
    return op.name in _TO_INTEGER | {"math.floor", "math.ceil"}
