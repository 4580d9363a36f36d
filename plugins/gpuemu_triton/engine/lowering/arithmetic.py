"""The arith and math dialects, and Triton's own elementwise ops."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial

from gpuemu_device.llvm import floats, integers
from gpuemu_device.llvm.builder import Val
from gpuemu_device.sanitizer.layout import ADDRESS_MASK, UNDEFINED, WRAPPED
from gpuemu_triton.engine.lowering import emit
from gpuemu_triton.engine.lowering.context import UNION, Lowering, Rule
from gpuemu_triton.engine.lowering.coverage import mark_lanes
from gpuemu_triton.engine.lowering.float_casts import float_cast
from gpuemu_triton.engine.lowering.shapes import rearranged
from gpuemu_triton.engine.lowering.tiles import Tensor, Tile
from gpuemu_triton.engine.native.compute import Formula
from gpuemu_triton.ir.addresses import narrows_an_offset
from gpuemu_triton.ir.constants import constant_value
from gpuemu_triton.ir.model import Op, Value
from gpuemu_triton.ir.program import HOPPER

_INTEGER_TESTS = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
_FLOAT_TESTS = (
    *("false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord"),
    *("ueq", "ugt", "uge", "ult", "ule", "une", "uno", "true"),
)
_FLOAT_CASTS = ("arith.extf", "arith.truncf", "tt.fp_to_fp")
# These come from libdevice, and honour its flush-to-zero.
_FLUSHING = frozenset(f"math.{name}" for name in ("exp2", "rsqrt", "sqrt", "floor", "ceil", "sin", "erf"))


def intrinsic(name: str) -> Formula:
    return Formula(_intrinsic, (name,))


def libm(name: str) -> Formula:
    return Formula(_libm, (name,))


def _intrinsic(first: Val, *rest: Val | str) -> Val:
    return first.intrinsic(str(rest[-1]), *(value for value in rest if isinstance(value, Val)))


def _libm(*arguments: Val | str) -> Val:
    return floats.libm(str(arguments[-1]), *(value for value in arguments if isinstance(value, Val)))


def _flushing(x: Val, formula: Formula) -> Val:
    return floats.flush(formula(floats.flush(x)))


def rsqrt(x: Val) -> Val:
    return x.like(1) / x.intrinsic("sqrt")


def _compare(a: Val, b: Val, test: str) -> Val:
    return a.binary(f"icmp {test}", f"fcmp {test}", b)


def _fused(a: Val, b: Val, c: Val, negate_product: bool, negate_addend: bool, narrow: bool) -> Val:
    a, b, c = (value.to("double") if narrow else value for value in (a, b, c))
    return (-a if negate_product else a).intrinsic("fma", b, -c if negate_addend else c)


def _clamp(x: Val, low: Val, high: Val, propagate_nan: bool) -> Val:
    return floats.extreme(floats.extreme(x, low, True, propagate_nan), high, False, propagate_nan)


def _clamp_symmetric(x: Val, _: Val, high: Val, propagate_nan: bool, keeps_sign: bool) -> Val:
    """sm_90 clamps to ±limit in one instruction, which turns NaN into the bound that has its sign."""
    bound = high.intrinsic("copysign", x) if keeps_sign else high
    return x.is_nan().select(x if propagate_nan else bound, _clamp(x, -high, high, propagate_nan))


def _reinterpret(value: Val, source: str | None, target: str | None) -> Val:
    if source and value.type == "double" and source != "f64":
        value = floats.round_to(value, source)
    raw = floats.encode(value, source) if source else value
    return floats.decode(raw, target) if target else raw


def _advance(pointer: Val, offset: Val, size: int) -> Val:
    return pointer + offset.to("i64", signed=True) * size


def _untagged(pointer: Val) -> Val:
    return pointer & ADDRESS_MASK


_FORMULAS: dict[str, Formula] = {
    **{
        f"arith.{name}{kind}": Formula(getattr(operator, name))
        for name in ("add", "sub", "mul")
        for kind in "if"
    },
    "arith.andi": Formula(operator.and_),
    "arith.ori": Formula(operator.or_),
    "arith.xori": Formula(operator.xor),
    "arith.divsi": Formula(integers.divide, (True,)),
    "arith.divui": Formula(integers.divide, (False,)),
    "arith.remsi": Formula(integers.remainder, (True,)),
    "arith.remui": Formula(integers.remainder, (False,)),
    "arith.shli": Formula(integers.shift, ("shl",)),
    "arith.shrui": Formula(integers.shift, ("lshr",)),
    "arith.shrsi": Formula(integers.shift, ("ashr",)),
    **{f"arith.{name}{sign}i": intrinsic(sign + name) for name in ("max", "min") for sign in "su"},
    "arith.divf": Formula(operator.truediv),
    "arith.remf": Formula(floats.remainder),
    "arith.negf": Formula(operator.neg),
    "arith.maxnumf": Formula(floats.extreme, (True, False)),
    "arith.minnumf": Formula(floats.extreme, (False, False)),
    "arith.maximumf": Formula(floats.extreme, (True, True)),
    "arith.minimumf": Formula(floats.extreme, (False, True)),
    "math.absf": Formula(abs),
    "math.absi": Formula(abs),
    "math.exp": Formula(floats.exp),
    "math.exp2": Formula(floats.exp2),
    "math.rsqrt": Formula(rsqrt),
    **{f"math.{name}": intrinsic(name) for name in ("sqrt", "floor", "ceil")},
    **{f"math.{name}": libm(name) for name in ("log", "log2", "sin", "cos", "erf", "tanh")},
    "tt.precise_sqrt": intrinsic("sqrt"),
    "tt.approx_divf": Formula(floats.divide_fast),
    "tt.precise_divf": Formula(operator.truediv),
    "tt.mulhiui": Formula(integers.multiply_high, (False,)),
    "tt.ptr_to_int": Formula(_untagged),
}


def _convert(signed: bool) -> Callable[[Lowering, Op], Formula]:
    def formula(lowering: Lowering, op: Op) -> Formula:
        type = op.result.type  # a double holds the integer, so that a narrow format rounds only once
        return Formula(Val.to, ("double" if type.is_narrow else lowering.lane(type), signed))

    return formula


def _clampf(lowering: Lowering, op: Op) -> Formula:
    low, high = (_unsplat(value) for value in op.operands[1:])
    lower, upper = low.producer, high.producer
    if lower and upper and lower.name == upper.name == "arith.constant":
        symmetric = bool((constant_value(lower) == -constant_value(upper)).all())
    else:
        symmetric = (
            lower is not None and lower.name in ("arith.subf", "arith.negf") and lower.operands[-1] is high
        )
        if symmetric and lower and lower.name == "arith.subf":
            zero = lower.operands[0].producer
            symmetric = zero is not None and zero.name == "arith.constant" and not constant_value(zero).any()
    propagates = bool(op.attributes["propagateNan"])
    if symmetric and lowering.program.capability >= HOPPER:
        return Formula(_clamp_symmetric, (propagates, _is_as_loaded(op.operands[0])))
    return Formula(_clamp, (propagates,))


def _is_as_loaded(value: Value) -> bool:
    """Any NaN that a GPU computes is positive, unlike this processor's. Widening bfloat16 only shifts it."""
    op = value.producer
    if op and op.name == "arith.extf" and op.operands[0].type.element == "bf16":
        op = op.operands[0].producer
    return op is not None and op.name == "tt.load"


