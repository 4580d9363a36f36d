"""Barriers, and the instructions in which the lanes of a warp meet."""

from __future__ import annotations

from gpuemu_device.llvm.builder import Val
from gpuemu_ptx.engine.bits import Bits, defined, derived, smeared
from gpuemu_ptx.engine.context import Context
from gpuemu_ptx.engine.layout import WARP, Meeting, Trait
from gpuemu_ptx.engine.operands import BadOperand
from gpuemu_ptx.engine.rules import clusters
from gpuemu_ptx.engine.rules.forms import Rule, allow, chosen, defined_number, type_of
from gpuemu_ptx.syntax.model import Instruction, Integer

_LAST_LANE = WARP - 1


def _meet(context: Context, instruction: Instruction, kind: Meeting, *given: Bits) -> Bits:
    """The mask is the last operand."""
    if "sync" not in instruction.modifiers:
        raise BadOperand
    context.hand_over([each.to("i64") for each in given])
    context.meet(instruction, kind, defined_number(context, instruction, instruction.operands[-1]))
    return context.take_back("i32")[0]


def _members(context: Context) -> Val:
    return context.of_thread("members").load("i32")


def _barrier(context: Context, instruction: Instruction) -> None:
    if instruction.modifiers == ("warp", "sync"):
        _meet(context, instruction, Meeting.SYNC)
        return
    if "cluster" in instruction.modifiers:
        clusters.barrier(context, instruction)
        return
    allow(instruction, {"cta", "sync", "arrive", "red", "aligned", "popc", "and", "or"})
    traits = Trait.ALIGNED if instruction.name == "bar" or "aligned" in instruction.modifiers else Trait.NONE
    traits |= Trait.ARRIVES_ONLY if "arrive" in instruction.modifiers else Trait.NONE
    counts = "red" in instruction.modifiers
    operands = instruction.operands[1:-1] if counts else instruction.operands
    number, expected = (defined_number(context, instruction, each) for each in (*operands, Integer(0))[:2])
    site = context.site(instruction, traits=traits)
    if not counts:
        context.call("barrier", site, number, expected)
        return
    context.hand_over([context.read(instruction.operands[-1], "pred").to("i64")])
    context.call("counting_barrier", site, number, expected)
    (ones,) = context.take_back("i32")
    results = {"popc": ones.value, "and": ones.value.eq(_members(context)), "or": ones.value.ne(0)}
    context.write(instruction.operands[0], derived(results[chosen(instruction, results)], ones))


def _shuffle(context: Context, instruction: Instruction) -> None:
    modes = ("up", "down", "bfly", "idx")
    allow(instruction, modes, {"sync"})
    target, *operands, _ = instruction.operands
    value, step, limits = (context.read(each, "b32") for each in operands)
    mode, lane = chosen(instruction, modes), context.special("%laneid")
    distance, segment = step.value & _LAST_LANE, limits.value >> 8 & _LAST_LANE
    edge = lane & segment | limits.value & _LAST_LANE & ~segment
    source = {
        "up": lane - distance,
        "down": lane + distance,
        "bfly": lane ^ distance,
        "idx": lane & segment | distance & ~segment,
    }[mode]
    is_inside = source >= edge if mode == "up" else source <= edge
    moved = _meet(context, instruction, Meeting.SHUFFLE, value, defined(is_inside.select(source, lane)))
    result = derived(moved.value, moved, smeared(moved.value, step, limits))
    context.write_each(target, [result, derived(is_inside, step, limits)])


def _vote(context: Context, instruction: Instruction) -> None:
    modes = ("all", "any", "uni", "ballot")
    allow(instruction, modes, {"sync"})
    target, test, _ = instruction.operands
    ballot = _meet(context, instruction, Meeting.BALLOT, context.read(test, "pred"))
    yes, no = ballot.value, _members(context) & ~ballot.value
    # One defined vote can settle it.
    surely_yes, surely_no = ((each & ~ballot.undefined).ne(0) for each in (yes, no))
    doubt = ballot.undefined.ne(0)
    results = {
        "ballot": ballot,
        "any": Bits(yes.ne(0), doubt & ~surely_yes),
        "all": Bits(no.eq(0), doubt & ~surely_no),
        "uni": Bits(yes.eq(0) | no.eq(0), doubt & ~(surely_yes & surely_no)),
    }
    context.write(target, results[chosen(instruction, modes)])


def _match(context: Context, instruction: Instruction) -> None:
    allow(instruction, {"any", "all", "sync"})
    target, value, _ = instruction.operands
    alike = _meet(context, instruction, Meeting.MATCH, context.read(value, type_of(instruction)))
    if chosen(instruction, ("any", "all")) == "any":
        context.write(target, alike)
        return
    agree = alike.value.eq(_members(context))
    context.write_each(target, [derived(agree.select(alike.value, 0), alike), derived(agree, alike)])


def _reduce(context: Context, instruction: Instruction) -> None:
    kinds = ("add", "min", "max", "and", "or", "xor")
    allow(instruction, kinds, {"sync"})
    target, value, _ = instruction.operands
    kind, type = chosen(instruction, kinds), type_of(instruction)
    if type not in ("s32", "u32", "b32"):
        raise BadOperand
    meeting = Meeting[("u" * (type == "u32" and kind in ("min", "max")) + kind).upper()]
    context.write(target, _meet(context, instruction, meeting, context.read(value, type)))


def _elect(context: Context, instruction: Instruction) -> None:
    """The hardware chooses the lowest lane."""
    _meet(context, instruction, Meeting.BALLOT, defined(context.fn.constant("i1", 1)))
    leader = _members(context).count_zeros("cttz")
    context.write_each(
        instruction.operands[0], [defined(leader), defined(leader.eq(context.special("%laneid")))]
    )


def _active_lanes(context: Context, instruction: Instruction) -> None:
    context.write(instruction.operands[0], defined(context.call("active_lanes", context.site(instruction))))


RULES: dict[str, Rule] = {
    "bar": _barrier,
    "barrier": _barrier,
    "shfl": _shuffle,
    "vote": _vote,
    "match": _match,
    "redux": _reduce,
    "elect": _elect,
    "activemask": _active_lanes,
}
