"""Makes the lanes of a warp keep in step at their stores to global memory.

Triton's code has no branch that parts a warp for long, and counts on a warp's accesses taking effect in order.
The engine runs each thread as far as it can go, so the lanes are made to meet before and after such stores.
"""

from __future__ import annotations

from dataclasses import replace

from gpuemu_ptx.syntax.model import Function, Instruction, Module, Register


def in_step(module: Module) -> Module:
    return replace(module, functions={name: _in_step(each) for name, each in module.functions.items()})


def _in_step(function: Function) -> Function:
    if function.body is None:
        return function
    labelled, moved = set(function.labels.values()), {}
    body: list[Instruction] = []
    last: Instruction | None = None  # the latest global access since the lanes met, or since a label
    for index, step in enumerate(function.body):
        moved[index] = len(body)
        last = None if index in labelled else last
        if _is_global(step):
            if last is None or not _go_together(last, step):
                body += _meeting(step, f"%in_step{index}")
            last = step
        body.append(step)
    labels = {name: moved.get(index, len(body)) for name, index in function.labels.items()}
    return replace(function, body=tuple(body), labels=labels)


def _is_global(step: Instruction) -> bool:
    return step.name in ("ld", "st", "atom", "red") and "global" in step.modifiers


def _go_together(first: Instruction, second: Instruction) -> bool:
    """Loads never conflict, and nor do the parts of one store."""
    return first.name == second.name and (first.name == "ld" or first.places == second.places)


def _meeting(before: Instruction, name: str) -> list[Instruction]:
    lanes = (Register(name, "b32"),)
    return [
        Instruction("activemask.b32", "activemask", ("b32",), lanes, None, before.line, before.places),
        Instruction("bar.warp.sync", "bar", ("warp", "sync"), lanes, None, before.line, before.places),
    ]
