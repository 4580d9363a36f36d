"""The parts that the messages of findings share."""

from __future__ import annotations

import re
from typing import Any

from gpuemu_ptx.engine.layout import Trait
from gpuemu_ptx.engine.regions import Reached
from gpuemu_ptx.engine.scene import Actor, Scene, line_of, spelt
from gpuemu_ptx.engine.sites import SiteInfo


def signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63


def operation(site: SiteInfo) -> str:
    """The name of an asynchronous one."""
    instruction = site.instruction
    if "bulk" in instruction.modifiers:
        return "TMA copy" if "tensor" in instruction.modifiers else "bulk copy"
    return "wgmma" if instruction.name == "wgmma" else f"{instruction.name}.async"


def verb(site: SiteInfo) -> str:
    if site.instruction.name in ("atom", "red") or (Trait.STRONG | Trait.ASYNC) in site.traits:
        return "atomically updates"
    return "writes" if Trait.WRITES in site.traits else "reads"


def who(other: Actor, beside: Actor) -> str:
    return f"block {spelt(other.block)} " * (other.block != beside.block) + f"thread {spelt(other.thread)}"


def where(other: Actor, beside: Actor) -> str:
    place = other.site.place
    return f"line {place.line}" if place.file == beside.site.place.file else line_of(place)


def other_details(other: Actor) -> dict[str, Any]:
    return {
        "other_program": list(other.block),
        "other_thread": list(other.thread),
        "other_file": other.site.place.file,
        "other_line": other.site.place.line,
    }


def element_at(scene: Scene, region: Reached | None = None) -> tuple[str, dict[str, Any]]:
    """What the culprit accesses. A bulk copy knows no elements, only bytes."""
    site = scene.culprit.site
    text, details = scene.element(scene.words.address, site.element, region)
    is_untyped = "bulk" in site.instruction.modifiers and site.element == 1
    return (re.sub(r"(.*)\[(-?\d+)\]$", r"byte \2 of \1", text) if is_untyped else text), details


def access(scene: Scene, *, blames_region: bool = False) -> tuple[str, dict[str, Any]]:
    site, words = scene.culprit.site, scene.words
    region = scene.regions.reached[words.region] if blames_region else None
    element, details = element_at(scene, region)
    size = f"{site.size} bytes at " * (site.size > site.element)
    return f"{verb(site)} {size}{element}", details
