"""Makes the lanes of a warp keep in step at their stores to global memory.

Triton's code has no branch that parts a warp for long, and counts on a warp's accesses taking effect in order.
The engine runs each thread as far as it can go, so the lanes are made to meet before and after such stores.
"""

from __future__ import annotations

from dataclasses import fields, replace

from gpuemu_ptx.syntax.model import Function, Instruction, Module, Register

_STORES = ("st", "atom", "red")
_LEAVING = ("bra", "brx", "call")


def in_step(module: Module) -> Module:
    return replace(module, functions={name: _in_step(each) for name, each in module.functions.items()})


def _in_step(function: Function) -> Function:
    if function.body is None:
        return function
    labelled, moved = set(function.labels.values()), {}
    body: list[Instruction] = []
    store: Instruction | None = None  # one that has been made since the lanes met
    for index, step in enumerate(function.body):
        if store and index in labelled:
            body, store = body + _meeting(store, len(body)), None
        moved[index] = len(body)
        is_global = step.name in ("ld", *_STORES) and "global" in step.modifiers
        stores = is_global and step.name in _STORES
        is_same_store = store and (store.name, store.places) == (step.name, step.places)
        if not is_same_store and (stores or (store and (is_global or step.name in _LEAVING))):
            body, store = body + _meeting(step, len(body)), step if stores else None
        body.append(step)
    labels = {name: moved.get(index, len(body)) for name, index in function.labels.items()}
    parts = {each.name: getattr(function, each.name) for each in fields(Function)}
    return Function(**{**parts, "body": tuple(body), "labels": labels})


def _meeting(before: Instruction, number: int) -> list[Instruction]:
    lanes = (Register(f"%in_step{number}", "b32"),)
    return [
        Instruction("activemask.b32", "activemask", ("b32",), lanes, None, before.line, before.places),
        Instruction("bar.warp.sync", "bar", ("warp", "sync"), lanes, None, before.line, before.places),
    ]
