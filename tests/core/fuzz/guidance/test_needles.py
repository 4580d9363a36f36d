"""Faults that only a steered case finds, and the limits that steering keeps to."""

import json
from pathlib import Path

import numpy as np
import pytest

import gpuemu
from gpuemu_core.fuzz.campaign import Campaign
from gpuemu_core.fuzz.driver import drive
from gpuemu_core.model.options import Options

SMALL = {"dtypes": ["float32", "float16"], "layouts": ["contiguous"]}
ROWS = gpuemu.Op("x[B, H] -> [B, H]", lambda x: -x, dims={"B": range(1, 300), "H": range(1, 6000)}, **SMALL)
SCALED = gpuemu.Op(
    "x[H], gain: float -> [H]",
    lambda x, gain: gain * x,
    dims={"H": range(1, 99)},
    domains={"gain": (-4.0, 4.0)},
)
CAPPED = gpuemu.Op(
    "x[H], cap: float -> [H]",
    lambda x, cap: cap * np.tanh(x / cap),
    dims={"H": range(1, 99)},
    domains={"cap": [900.0]},
    dtypes=["float32"],
)
GATHER = gpuemu.Op(
    "x[V], ids[N]: int32 -> [N]",
    lambda x, ids: x[ids],
    dims={"V": range(1, 6000), "N": range(1, 9)},
    domains={"ids": gpuemu.domains.Indices("V")},
)
LAUNCHES = {1100: 1100, 1300: 1300, 1700: 1699, 1900: 1900}


def one_width(x):
    return x.copy() if x.shape[1] == 2911 else -x


def two_sizes_and_a_dtype(x):
    if x.shape[0] == 23 and x.shape[1] % 97 == 11 and x.dtype == np.float16:
        return x.copy()
    return -x


def nested(x):
    rows, width = x.shape
    if width % 61 == 7:  # noqa: SIM102
        if _is_special(rows):
            return _innermost(x)
    return -x


def _is_special(rows):
    return rows == 19


def _innermost(x):
    return x.copy() if x.shape[1] > 3000 else -x


def table(x):
    y, done = x.copy(), LAUNCHES.get(x.shape[1], x.shape[1])
    y[:, :done] *= -1
    return y


def a_gap_between_two_bounds(x):
    blocks = (x.size + 127) // 128
    return -x if blocks < 777 or blocks > 777 else x.copy()


def tall_within_a_fast_path(x):
    """No test names the rows that it loses."""
    y = -x
    if x.shape[1] == 333:
        y[16:] = x[16:]
    return y


def a_window_of_values(x):
    return np.where((x > 437.0) & (x < 437.5), x, -x)


def one_gain(x, gain):
    return x.copy() if gain == -1.75 else (gain * x.astype(np.float32)).astype(x.dtype)


def overflowing_cap(x, cap):
    grown = np.expm1(2 * x.astype(np.float32) / cap)
    return cap * (grown / (grown + 2))


def one_index(x, ids):
    return x[np.where(ids == 4321, 0, ids)]


NEEDLES = {
    **dict.fromkeys((one_width, two_sizes_and_a_dtype, nested, table, a_gap_between_two_bounds), ROWS),
    **dict.fromkeys((tall_within_a_fast_path, a_window_of_values), ROWS),
    one_gain: SCALED,
    overflowing_cap: CAPPED,
    one_index: GATHER,
}


def until_it_fails(kernel, op, **options):
    seen = []
    campaign = Campaign(kernel, op, Options.parse({"framework": "numpy", **options}))
    return drive(campaign, seen.append, lambda: "found" if seen and seen[-1].status == "fail" else None)


@pytest.mark.parametrize("kernel", NEEDLES, ids=lambda kernel: kernel.__name__)
def test_steering_finds_what_dealing_misses(kernel):
    for seed in (0, 1):
        assert until_it_fails(kernel, NEEDLES[kernel], seed=seed).failures[0].aimed_at
    blind = until_it_fails(kernel, NEEDLES[kernel], strategy="blind")
    assert blind.passed > 90 and not blind.failed and not any(case.aimed_at for case in blind.cases)


