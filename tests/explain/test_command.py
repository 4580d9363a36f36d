"""`gpuemu explain`, on failures from each source."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from gpuemu_core.project.targets import source_hash
from gpuemu_core.store.failures import Store, read_snapshot
from tests.ci.forking import fork_workers

EXAMPLES = Path(__file__).parents[2] / "examples"
TRITON = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(x, y, n):
    at = tl.program_id(0) * 16 + tl.arange(0, 16)
    values = tl.load(x + at, at < n)  # </script><img src=x onerror=alert(1)> \x1b[31m
    tl.store(y + at, tl.maximum(values, -0.5), at < n)

def relu(x):
    x = x.contiguous()
    kernel[(triton.cdiv(x.numel(), 16),)](x, y := torch.empty_like(x), x.numel())
    return y
"""
JAX = "import jax.numpy as jnp\ndef relu(x):\n    return jnp.maximum(x, 0).at[..., 8:].set(1)\n"


@pytest.fixture
def fuzzed(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fork_workers(monkeypatch)

    def fuzz(source):
        Path("mine.py").write_text(source)
        status, out, _ = cli("fuzz", "mine.py:relu", "-n", 4, "--dim", "H=20..40", "--jobs", 1, "--json")
        assert status == 1, out
        # With nothing above zero, a mended ReLU could not be told from no kernel at all.
        return next(each["seed"] for each in json.loads(out)["failures"] if each["values"]["x"] != "negative")

    return fuzz


def test_text_page_and_json_and_then_the_fix(cli, fuzzed):
    seed = fuzzed(TRITON)
    stored = Store().paths()
    status, out, _ = cli("explain", seed, "--html", "why.html")
    assert status == 1 and re.search(r"kernel, program \(\d+, 0, 0\) stored output\[.*\] at mine.py:8", out)
    assert "@ worst" in out and "Suspects\n  1. mine.py:8" in out and "\x1b" not in out
    page = Path("why.html").read_text()
    assert "tl.maximum(values, -0.5)" in page and "<img src=x" not in page

    data = json.loads(cli("explain", seed, "--json")[1])
    assert (data["seed"], data["suspects"][0]["line"]["line"]) == (seed, 8) and data["shrunk"][
        "kind"
    ] == "mismatch"
    assert Store().paths() == stored

    Path("mine.py").write_text(TRITON.replace("-0.5", "0.0"))
    status, out, _ = cli("explain", seed)
    assert status == 0 and "now passes" in out and "Suspects" not in out, out


def test_a_failure_that_only_a_gpu_shows(cli, fuzzed):
    seed = fuzzed(TRITON)
    Path("mine.py").write_text(TRITON.replace("-0.5", "0.0"))
    store = Store()
    record = next(each for each in store.listing().records if each.case.seed == int(seed, 16))
    header = replace(
        record.header, device="cuda", device_name="H100", source_hash=source_hash("mine.py:relu")
    )
    store.save(replace(record, header=header), read_snapshot(record))
    status, out, _ = cli("explain", seed, "--html", "why.html")
    assert status == 1 and "@ worst" in out and "Suspects" not in out
    assert "Not known: which line stored it" in out and "stored output from cuda H100" in out
    assert "which line stored it" in Path("why.html").read_text()


def test_a_jax_failure_gets_its_picture_and_its_nearest_pass(cli, fuzzed):
    status, out, _ = cli("explain", fuzzed(JAX))
    assert status == 1 and "@ worst" in out and "Suspects" not in out
    assert "Not known: which line stored it, and from what: jax on the CPU ran it" in out


def test_a_candidates_failure(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLES / "judge", tmp_path, dirs_exist_ok=True))
    seed = json.loads(cli("judge", "problem.py", "one_pass.py", "--json")[1])["seed"]
    status, out, _ = cli("explain", seed)
    assert status == 1 and "makes the first NaN: rsqrt(-" in out
    assert re.search(r"one_pass.py:16  variance = .*\n +parts from the float64 run", out)


def test_bad_input_is_refused_and_no_source_is_overwritten(cli, fuzzed):
    seed = fuzzed(TRITON)
    status, _, error = cli("explain", seed, "--html", "mine.py")
    assert status == 2 and "mine.py exists" in error and Path("mine.py").read_text() == TRITON
    status, _, error = cli("explain", "0x1234")
    assert status == 2 and "no failure with seed" in error
