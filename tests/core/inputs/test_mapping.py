"""Stored seeds must keep their inputs. If this fails, add a mapping version; never rewrite the digests.

`python tests/core/inputs/test_mapping.py` adds digests for ops that have none.
"""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import gpuemu
from gpuemu_core.inputs.plans import case_seed, pack, unpack
from gpuemu_core.ops import all_ops

FILES = {version: Path(__file__).with_name(f"mapping{version}.json") for version in (1, 2)}
PINNED = {version: json.loads(path.read_text()) for version, path in FILES.items()}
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


def digest(op, count, version):
    """Over the seeds that campaign 0 deals, and each one's recipe, strides and bytes."""
    running = hashlib.sha256()
    for index in range(count):
        seed = case_seed(op, 0, index)
        if version == 2:
            seed = pack(replace(unpack(seed), shape_class=("model", "between")[index % 2]))
        assert seed >> 62 == version
        case = gpuemu.Case.from_seed(op, seed)
        strides = [vars(case.layout(name, shape)) for name, shape in case.shapes.items()]
        running.update(json.dumps([case.recipe(), strides], sort_keys=True).encode())
        for value in case.inputs.values():
            running.update(value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode())
    return running.hexdigest()[:32]


def current(name, version):
    own, builtin = {1: (80, 13), 2: (24, 2)}[version]
    return digest(USERS[name], own, version) if name in USERS else digest(all_ops()[name], builtin, version)


@pytest.mark.parametrize("name", [*USERS, *(name for name, op in all_ops().items() if op.builtin)])
def test_seeds_give_the_bytes_that_they_always_gave(name):
    assert [current(name, version) for version in PINNED] == [pinned[name] for pinned in PINNED.values()]


if __name__ == "__main__":
    for version, pinned in PINNED.items():
        digests = {name: pinned.get(name) or current(name, version) for name in [*USERS, *all_ops()]}
        FILES[version].write_text(json.dumps(digests, indent=2) + "\n")
