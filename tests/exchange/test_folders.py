import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from gpuemu_core.base import dtypes
from gpuemu_core.exchange import folder, tasks
from gpuemu_core.exchange.external_op import prepare
from gpuemu_core.model.options import Options
from gpuemu_core.ops import all_ops
from gpuemu_core.oracle.references import forward_problem
from gpuemu_core.store import tensors
from gpuemu_core.store.failures import Store
from tests.exchange.programs import answer, checked, facts, places, run_cpp, softmax

SAMPLE = Path(__file__).parent / "data" / "format-1"
OWN_OPS = """
import pathlib
import numpy as np
import gpuemu

pathlib.Path("imported").touch()
axpy = gpuemu.Op("x[N], y[N], a: float -> y, top[]", lambda x, y, a: (a * x + y, np.max(x)), name="axpy")
double = gpuemu.Op("x[N], out[N] -> out", lambda x: 2 * x, name="double")
softmax = gpuemu.Op("x[..., H], *, axis: int = -1 -> [..., H]", lambda x, axis: -x, name="softmax")
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def answered(cli):
    assert cli("cases", "softmax", "-n", 6, "--dim", "H=2..40")[0] == 0
    answer("cases", softmax)
    return places("cases")


def test_a_cpp_tail_bug_is_caught_and_its_fix_passes(cli):
    assert cli("cases", "rmsnorm", "--dtype", "float32", "-n", 20)[0] == 0
    run_cpp("cases")
    status, result = checked(cli, "cases", "--kernel", "rmsnorm.cpp")
    assert (status, result["device"]) == (1, "external")
    assert all(failure["sizes"]["H"] % 8 for failure in result["failures"])
    seed = result["failures"][0]["seed"]
    status, out, _ = cli("reproduce", seed)
    assert status == 1 and result["failures"][0]["message"] in out and "judged again" in out
    run_cpp("cases", "--fixed")
    status, result = checked(cli, "cases")
    assert (status, result["passed"]) == (0, 20)


def test_a_refused_dtype_is_counted_and_alone_is_no_pass(cli):
    cli("cases", "rmsnorm", "-n", 9, "--dim", "H=8..64")
    run_cpp("cases", "--fixed")
    status, result = checked(cli, "cases")
    assert (status, result["passed"], result["rejected"]) == (0, 3, 6)
    cli("cases", "rmsnorm", "-n", 4, "--dtype", "bf16", "-o", "halves")
    run_cpp("halves")
    assert checked(cli, "halves")[0] == 3


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda path: path.unlink(), "no output"),
        (lambda path: shutil.rmtree(path.parent), "no output"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:-3]), "truncated"),
        (lambda path: path.write_bytes(tensors.encode({})), "no output"),
        (lambda path: shutil.copy(path.with_stem("inputs"), path), "has no output 'output'; it holds 'x'"),
        (lambda path: shutil.copy(path, path.with_stem("inputs")), "inputs in"),
        (lambda path: np.save(path.with_suffix(".npy"), np.zeros(3)), "remove what is stale"),
    ],
)
def test_one_missing_or_unusable_output_is_never_a_pass(cli, answered, spoil, reason):
    spoil(answered[-1] / "outputs.safetensors")
    status, result = checked(cli, "cases")
    assert (status, result["ok"], result["passed"], result["missing"]) == (3, False, 5, 1)
    assert reason in next(iter(result["unjudged"]["inconclusive"]))


def test_a_refusal_cannot_hide_a_wrong_output(cli, answered):
    answer("cases", lambda x: x)
    for place in answered:
        (place / "rejected.txt").write_text("no")
    assert checked(cli, "cases")[1]["failed"] == 6


@pytest.mark.parametrize(
    ("function", "kind"),
    [(lambda x: softmax(x)[..., 1:], "shape"), (lambda x: softmax(x.astype(np.float64)) + 1e-11, "dtype")],
)
def test_faults_of_form_are_failures_that_reproduce(cli, answered, function, kind):
    answer("cases", function)
    status, result = checked(cli, "cases")
    assert status == 1 and {failure["kind"] for failure in result["failures"]} == {kind}
    status, out, _ = cli("reproduce", result["failures"][0]["seed"], "--json")
    assert (status, json.loads(out)["kind"]) == (1, kind)


@pytest.mark.parametrize("encoding", ["npy", "bin"])
def test_other_formats_hold_the_same_cases(cli, answered, encoding):
    cli("cases", "softmax", "-n", 6, "--dim", "H=2..40", "--format", encoding, "-o", "other")
    for place, twin in zip(places("other"), answered, strict=True):
        told, path = facts(place), place / "inputs" / f"x.{encoding}"
        raw = np.load(path).tobytes() if encoding == "npy" else path.read_bytes()
        x = np.frombuffer(raw, dtypes.to_numpy(told["dtype.x"])).reshape(json.loads(f"[{told['shape.x']}]"))
        assert x.tobytes() == tensors.read_arrays(twin / "inputs.safetensors")["x"].tobytes()
        target = place / "outputs" / f"output.{encoding}"
        np.save(target, softmax(x)) if encoding == "npy" else target.write_bytes(softmax(x).tobytes())
    status, result = checked(cli, "other")
    assert (status, result["passed"]) == (0, 6)


@pytest.mark.parametrize("name", [name for name, op in all_ops().items() if op.reference])
def test_every_builtin_passes_its_own_rounded_reference(name, tmp_path):
    external = prepare(all_ops()[name], Options(iterations=3, strategy="regular,uniform"))
    written = folder.write_cases(external, tmp_path / "cases")
    for place, task in zip(places("cases"), written, strict=True):
        results = forward_problem(
            external.op, tasks.case_of(external, task.seed).inputs, external.adapter
        ).results
        slots = task.outputs.items()
        assert [slot.shape for _, slot in slots] == [result.shape for result in results]
        outputs = {n: dtypes.round_to(r, slot.dtype) for (n, slot), r in zip(slots, results, strict=True)}
        (place / "outputs.safetensors").write_bytes(tensors.encode(outputs))
    manifest = folder.read_manifest(tmp_path / "cases")
    external = folder.op_for(manifest, None, Options())
    result = folder.check_cases(external, tmp_path / "cases", manifest, external.header())
    assert result.passed and not result.failed and not result.missing, result


def test_sizes_optional_arrays_and_scalars_can_be_chosen(cli):
    cli("cases", "rmsnorm", "-n", 12, "--dim", "H=32..128:32", "--without", "w", "--vary", "eps")
    told = [facts(place) for place in places("cases")]
    assert {each["inputs"] for each in told} == {"x"}
    assert {each["size.H"] for each in told} <= {"32", "64", "96", "128"}
    assert len({each["scalar.eps"] for each in told}) > 1


def test_another_convention_is_named_and_can_be_checked(cli):
    cli("cases", "gelu", "-n", 6, "--dtype", "float32", "--strategy", "uniform", "--dim", "H=32")
    answer("cases", lambda x: x / 2 * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3))))
    status, out, _ = cli("check", "cases")
    assert status == 1 and "gelu(approximate='tanh')" in out
    assert cli("check", "cases", "--op", "gelu(approximate='tanh')")[0] == 0


def test_an_own_op_with_scalars_and_several_outputs(cli):
    Path("ops_a.py").write_text(OWN_OPS)
    assert "--op ops_a.py:axpy" in cli("cases", "ops_a.py:axpy", "-n", 5, "--dtype", "fp32")[1]
    for place in places("cases"):
        given, a = tensors.read_arrays(place / "inputs.safetensors"), float(facts(place)["scalar.a"])
        np.savez(place / "outputs.npz", top=given["x"].max(), y=a * given["x"] + given["y"])
    assert checked(cli, "cases", "--op", "ops_a.py:axpy")[1]["passed"] == 5


def test_an_out_buffer_shows_what_was_never_written(cli):
    Path("ops_b.py").write_text(OWN_OPS)
    cli("cases", "ops_b.py:double", "-n", 3, "--dim", "N=9", "--strategy", "uniform")
    answer("cases", lambda x, out: {"out": np.concatenate([x[:8] + x[:8], out[8:]])})
    result = checked(cli, "cases", "--op", "ops_b.py:double")[1]
    assert [failure["kind"] for failure in result["failures"]] == ["unwritten"] * 3
    assert cli("reproduce", result["failures"][0]["seed"])[0] == 1


@pytest.mark.parametrize("named", ["ops_c.py:softmax", "ops_c:softmax", "softmax"])
def test_a_folder_cannot_choose_code_or_borrow_a_builtin(cli, answered, named):
    Path("ops_c.py").write_text(OWN_OPS)
    manifest = json.loads(Path("cases/cases.json").read_text())
    Path("cases/cases.json").write_text(json.dumps({**manifest, "op": named, "registered": ":" in named}))
    status, _, err = cli("check", "cases")
    assert status == 2 and "--op file.py:op" in err and not Path("imported").exists()


def test_an_edited_scalar_is_noticed(cli):
    shutil.copytree(SAMPLE, "cases")
    path = Path("cases/cases.json")
    path.write_text(path.read_text().replace("1e-06", "NaN", 1))
    status, result = checked(cli, "cases")
    assert (status, result["missing"]) == (3, 1)


def test_a_folder_cannot_loosen_the_tolerance(cli, answered):
    answer("cases", lambda x: softmax(x) + softmax(x))
    manifest = json.loads(Path("cases/cases.json").read_text())
    manifest["options"]["rtol"] = 5
    Path("cases/cases.json").write_text(json.dumps(manifest))
    assert cli("check", "cases")[0] == 1


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda text: text[:200], "damaged"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "upgrade"),
        (lambda text: json.dumps({**json.loads(text), "cases": []}), "0 of its 6 cases"),
    ],
)
def test_a_bad_manifest_is_refused(cli, answered, edit, problem):
    path = Path("cases/cases.json")
    path.write_text(edit(path.read_text()))
    status, _, err = cli("check", "cases")
    assert status == 2 and problem in err


def test_a_kernels_name_stays_text(cli, answered, tmp_path):
    name = "../../up\x1b[2J\n'; touch x"
    answer("cases", lambda x: x)
    result = checked(cli, "cases", "--kernel", name)[1]
    assert result["kernel"] == name
    assert {Path(failure["stored"]).parent for failure in result["failures"]} == {Store().folder}
    assert "\x1b" not in cli("failures")[1]


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["cases", "softmax"], "not empty"),
        (["cases", "sofmax", "-o", "new"], "did you mean 'softmax'"),
        (["cases", "softmax", "-o", "new", "--format", "npz"], "did you mean 'npy'"),
        (["cases", "softmax", "-o", "new", "--dim", "H=1..9,12"], "cannot read the sizes"),
        (["cases", "softmax", "-o", "new", "--dim", "N=4"], "unknown dimension"),
        (["cases", "softmax", "-o", "new", "--without", "x"], "unknown optional array"),
        (["cases", "softmax", "-o", "cases/cases.json"], "cannot write"),
        (["check", "nowhere"], "not a folder"),
        (["check", "cases", "--op", "matmul"], "these cases are for"),
        (["check"], "give either"),
    ],
)
def test_bad_usage_names_its_cause(cli, answered, arguments, problem):
    status, _, err = cli(*arguments)
    assert status == 2 and problem in err and not Path("new").exists()


def test_a_folder_of_format_1_is_still_judged(cli):
    status, result = checked(cli, SAMPLE)
    assert (status, result["passed"], result["failed"]) == (1, 1, 1)