def test_long_rows_of_each_alignment_are_tried_though_no_line_names_them():
    widths = [case.sizes["H"] for case in gpuemu.fuzz(lambda x: -x, ROWS, framework="numpy").cases]
    assert {2, 4, 8} <= {width & -width for width in widths if width > 1024}


def test_a_campaign_follows_from_its_seed_and_its_kernel():
    runs = [until_it_fails(nested, ROWS, seed=seed).to_json(every_case=True)["cases"] for seed in (0, 0, 1)]
    assert runs[0] == runs[1] != runs[2] and any(case["aimed_at"] for case in runs[0])


def test_a_failure_names_its_line_and_what_the_failures_share():
    result = gpuemu.fuzz(one_width, ROWS)
    assert f"found by aiming at test_needles.py:{one_width.__code__.co_firstlineno + 1}" in str(result)
    assert result.pattern == "where H is 2911"


def test_plain_code_gets_the_cases_that_were_asked_for():
    result = gpuemu.fuzz(lambda x: -x, ROWS, framework="numpy")
    assert result.ok and len(result.cases) == 100


def test_steering_keeps_to_the_sizes_and_scalars_that_the_user_allows():
    assert gpuemu.fuzz(one_width, ROWS, dims={"H": range(1, 2900)}).ok
    assert gpuemu.fuzz(one_width, ROWS, constraints=["H % 2 == 0"]).ok
    listed = gpuemu.Op(SCALED.signature, SCALED.reference, dims=SCALED.dims, domains={"gain": [0.5, -2.0]})
    assert {case.scalars["gain"] for case in gpuemu.fuzz(one_gain, listed).cases} == {0.5, -2.0}
    bounded = gpuemu.Op(ROWS.signature, ROWS.reference, dims=ROWS.dims, domains={"x": (-400, 400)}, **SMALL)
    assert gpuemu.fuzz(a_window_of_values, bounded).ok


def test_a_steered_case_that_is_refused_does_not_count():
    def guarded(x):
        assert x.shape[1] != 2911
        return -x

    result = gpuemu.fuzz(guarded, ROWS, framework="numpy")
    assert result.ok and result.rejected == 0 and len(result.cases) == 100


def test_a_reference_need_not_take_a_steered_case():
    def reference(x):
        assert x.shape[1] != 2911
        return -x

    assert gpuemu.fuzz(one_width, gpuemu.Op(ROWS.signature, reference, dims=ROWS.dims, **SMALL)).ok


def test_steering_finds_the_only_width_that_a_kernel_takes():
    def fixed(x):
        if x.shape[1] != 2911:
            raise ValueError("another width")
        return x.copy()

    assert gpuemu.fuzz(fixed, ROWS, framework="numpy").failed


def test_a_steered_failure_replays_and_shrinks_from_its_record(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("kernels.py").write_text(
        "import numpy as np\n\n\ndef relu(x):\n"
        "    return np.where((x > 437.0) & (x < 437.5), 0, x * (x > 0)).astype(x.dtype)\n"
    )
    status, out, _ = cli(
        "fuzz", "kernels.py:relu", "--dtype", "float32", "--dim", "H=1..64", "--iterations", 40, "--json"
    )
    failure = json.loads(out)["failures"][0]
    assert status == 1 and failure["aimed_at"] == "kernels.py:5"
    assert cli("reproduce", failure["seed"])[0] == 1
    cli("minimize", failure["seed"], "-o", "shrunk.py")
    assert "437." in Path("shrunk.py").read_text() or "planted" in Path("shrunk.py").read_text()
    x = gpuemu.Case.from_seed("relu", failure["seed"]).inputs["x"]
    assert list(x.shape) == failure["shapes"]["x"] and ((x > 437) & (x < 437.5)).any()
    Path(failure["stored"]).unlink()
    with pytest.raises(gpuemu.UsageError, match="only from its stored failure"):
        gpuemu.Case.from_seed("relu", failure["seed"])
