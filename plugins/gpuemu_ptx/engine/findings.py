"""What the sanitizer found, in words."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpuemu_core.sdk.basics import KernelFault
from gpuemu_device.buffers import TAINTED, View
from gpuemu_ptx.engine import hopper_findings
from gpuemu_ptx.engine.layout import (
    LOCAL_WINDOW,
    NO_REGION,
    ORIGIN_SHIFT,
    SHARED_WINDOW,
    WARP,
    WINDOW_SHIFT,
    Status,
    Trait,
)
from gpuemu_ptx.engine.phrases import access, element_at, operation, other_details, signed, verb, where, who
from gpuemu_ptx.engine.scene import Scene
from gpuemu_ptx.syntax.model import Instruction

_MEETINGS = {"bar": "barrier", "barrier": "barrier", "shfl": "shuffle", "redux": "warp reduction"}


def _meeting(instruction: Instruction) -> str:
    return (
        "__syncwarp" if "warp" in instruction.modifiers else _MEETINGS.get(instruction.name, instruction.name)
    )


def _out_of_bounds(scene: Scene) -> KernelFault:
    words, site = scene.words, scene.culprit.site
    window = words.address >> WINDOW_SHIFT << WINDOW_SHIFT
    if words.region != NO_REGION:
        region = scene.regions.reached[words.region]
        text, details = access(scene, blames_region=True)
        first, end = (
            (each - region.pointer) // site.element
            for each in (region.record.base, region.record.base + region.record.bytes)
        )
        unit = "bytes" if "bulk" in site.instruction.modifiers else "elements"
        span = f"{end} {unit}" if first == 0 else f"{unit} {first} to {end - 1}"
        if region.record.bytes % site.element:  # as when halves are read in pairs
            span += f" of {site.element} bytes, and {region.record.bytes % site.element} bytes more"
        what = f", {region.span.what}" * bool(region.span.what)
        return scene.fault(
            "out_of_bounds", f"{text}, which is outside its allocation ({span}{what})", **details
        )
    text, details = access(scene)
    if window == LOCAL_WINDOW and words.bytes:
        index = (words.address - window - words.start) // site.element
        text = f"{verb(site)} element {index} of a local array of {words.bytes // site.element}"
        return scene.fault("out_of_bounds", text, argument="a local array", offset=index)
    if window == SHARED_WINDOW and (slot := scene.shared_slot(words.address)):
        size = words.dynamic_bytes if slot.is_dynamic else slot.variable.size
        source = f", from the launch's {size} bytes of dynamic shared memory" * slot.is_dynamic
        return scene.fault(
            "out_of_bounds", f"{text}, which has {size // site.element} elements{source}", **details
        )
    if window in (LOCAL_WINDOW, SHARED_WINDOW):
        return scene.fault("out_of_bounds", f"{text}, which is in no array")
    cause = (
        "a null pointer"
        if words.address < 1 << 20
        else "in no device allocation; is it host memory, or freed?"
    )
    return scene.fault("out_of_bounds", f"{text}, which is {cause}")


def _freed(scene: Scene) -> KernelFault:
    text, details = access(scene, blames_region=True)
    what = scene.regions.reached[scene.words.region].span.what
    return scene.fault("out_of_bounds", f"{text} after it was freed" + f" ({what})" * bool(what), **details)


def _read_only(scene: Scene) -> KernelFault:
    text, details = access(scene, blames_region=True)
    return scene.fault("crash", f"{text}, which is constant", **details)


def _misaligned(scene: Scene) -> KernelFault:
    text, details = access(scene)
    return scene.fault(
        "crash",
        f"{text}, which is a misaligned address: it must be a multiple of {scene.words.bytes}",
        **details,
    )


def _wrapped(scene: Scene) -> KernelFault:
    text = f"the offset {scene.words.address} wrapped around in 32 bits; compute it in 64"
    return scene.fault("out_of_bounds", text, wrapped=True)


def _race(scene: Scene) -> KernelFault:
    first, second = sorted((scene.culprit, scene.other), key=lambda each: Trait.WRITES in each.site.traits)
    element, details = element_at(scene)
    if Trait.STRONG in first.site.traits & second.site.traits:
        remedy = "though one of the two is atomic only within its block"
    elif Trait.ASYNC in (first.site.traits | second.site.traits) and first.block == second.block:
        later, earlier = scene.culprit.site, scene.other.site
        remedy = (
            f"with no barrier after the wait for the {operation(earlier)}"
            if Trait.ASYNC in earlier.traits
            else f"with no barrier before the {operation(later)}"
        )
    elif first.block != second.block and scene.words.address >> WINDOW_SHIFT == SHARED_WINDOW >> WINDOW_SHIFT:
        remedy = "with no barrier of the cluster between"
    elif first.block != second.block:
        remedy = "with no fence and atomic to order the two"
    elif scene.words.thread // WARP == scene.words.other_thread // WARP:
        remedy = "with no barrier or __syncwarp between"
    else:
        remedy = "with no barrier between"
    theirs = f"{who(second, first)} {verb(second.site)} at {where(second, first)}"
    return scene.fault(
        "race",
        f"{verb(first.site)} {element}, which {theirs} {remedy}",
        first,
        **details,
        **other_details(second),
    )


def _not_awaited(scene: Scene) -> KernelFault:
    (text, details), actor, other = access(scene), scene.culprit, scene.other
    starter = "" if other.site.instruction.name == "wgmma" else f" that {who(other, actor)} began"
    copy = f"the {operation(other.site)}{starter} at {where(other, actor)}"
    return scene.fault("race", f"{text} before {copy} is awaited", **details, **other_details(other))


def describe_origin(scene: Scene, origin: int) -> tuple[str, dict[str, Any]]:
    """Where a thread last met an undefined value: a phrase, and details."""
    if not origin:
        return "a variable that was never set", {}
    site, address = scene.sites[(origin >> ORIGIN_SHIFT) - 1], origin % (1 << ORIGIN_SHIFT)
    file, line = site.place
    if not site.size:
        meeting = _meeting(site.instruction)
        return (
            f"lane {address}, which has exited or is not in the mask of the {meeting} at line {line}",
            {
                "file": file,
                "line": line,
                "argument": f"lane {address}",
            },
        )
    element, details = scene.element(address, site.element)
    known = {"file": file, "line": line, "argument": element} | details
    return f"{element}, which {_history(scene, address, site.size)} (read at line {line})", known


def _history(scene: Scene, address: int, size: int) -> str:
    region = scene.regions.holding(address)
    if region is None:
        return "was never written"
    buffer, offset = region.span.buffer, address - region.record.base
    if TAINTED not in View(buffer, "uint8", offset, (min(size, buffer.nbytes - offset),), (1,)).states():
        return "was never written"
    first = buffer.origin or {}
    if not {"kernel", "file", "line"} <= first.keys():
        return "was computed from unwritten memory"
    return (
        f"was computed from unwritten memory that {first['kernel']} read at {first['file']}:{first['line']}"
    )


def undefined_use(scene: Scene, use: str) -> KernelFault:
    source, details = describe_origin(scene, scene.words.origin)
    known = {key: details[key] for key in ("argument", "offset") if key in details}
    return scene.fault("uninitialised_read", f"an undefined value {use}; it comes from {source}", **known)


def _pair(scene: Scene, text: str) -> KernelFault:
    actor, other = scene.culprit, scene.other
    words = {
        "mine": _meeting(actor.site.instruction),
        "theirs": _meeting(other.site.instruction),
        "who": who(other, actor),
        "where": where(other, actor),
    }
    return scene.fault("race", text.format(**words), **other_details(other))


def _not_in_mask(scene: Scene) -> KernelFault:
    meeting = _meeting(scene.culprit.site.instruction)
    return scene.fault(
        "race", f"takes part in a {meeting} whose mask {scene.words.address:#010x} leaves it out"
    )


def _stuck(scene: Scene) -> KernelFault:
    if scene.words.thread == scene.words.other_thread:
        return scene.fault("timeout", "deadlock: waits at a barrier for more threads than will ever arrive")
    if scene.culprit.site.instruction is scene.other.site.instruction:
        return _pair(scene, "waits at a {mine} for {who}, which is there with another mask or barrier")
    return _pair(
        scene, "waits at a {mine} for {who}, which never reaches it, and waits at the {theirs} at {where}"
    )


def _deadlock(scene: Scene) -> KernelFault:
    text = "deadlock: waits in a loop for a write that no running thread will make"
    if missing := signed(scene.words.argument_0):
        mbarrier = scene.element(scene.words.argument_1, 1)[0]
        amount = f"{missing} bytes more" if missing > 0 else f"{-missing} bytes fewer"
        text += f"; the mbarrier at {mbarrier} expects {amount} than were copied"
    elif left := scene.words.result:
        text += f"; {left} more blocks cannot start until one of the {scene.words.capacity} that fit the device ends"
    return scene.fault("timeout", text, deadlock=True)


FINDINGS: dict[Status, Callable[[Scene], KernelFault]] = {
    **hopper_findings.FINDINGS,
    Status.OUT_OF_BOUNDS: _out_of_bounds,
    Status.FREED: _freed,
    Status.READ_ONLY: _read_only,
    Status.MISALIGNED: _misaligned,
    Status.WRAPPED: _wrapped,
    Status.RACE: _race,
    Status.NOT_AWAITED: _not_awaited,
    Status.UNDEFINED_ADDRESS: lambda scene: undefined_use(scene, "is used as an address"),
    Status.UNDEFINED_BRANCH: lambda scene: undefined_use(scene, "decides a branch"),
    Status.DIVERGED: lambda scene: _pair(
        scene, "waits at a barrier while {who} waits at another, at {where}"
    ),
    Status.SKIPPED: lambda scene: _pair(
        scene, "waits at a {mine} that {who} goes around, on its way to {where}"
    ),
    Status.NOT_IN_MASK: _not_in_mask,
    Status.STUCK: _stuck,
    Status.DEADLOCK: _deadlock,
    Status.STACK_OVERFLOW: lambda scene: scene.fault("crash", "the calls nest too deeply for the stack"),
    Status.WILD_JUMP: lambda scene: scene.fault(
        "crash", f"jumps through {scene.words.address:#x}, where there is no such function or label"
    ),
    Status.BAD_BARRIER: lambda scene: scene.fault(
        "crash", "the barrier's count of threads is not one that it can have"
    ),
    Status.TRAPPED: lambda scene: scene.fault("crash", "the kernel traps"),
}
