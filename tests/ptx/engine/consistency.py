"""Walks a trace back from its stores, and checks that each step follows from its inputs."""

import operator
from collections import Counter

import numpy as np

from gpuemu_core.causes.memory import Memories

LANE = np.zeros(1, np.int64)
TESTS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
ARITHMETIC = {
    ("+", 2): operator.add,
    ("sum", 2): operator.add,
    ("-", 2): operator.sub,
    ("-", 1): operator.neg,
    ("*", 2): operator.mul,
    ("fma", 3): lambda a, b, c: a * b + c,
    ("sum", 3): lambda a, b, c: a * b + c,
    ("max", 2): max,
    ("min", 2): min,
    ("cast", 1): lambda a: a,
    ("exp", 1): np.exp,
    ("exp2", 1): lambda a: 2.0**a,
}
LOGIC = {"&": all, "|": any, "~": lambda values: not values[0]}
ROUNDING = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-6, "float64": 1e-14}


def inputs(step, role="value"):
    return [each.step for each in step.inputs(np.arange(np.prod(step.shape, dtype=int))) if each.role == role]


def writers(memories, load):
    access = load.access
    if access is None or load.instruction.action != "load" or not access.active[0]:
        return []
    return [each.step for each in memories.writers(access.memory, access.offsets, access.size, load.time)]


def stores_to(trace, memory):
    memories = Memories(trace)
    table = memories.accesses(memory)
    return [memories.step(time) for time in table.times[table.writes]]


def chain(trace, starts, roles=("value", "address", "condition")):
    """All that these steps come from, through memory too."""
    memories, found = Memories(trace), dict.fromkeys(starts)
    waiting = list(found)
    for step in waiting:
        for earlier in [*(each for role in roles for each in inputs(step, role)), *writers(memories, step)]:
            assert earlier.time < step.time
            if earlier not in found:
                found[earlier] = None
                waiting.append(earlier)
    return waiting


def check(trace, starts):
    """Gives how many steps of each action were checked."""
    memories, checked, steps = Memories(trace), Counter(), chain(trace, starts)
    assert len({step.time for step in steps}) == len(steps)
    for step in (each for each in steps if each.values is not None and each.thread is not None):
        sources = writers(memories, step) if step.instruction.action == "load" else inputs(step)
        if sources and all(each.values is not None for each in sources):
            holds = _holds(step, sources)
            assert holds is not False, [(each.instruction, each.values) for each in (step, *sources)]
            checked[step.instruction.action] += bool(holds)
    return +checked


def _holds(step, sources):
    """None if this cannot tell."""
    action, word, dtype = step.instruction.action, step.instruction.word, step.instruction.dtype
    if step.shape:
        return step.values.tobytes() == b"".join(each.values.tobytes() for each in sources)
    if action in ("move", "select", "load", "store"):
        is_alike = len(sources) == 1 and sources[0].values.nbytes == step.values.nbytes
        return step.values.tobytes() == sources[0].values.tobytes() if is_alike else None
    if action == "product":
        a, b, c = (each.values.astype(np.float64) for each in sources)
        with np.errstate(all="ignore"):
            return _is_close(step, a @ b + c[0], np.abs(a) @ np.abs(b) + abs(c[0]), 1e-3)
    values = [each.values[0].item() for each in sources]
    if action == "compare":
        is_unsigned = min(values) < 0 and "int" in sources[0].instruction.dtype
        return None if is_unsigned else bool(TESTS[word](*values) == step.values[0])
    if dtype == "bool":
        return bool(LOGIC[word](values) == step.values[0]) if word in LOGIC else None
    if (formula := ARITHMETIC.get((word, len(values)))) is None:
        return None
    if "int" in dtype:
        is_plain = all(
            isinstance(each, int) and 0 <= each < (2**7 if word == "cast" else 2**31) for each in values
        )
        return (formula(*values) - step.values[0].item()) % 256**step.values.nbytes == 0 if is_plain else None
    values = [np.float64(each) for each in values]
    with np.errstate(all="ignore"):
        return _is_close(
            step, formula(*values), max(abs(formula(*map(abs, values))), sum(map(abs, values[-2:])))
        )


def _is_close(step, wanted, scale, least=0):
    if not (np.isfinite(wanted) and np.isfinite(got := float(step.values[0]))):
        return None
    return bool(abs(got - wanted) <= max(least, ROUNDING.get(step.instruction.dtype, 1e-3)) * scale + 1e-7)
