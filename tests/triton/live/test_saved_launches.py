"""A launch that failed live is made again from its record."""

import contextlib
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import gpuemu
from gpuemu_core.rerun.worker import handle
from gpuemu_core.store.failures import Store
from tests.live.conftest import fresh_counts  # noqa: F401

KERNEL = """
import gpuemu, triton, triton.language as tl

@gpuemu.validate{against}
@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, {value}, at < n)
"""
RIGHT = "2 * tl.load(x + at, at < n)"


@pytest.mark.parametrize(
    ("against", "value", "kind"),
    [
        ("", "2 * tl.load(x + at)", "out_of_bounds"),
        ("(reference=lambda x: 2 * x)", "3 * tl.load(x + at, at < n)", "mismatch"),
    ],
)
def test_a_launch_replays_on_a_view_and_shows_its_fix(tmp_path, monkeypatch, against, value, kind):
    def load(value):
        Path("launched.py").write_text(KERNEL.format(against=against, value=value))
        sys.modules.pop("launched", None)
        return gpuemu.load("launched.py:double")

    def again():
        with mock.patch.dict(os.environ):
            return handle({"path": str(record.path), "device": None, "attempts": None}, id)["case"]

    monkeypatch.chdir(tmp_path)
    Path("pyproject.toml").write_text("")
    kernel = load(value)
    with gpuemu.emulate(engine="ttir"), contextlib.suppress(gpuemu.KernelFault):
        x = torch.randn(2, 100, device="cuda")
        kernel[lambda config: (128 // config["BLOCK"],)](x[1], torch.empty_like(x[1]), 100, BLOCK=64)
    assert gpuemu.flush(60)
    (record,) = Store().listing().records
    assert record.case.kind == again()["kind"] == kind
    load(RIGHT)
    assert again()["status"] == "pass"
    load(f"{RIGHT}, at < n); breakpoint(); tl.store(out + at, {RIGHT}")
    assert again()["status"] == "inconclusive"
