"""Campaigns that a time budget ends, on a clock that the kernel moves."""

import types

import numpy as np
import pytest

import gpuemu
from gpuemu_core.fuzz import budget

SIZES = {"B": range(1, 5), "H": range(1, 80)}
TWICE = gpuemu.Op("x[B, H] -> [B, H]", lambda x: 2 * x, dims=SIZES, dtypes=["float32"])


@pytest.fixture
def clock(monkeypatch):
    """Each call of `slow` takes a second."""
    calls = []
    monkeypatch.setattr(budget, "time", types.SimpleNamespace(monotonic=lambda: len(calls)))

    def slow(x):
        calls.append(x.shape)
        return x + x

    return types.SimpleNamespace(calls=calls, slow=slow)


def test_it_uses_its_time_and_says_how_to_run_the_same_cases(clock):
    result = gpuemu.fuzz(clock.slow, TWICE, budget="4m")
    iterations = result.header.options["iterations"]
    assert result.ok and iterations > 100 and 0.9 * 240 < len(clock.calls) < 1.1 * 240
    assert f"--iterations {iterations} runs the same cases" in str(result)
    assert list(result.cases) == list(gpuemu.fuzz(clock.slow, TWICE, iterations).cases)


def test_iterations_end_it_if_they_end_first(clock):
    result = gpuemu.fuzz(clock.slow, TWICE, 12, budget="1h")
    assert result.ok and result.stopped is None and len(result.cases) == 12


@pytest.mark.parametrize("seconds", [0.5, 3, 9])
def test_too_short_a_budget_is_no_pass(clock, seconds):
    result = gpuemu.fuzz(clock.slow, TWICE, budget=seconds)
    assert result.exit_status == 3 and "at least 10 cases must be judged" in str(result)


def test_listed_sizes_still_get_their_turn(clock):
    widths = list(range(3, 60, 2))
    result = gpuemu.fuzz(clock.slow, TWICE, budget=30, dims={"H": widths})
    assert result.header.options["iterations"] < len(widths)
    assert result.ok and {case.sizes["H"] for case in result.cases} == set(widths)


def test_a_wrong_kernel_does_not_fill_the_disk(monkeypatch):
    monkeypatch.setattr(budget, "_ENOUGH_FAILURES", 4)
    result = gpuemu.fuzz(np.negative, TWICE, budget="1h")
    assert 4 <= result.failed < 20 and "4 cases had failed" in result.stopped


@pytest.mark.parametrize(
    ("settings", "flags", "status", "said"),
    [
        ("iterations = 6", ["--budget", "0.001s"], 3, "the budget of 0.001 s ran out"),
        ("iterations = 6\nbudget = '1h'\njobs = 2", [], 0, "/6 (cpu)"),
        ("budget = 'soon'", [], 2, "the budget must be a length of time"),
        ("", ["--jobs", "0"], 2, "jobs must be 'auto' or a whole number"),
    ],
)
def test_flags_and_settings(cli, tmp_path, monkeypatch, settings, flags, status, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyproject.toml").write_text(f"[tool.gpuemu]\ndtypes = 'float32'\n{settings}")
    (tmp_path / "k.py").write_text("import numpy as np\ndef relu(x):\n    return np.maximum(x, 0)")
    found, out, err = cli("fuzz", "k.py:relu", *flags)
    assert found == status and said in out + err
