"""A suite's record: a line for each kernel, with its name, its fingerprint and what the GPU gave.

That is a digest of each part of an exact result, or the bytes of an approximate one in base64.
"""

import base64
import functools
import hashlib

import numpy as np

from tests.ptx.conformance.harness import FOLDER

_SLICES = 4  # for a kernel that does not name its parts
_FLOATS = {
    "f16": (10, -14),
    "bf16": (7, -126),
    "f32": (23, -126),
    "f64": (52, -1022),
}  # mantissa, least exponent


def path_of(suite):
    return FOLDER / suite / "record.txt"


def line_of(case, output):
    found = [base64.b64encode(output.tobytes()).decode()] if case.bound else _digests(case, output)
    return " ".join([case.name, case.fingerprint(), *found])


@functools.cache
def read(suite):
    lines = [line.split() for line in path_of(suite).read_text().splitlines() if not line.startswith("#")]
    return {name: rest for name, *rest in lines}


def differences(case, output, recorded):
    """Sentences on where `output` is not what the GPU gave."""
    fingerprint, *found = recorded
    if fingerprint != case.fingerprint():
        return ["the kernel or its input has changed since it was recorded"]
    if case.bound:
        return _beyond_bound(case, output, np.frombuffer(base64.b64decode(found[0]), output.dtype))
    names = case.parts or [f"quarter {index + 1} of the output" for index in range(_SLICES)]
    pairs = zip(names, _digests(case, output), found, strict=True)
    return [f"{name} differs" for name, ours, theirs in pairs if ours != theirs]


def _digests(case, output):
    parts = np.array_split(output, len(case.parts) or _SLICES)
    return [hashlib.sha256(part.tobytes()).hexdigest()[:8] for part in parts]


def _values(output, type):
    return ((output.astype(np.uint32) << 16).view(np.float32) if type == "bf16" else output).astype(
        np.float64
    )


def _beyond_bound(case, output, expected):
    bound, (mantissa, least) = case.bound, _FLOATS[case.out_type]
    with np.errstate(all="ignore"):
        ours, theirs = _values(output, case.out_type), _values(expected, case.out_type)
        exponent = np.frexp(np.maximum(abs(theirs), 2.0**least))[1] - 1
        ulps = np.ldexp(float(bound.ulps), exponent - mantissa)
        allowed = np.maximum(np.maximum(ulps, bound.relative * abs(theirs)), bound.absolute)
        near = np.isfinite(theirs) & (abs(ours - theirs) <= allowed)
    wrong = np.flatnonzero(~(near | (ours == theirs) | np.isnan(ours) & np.isnan(theirs)))
    return [f"out[{index}] is {ours[index]}, and the GPU gave {theirs[index]}" for index in wrong]
