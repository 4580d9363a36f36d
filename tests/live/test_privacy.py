"""No element of a live tensor, scaled or not, reaches the log, the store, the counts or the metrics.

A server is sent the store's files as they are.
"""

import contextlib
import logging
import re

import numpy as np
import prometheus_client
import pytest
import torch
import triton
import triton.language as tl

import gpuemu
from gpuemu_core.store.failures import Store

ID, VALUE = 48213, 4242.125
# Their leading digits, wherever the point is; the id as a byte offset, and in hexadecimal; the value doubled.
SECRETS = re.compile(
    r"(?<![0-9a-f])(4\.?8\.?2\.?1|4\.?2\.?4\.?2|4\.24e|8\.?4\.?8\.?4|8\.48e|192852|(0x)?bc55)"
)
IDS, VALUES = np.array([1, ID]), np.array([5, 6, 7, VALUE, 9], "float32")


def drops_one(x):
    return x * (x != x.max())


def raising(x):
    raise ValueError(f"too large: {x.max()}")


def refuses(inputs, output):
    assert not output.any(), f"got {output.max()}"


def one_hot(ids, right=True):
    return (np.arange(50000) == ids[:, None]).astype("float32") * np.array([[1], [right]], "float32")


def numpy_calls():
    validate = gpuemu.validate
    validate(reference=lambda t, ids: t[ids], name="a")(lambda t, ids: t[ids % 8])(np.ones((8, 4), "f4"), IDS)
    validate(reference=lambda x: x, atol=1e-3, rtol=0, name="b")(drops_one)(VALUES)
    validate(reference=lambda x: x, atol=0.5, rtol=0, name="c")(drops_one)(VALUES)
    validate(reference=lambda x: x, name="d")(drops_one)(VALUES)
    validate(reference=raising, name="e")(drops_one)(VALUES)
    validate(reference=lambda x: {}[str(x[3])], name="f")(drops_one)(VALUES)
    validate(gpuemu.Op("x[N] -> [N]", invariants=[refuses]), name="g")(np.copy)(VALUES)
    validate(gpuemu.Op("x[N] -> [N]", invariants=[lambda i, o: raising(o)]), name="h")(np.copy)(VALUES)
    validate(reference=lambda x, top: x / top, name="i")(lambda x, top: x)(VALUES, VALUES.max())
    validate(reference=lambda ids: one_hot(ids), name="j")(lambda ids: one_hot(ids, right=False))(IDS)
    validate("rmsnorm", name="k")(lambda x, eps=0.1: x)(VALUES[None], eps=VALUES[3])
    return 7, 4


def torch_calls():
    validate, x, ids = gpuemu.validate, torch.from_numpy(VALUES), torch.from_numpy(IDS)
    validate(reference=lambda t, ids: t[ids], name="a")(lambda t, ids: t[ids % 8])(torch.ones(8, 4), ids)
    validate(reference=lambda x: x.max(), name="b")(lambda x: x.min().item())(x)
    validate(reference=lambda x, top: x / top, name="c")(lambda x, top: x)(x, x.max())
    validate("rmsnorm", name="d")(lambda x, eps=0.1: x + 0)(x[None], eps=x[3])
    return 3, 1


@triton.jit
def gather(table, ids, out, CHECKED: tl.constexpr):
    at = tl.load(ids + tl.program_id(0))
    if CHECKED:
        tl.device_assert(at < 8, "no such row")
    tl.store(out + tl.program_id(0), tl.load(table + at))


def triton_calls():
    def lookup(table, ids, kernel=gather, checked=False):
        out = table.new_zeros(len(ids))
        with contextlib.suppress(gpuemu.KernelFault):
            kernel[(len(ids),)](table, ids, out, checked, debug=checked)
        return out

    with gpuemu.emulate():
        table, ids = torch.ones(8).cuda(), torch.from_numpy(IDS).cuda()
        checked = gpuemu.validate(reference=lambda table, ids: table[ids], name="a")(lookup)
        checked(table, ids), checked(table, ids, checked=True)
        checked(table.new_ones(50000)[:8], ids)
        lookup(table, ids, gpuemu.validate(name="b")(triton.jit(gather.fn)))
        unwritten = gpuemu.validate(reference=lambda ids: ids * 1.0, name="c")
        unwritten(lambda ids: lookup(torch.empty(50000, device="cuda"), ids))(ids)
    return 4, 1


@pytest.mark.filterwarnings("ignore:gpuemu")
@pytest.mark.parametrize("calls", [numpy_calls, torch_calls, triton_calls])
def test_no_element_is_told(calls, caplog):
    with caplog.at_level(logging.DEBUG, "gpuemu"):
        failed, unchecked = calls()
        assert gpuemu.flush(120)
    stats = gpuemu.stats().values()
    assert sum(each.failed for each in stats) == failed == len(Store().paths()), stats
    assert sum(each.calls - each.checked for each in stats) == unchecked, stats
    assert not any(each.last_failure is not None and each.last_failure.score for each in stats)
    metrics = re.findall(r"^gpuemu.*}", prometheus_client.generate_latest().decode(), re.M)
    stored = [path.read_bytes().decode("latin-1") for path in Store().paths()]
    for text in (
        caplog.text,
        *(repr((each.last_failure, each.skipped)) for each in stats),
        *metrics,
        *stored,
    ):
        # Seeds, hashes and times have digits of their own.
        text = re.sub(r"0x\w{12,}|\w{40,}|\d{4}-\d\d-\d\dT[\d:.]+|pytest-\d+|\d{10}\.\d+", "", text)
        assert not SECRETS.search(text), text


def test_what_the_source_says_is_still_told(caplog):
    gpuemu.validate(reference=raising)(drops_one)(VALUES)
    gpuemu.validate(reference=lambda x: x, name="wrong")(drops_one)(VALUES)
    assert gpuemu.flush(120)
    assert re.search(r"ValueError at test_privacy.py:\d+: too large", caplog.text)
    assert "1 of 5 elements wrong, at output[3]" in caplog.text