def _unsplat(value: Value) -> Value:
    return value.producer.operands[0] if value.producer and value.producer.name == "tt.splat" else value


_PARAMETRISED: dict[str, Callable[[Lowering, Op], Formula]] = {
    "arith.cmpi": lambda _, op: Formula(_compare, (_INTEGER_TESTS[op.attributes["predicate"]],)),
    "arith.cmpf": lambda _, op: Formula(_compare, (_FLOAT_TESTS[op.attributes["predicate"]],)),
    **dict.fromkeys(("arith.extsi", "arith.sitofp"), _convert(signed=True)),
    **dict.fromkeys(("arith.extui", "arith.trunci", "arith.uitofp"), _convert(signed=False)),
    "arith.fptosi": lambda _, op: Formula(floats.to_integer, (op.result.type.element, True)),
    "arith.fptoui": lambda _, op: Formula(floats.to_integer, (op.result.type.element, False)),
    **dict.fromkeys(_FLOAT_CASTS, float_cast),
    "math.fma": lambda _, op: Formula(_fused, (False, False, op.result.type.is_narrow)),
    "tt.clampf": _clampf,
    "tt.addptr": lambda _, op: Formula(_advance, (op.result.type.pointee.itemsize,)),
}


def formula_of(lowering: Lowering, op: Op) -> Formula | None:
    formula = _PARAMETRISED[op.name](lowering, op) if op.name in _PARAMETRISED else _FORMULAS.get(op.name)
    if formula is None or op.name in _FLOAT_CASTS:
        return formula
    if op.name in _FLUSHING and lowering.program.flushes:
        formula = Formula(_flushing, (formula,))
    return Formula(formula.function, formula.parameters, lowering.rounding(op.result.type))


