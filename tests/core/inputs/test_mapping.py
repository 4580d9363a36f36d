"""Stored seeds must keep their inputs. If this fails, add a mapping version; never rewrite the digests.

`python tests/core/inputs/test_mapping.py` adds digests for ops that have none.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

import gpuemu
from gpuemu_core.inputs.plans import case_seed
from gpuemu_core.ops import all_ops

FILE = Path(__file__).with_name("mapping1.json")
PINNED = json.loads(FILE.read_text())
USERS = {
    "a user's rows": gpuemu.Op("x[B, H], w[H], gain: float -> [B, H]", abs),
    "a user's heads": gpuemu.Op(
        "q[..., Hq, D], k[..., Hkv, D], ids[Hq]: int32, keep[D]: bool -> [..., Hq, D]",
        abs,
        dims={"D": range(8, 200, 8)},
        constraints=["Hq % Hkv == 0"],
        domains={"k": (0.5, 4)},
        dtypes=["bf16", "fp8", "int8"],
    ),
}


def digest(op, count):
    """Over the seeds that campaign 0 deals, and each one's recipe, strides and bytes."""
    running = hashlib.sha256()
    for index in range(count):
        case = gpuemu.Case.from_seed(op, case_seed(op, 0, index))
        strides = [vars(case.layout(name, shape)) for name, shape in case.shapes.items()]
        running.update(json.dumps([case.recipe(), strides], sort_keys=True).encode())
        for value in case.inputs.values():
            running.update(value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode())
    return running.hexdigest()[:32]


def current(name):
    return digest(USERS[name], 80) if name in USERS else digest(all_ops()[name], 13)


@pytest.mark.parametrize("name", [*USERS, *(name for name, op in all_ops().items() if op.builtin)])
def test_seeds_give_the_bytes_that_they_always_gave(name):
    assert current(name) == PINNED[name]


if __name__ == "__main__":
    digests = {name: PINNED.get(name) or current(name) for name in [*USERS, *all_ops()]}
    FILE.write_text(json.dumps(digests, indent=2) + "\n")
