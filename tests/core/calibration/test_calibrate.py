import codecs
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuemu
from gpuemu_core.calibration import fitting
from gpuemu_core.store.calibrations import Envelope, read_calibration, update_calibration

SAMPLE = Path(__file__).parent / "data" / "format-1.toml"
OUT = Path("gpuemu-calibration.toml")
X = np.linspace(-3, 3, 50, dtype=np.float32).reshape(2, 25)
SILU = X / (1 + np.exp(-X))

KERNELS = """
import numpy as np
import gpuemu

op = gpuemu.Op("x[N] -> [N]", lambda x: x / (1 + np.exp(-x)), name="swish", dims={"N": range(40, 300)}, dtypes=["fp32"])

def exact(x):
    print("a kernel's own output")
    return x / (1 + np.exp(-x))

def also_exact(x):
    return x * (1 / (1 + np.exp(-x)))

def rough(x):
    return exact(x) * np.float32(1.0005)

def also_rough(x):
    return also_exact(x) * np.float32(0.9995)

def third_rough(x):
    return also_exact(x) * np.float32(1.0003)

def slightly_off(x):
    return also_exact(x) * np.float32(1 + 1.5e-6)

def wrong(x):
    return x / (1 + np.exp(x))

def refuses(x):
    raise ValueError("unsupported shape")
"""


@pytest.fixture
def calibrate(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pyproject.toml").write_text("")
    Path("kernels.py").write_text(KERNELS)

    def run(controls, *more):
        targets = [f"kernels.py:{name}" for name in controls.split()]
        return cli("calibrate", *targets, "--op", "kernels.py:op", "-n", 26, *more)

    return run


def fuzz(name, **options):
    kernel, op = gpuemu.load(f"kernels.py:{name}"), gpuemu.load("kernels.py:op")
    return gpuemu.fuzz(kernel, op, iterations=13, **options)


def test_approximate_controls_admit_their_like_and_nothing_worse(calibrate, cli):
    status, out, _ = calibrate("rough also_rough", "--json")
    (entry,) = json.loads(out)["tolerances"]
    assert status == 0 and entry["scale"] > 10 and entry["fitted_cases"] >= 40 and entry["fresh_cases"] >= 40
    assert entry["controls"] == ["kernels.py:rough", "kernels.py:also_rough"]
    assert not fuzz("third_rough").ok
    admitted = fuzz("third_rough", calibration=OUT)
    assert admitted.ok and any(str(OUT) in warning for warning in admitted.warnings)
    assert fuzz("wrong", calibration=OUT).failed
    command = ("fuzz", "kernels.py:third_rough", "--op", "kernels.py:op", "-n", 5, "--calibration", OUT)
    assert cli(*command)[0] == 0


def test_exact_controls_sharpen_the_budget(calibrate):
    assert calibrate("exact also_exact")[0] == 0
    assert fuzz("slightly_off").ok
    assert fuzz("slightly_off", calibration=OUT).failed


def test_a_kernel_is_never_judged_by_its_own_errors(calibrate):
    calibrate("rough also_rough")
    result = fuzz("rough", calibration=OUT)
    assert result.failed and any("fitted on this very kernel" in warning for warning in result.warnings)


def test_false_alarms_on_fresh_cases_are_reported(calibrate):
    status, out, _ = calibrate("rough also_rough", "--rule", "absolute", "--quantile", 50, "--margin", 1)
    (entry,) = read_calibration(OUT)
    assert status == 0 and 0 < entry.false_alarms < entry.fresh_cases
    assert f"failed the controls on {entry.false_alarms} of {entry.fresh_cases} fresh cases" in out


@pytest.mark.parametrize(
    ("controls", "more", "status", "phrase"),
    [
        ("exact", (), 2, "too few controls"),
        ("exact exact", (), 2, "too few controls"),
        ("exact also_exact", ("-n", 5), 3, "a fit needs 20"),
        ("exact refuses", (), 3, "from 1 controls"),
        ("exact wrong", (), 1, "kernels.py:wrong is no control"),
        ("exact also_exact", ("--rule", "absolut"), 2, "did you mean 'absolute'"),
        ("exact also_exact", ("--quantile", 0.95), 2, "percentage"),
        ("exact also_exact", ("--out", "pyproject.toml"), 2, "not a calibration file"),
    ],
)
def test_refusals_write_nothing(calibrate, controls, more, status, phrase):
    found, out, err = calibrate(controls, *more)
    assert found == status and phrase in out + err
    assert not OUT.exists() and not Path("pyproject.toml").read_text()


def test_other_entries_survive_and_a_rerun_changes_nothing(calibrate):
    OUT.write_text(SAMPLE.read_text())
    calibrate("exact also_exact")
    first = OUT.read_text()
    calibrate("exact also_exact")
    assert OUT.read_text() == first
    assert [each.op for each in read_calibration(OUT)] == ["silu", "swish"]


def test_the_envelope_is_one_and_a_half_times_the_95th_percentile():
    samples = [fitting.Sample("float32", error, 2 * error, 0) for error in range(101)]
    envelope = fitting.fit("op", samples, fitting.Method())
    assert (envelope.atol, envelope.scale, envelope.replay_scale) == (pytest.approx(142.5, abs=0.5), 285, 1)


def test_format_1_is_used_by_check_and_an_explicit_tolerance_wins():
    off = SILU + np.float32(0.005)
    assert not gpuemu.check("silu", X, off).ok
    assert gpuemu.check("silu", X, off, calibration=SAMPLE).ok
    assert not gpuemu.check("silu", X, off, calibration=SAMPLE, atol=0.001).ok
    other = gpuemu.check("tanh", X, np.tanh(X), calibration=SAMPLE)
    assert other.ok and "no tolerance for tanh" in other.warnings[0]


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "c.toml"
    path.write_bytes(codecs.BOM_UTF8 + SAMPLE.read_bytes().replace(b"\n", b"\r\n"))
    assert read_calibration(path) == read_calibration(SAMPLE)
    path.write_text(SAMPLE.read_text().replace('"silu"', '"SiLU"').replace('"float32"', '"FP32"'))
    assert gpuemu.check("silu", X, SILU + np.float32(0.005), calibration=path).ok


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ("format = 1", "format = 2", "upgrade gpuemu"),
        ("atol = 0.01", "atoll = 0.01", "did you mean 'atol'"),
        ("atol = 0.01", "atol = inf", "finite"),
        ("atol = 0.01", 'atol = "0.01"', "finite number"),
        ("atol = 0.01\n", "", "atol is missing"),
        ("scale = 0.25", "scale = 0", "above 0"),
        ("[[tolerance]]", "[[tolerances]]", "did you mean 'tolerance'"),
        ("x[..., H] ->", "x[B, H] ->", "calibrate again"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, old, new, phrase):
    path = tmp_path / "c.toml"
    path.write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(gpuemu.UsageError, match=phrase):
        gpuemu.check("silu", X, SILU, calibration=path)


@settings(max_examples=30)
@given(st.text(), st.floats(1e-300, 1e300))
def test_any_name_and_number_survive_the_file(tmp_path_factory, name, number):
    path = tmp_path_factory.mktemp("file") / "c.toml"
    envelope = replace(Envelope(name, "float16", "normalised", number, number), controls=(name,))
    update_calibration(path, [envelope])
    assert read_calibration(path) == [envelope]