def _elementwise(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    formula, operands = formula_of(lowering, op), lowering.operands(op)
    assert formula is not None
    lane = lowering.lane(op.result.type)
    if (formula == emit.SAME or op.name == "arith.extf") and operands[0].data.lane == lane:
        return operands
    if op.result in lowering.program.flow.offsets:
        return [_offset(lowering, op, formula, lane)]
    return [lowering.apply(formula, operands, lane)]


def _overflows(*elements: Val | Formula) -> Val:
    """Whether an int32 result differs from the same sum or product in 64 bits."""
    formula = elements[-1]
    assert isinstance(formula, Formula)
    if formula.function is operator.add:  # the usual one, which needs no wider lanes
        a, b = (value for value in elements if isinstance(value, Val))
        return ((a + b) ^ a) & ((a + b) ^ b) < 0
    wide = [value.to("i64", signed=True) for value in elements if isinstance(value, Val)]
    exact = formula(*wide) if len(wide) > 1 else wide[0]
    return exact.ne(exact.to("i32").to("i64", signed=True))


def _wrap_taint(*elements: Val | Formula) -> Val:
    overflows = _overflows(*elements)
    return overflows.select(overflows.fn.constant("i8", WRAPPED), 0)


def _offset(lowering: Lowering, op: Op, formula: Formula, lane: str) -> Tensor:
    """Arithmetic on the way to an address: an element that wraps is marked, and faults if it is used."""
    asm, operands = lowering.asm, lowering.operands(op)
    tiles = [operand.data for operand in operands]
    linear = op.name in ("arith.addi", "arith.subi", "arith.muli", "arith.shli")
    linear |= op.name == "arith.trunci" and narrows_an_offset(lowering.program.flow, op)
    taint = lowering.joint_taint(operands, keep_wraps=linear or op.name in ("arith.extsi", "tt.addptr"))
    if not linear or lane != "i32":
        return Tensor(emit.apply(asm, formula, tiles, lane), taint)
    with asm.only(tracking=False):
        data = emit.apply(asm, formula, tiles, lane, alarm=Formula(_overflows, (formula,)))
    with asm.only(tracking=True):
        emit.apply(asm, formula, tiles, lane, register=data.register)
    wraps = lowering.on_taints(Formula(_wrap_taint, (formula,)), tiles)
    if op.name == "arith.subi":
        return Tensor(
            data, lowering.on_taints(Formula(_difference_taint), [wraps, *map(lowering.taint, operands)])
        )
    return Tensor(data, lowering.on_taints(UNION, [wraps, taint]) if taint else wraps)


def _difference_taint(own: Val, left: Val, right: Val) -> Val:
    """Two wraps in a difference may cancel, which leaves the verdict to the bounds check."""
    return (left | right) & UNDEFINED | (own ^ left ^ right) & WRAPPED


def _product_behind(value: Value, user: Op) -> list[Op]:
    """The multiplication in the user's block that gives the value, then the broadcasts after it."""
    op = value.producer
    if op is None or op.block is not user.block:
        return []
    if op.name in ("tt.splat", "tt.broadcast", "tt.expand_dims", "tt.reshape"):
        earlier = _product_behind(op.operands[0], user)
        return earlier and [*earlier, op]
    return [op] if op.name == "arith.mulf" else []


def _sum(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    """LLVM fuses a product into a sum in the same basic block, even if the product has other uses."""
    chains = {side: chain for side, value in enumerate(op.operands) if (chain := _product_behind(value, op))}
    if not chains or not lowering.program.fuses or lowering.exact:
        return _elementwise(lowering, op)
    side = min(chains, key=lambda side: (len(chains[side]) > 1, len(op.operands[side].users)))
    product, *moves = chains[side]
    factors = lowering.operands(product)
    for move in moves:
        factors = [rearranged(lowering, move, factor) for factor in factors]
    subtracts, type = op.name == "arith.subf", op.result.type
    signs = (subtracts and side == 1, subtracts and side == 0, type.is_narrow)
    operands = [*factors, lowering.values[op.operands[1 - side]]]
    return [lowering.apply(Formula(_fused, signs, lowering.rounding(type)), operands, lowering.lane(type))]


def _absorbing_taint(a: Val, b: Val, a_taint: Val, b_taint: Val, joint: Val, absorbing: int) -> Val:
    decided = a.eq(absorbing) & a_taint.eq(0) | b.eq(absorbing) & b_taint.eq(0)
    return decided.select(0, joint)


def _absorbing(absorbing: int) -> Rule:
    """0 & x, -1 | x and 0 * x are defined whatever the integer x is."""

    def rule(lowering: Lowering, op: Op) -> Sequence[Tensor]:
        (result,), (a, b) = _elementwise(lowering, op), lowering.operands(op)
        if not (a.taint or b.taint):
            return [result]
        tiles = [a.data, b.data, *map(lowering.taint, (a, b, result))]
        return [Tensor(result.data, lowering.on_taints(Formula(_absorbing_taint, (absorbing,)), tiles))]

    return rule


def _xor(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    """tl.flip and tl.sort swap pairs as x ^ xor_sum(x). As a swap it is free, and mixes no taints."""
    for pairs, total in (op.operands, op.operands[::-1]):
        shapes = []
        while total.producer and total.producer.name in ("tt.broadcast", "tt.expand_dims", "tt.reshape"):
            total = total.producer.operands[0]
            shapes.append(total.type.shape)
        source = total.producer
        if source and source.name == "tt.reduce" and source.operands == [pairs]:
            axis, shape = source.attributes["axis"], pairs.type.shape
            kept = len(shapes) == 2 and shapes[0] == (*shape[:axis], 1, *shape[axis + 1 :])
            if kept and shape[axis] == 2 and [step.name for step in source.body().ops[:-1]] == [op.name]:
                return [
                    lowering.values[pairs].view(partial(Tile.slice, axis=axis, start=1, count=2, step=-1))
                ]
    return _elementwise(lowering, op)


def _selected_taint(test: Val, test_taint: Val, chosen: Val, otherwise: Val) -> Val:
    return test.select(chosen, otherwise) | test_taint


def select(lowering: Lowering, test: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    tensors = (test, chosen, otherwise)
    data = emit.apply(lowering.asm, Formula(Val.select), [t.data for t in tensors], chosen.data.lane)
    if not any(tensor.taint for tensor in tensors):
        return Tensor(data)
    tiles: list[Tile] = [test.data, *map(lowering.taint, tensors)]
    return Tensor(data, lowering.on_taints(Formula(_selected_taint), tiles))


def _select(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    test, chosen, otherwise = lowering.operands(op)
    mark_lanes(lowering, op, "select", test.data)
    return [select(lowering, test, chosen, otherwise)]


def _bitcast(lowering: Lowering, op: Op) -> Sequence[Tensor]:
    types = (op.operands[0].type, op.result.type)
    if not any(type.is_float for type in types):
        return lowering.operands(op)
    formula = Formula(_reinterpret, tuple(type.element if type.is_float else None for type in types))
    return [lowering.apply(formula, lowering.operands(op), lowering.lane(op.result.type))]


RULES: dict[str, Rule] = {
    **dict.fromkeys((*_FORMULAS, *_PARAMETRISED), _elementwise),
    **dict.fromkeys(("arith.addf", "arith.subf"), _sum),
    **dict.fromkeys(("arith.bitcast", "tt.bitcast"), _bitcast),
    "arith.andi": _absorbing(0),
    "arith.muli": _absorbing(0),
    "arith.xori": _xor,
    "arith.ori": _absorbing(-1),
    "arith.select": _select,
}
