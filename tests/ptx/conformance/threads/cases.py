"""Kernels whose threads work together, and all else that is not arithmetic. No result depends on their order."""

import dataclasses

from tests.ptx.conformance.threads import atomics, calls, libraries, memory, warps
from tests.ptx.conformance.threads.kernel import PLAIN

OPTIMISED = [*warps.CASES, *atomics.CASES, *memory.CASES, *calls.CASES, *libraries.CASES]
# With -G nothing is inlined, variables live in local memory, and addresses are generic.
DEBUG = dataclasses.replace(PLAIN, flags=("-G",))
ALSO_UNOPTIMISED = {
    "shuffle_in_groups",
    "votes_under_divergence",
    "barrier_reductions",
    "atomics_under_contention",
    "spin_lock",
    "generic_addresses",
    "dynamic_and_static_shared",
    "local_arrays",
    "structs_by_value",
    "recursion",
    "virtual_calls",
    "switch_table",
}
CASES = OPTIMISED + [
    dataclasses.replace(case, name=f"{case.name}_unoptimised", unit=DEBUG)
    for case in OPTIMISED
    if case.name in ALSO_UNOPTIMISED
]
