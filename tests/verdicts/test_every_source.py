"""The same fault gets the same kind, whichever way its case reaches the judge."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis.errors import FailedHealthCheck, Unsatisfiable
from safetensors.torch import load_file, save_file

import gpuemu
from gpuemu_core.fuzz.campaign import Campaign
from gpuemu_core.live.tallies import TALLIES
from gpuemu_core.model.options import Options
from gpuemu_core.store.failures import read_record
from tests.ci.forking import fork_workers
from tests.verdicts import faults

PASS, UNJUDGED = "pass", "unjudged"
# Files hold only the output, so they can show only these.
IN_THE_OUTPUT = {
    "right": PASS,
    "too_large": "mismatch",
    "gives_nan": "non_finite",
    "drops_a_row": "shape",
    "widens": "dtype",
}
OUTCOMES = {
    **IN_THE_OUTPUT,
    "truncates": "mismatch",
    "overwrites_its_input": "input_mutated",
    "leaves_the_last": "unwritten",
    "hides_a_stray_load": "out_of_bounds",
    "hides_a_race": "race",
    "hides_what_cannot_run": UNJUDGED,
}
CASE = gpuemu.Case(faults.OP)
ON_THE_EMULATOR = {"framework": "torch", "device": "emulated"}


def of_verdict(verdict):
    return PASS if verdict.ok else verdict.kind or UNJUDGED


def of_json(result, ok):
    (kind,) = {failure["kind"] for failure in result["failures"]} or {PASS if ok else UNJUDGED}
    return kind


def of_assertion(check):
    try:
        check()
    except gpuemu.ValidationError as error:
        return (error.verdict is not None and error.verdict.kind) or UNJUDGED
    except (FailedHealthCheck, Unsatisfiable):
        return UNJUDGED
    return PASS


def on_the_device():
    return torch.from_numpy(CASE.inputs["x"].astype("float32")).bfloat16().cuda()


def fuzz(kernel):
    result = gpuemu.fuzz(kernel, iterations=2, **ON_THE_EMULATOR)
    return of_json(result.to_json(), result.ok)


def one_case(kernel):
    return of_assertion(lambda: gpuemu.assert_valid(kernel, CASE, **ON_THE_EMULATOR))


def hypothesis(kernel):
    @settings(max_examples=2, phases=[Phase.generate])
    @given(gpuemu.strategies.cases(faults.OP))
    def test(case):
        gpuemu.assert_valid(kernel, case, **ON_THE_EMULATOR)

    return of_assertion(test)


def live(kernel):
    TALLIES.clear()
    fresh = gpuemu.validate(faults.OP, name="live")(kernel.__wrapped__)
    with gpuemu.emulate():
        fresh(on_the_device())
        assert gpuemu.flush(60)
    counts = gpuemu.stats()["live"]
    assert counts.checked + counts.inconclusive == 1
    return counts.last_failure.kind if counts.failed else PASS if counts.passed else UNJUDGED


@pytest.mark.filterwarnings("ignore:gpuemu. the code in this block went on")
@pytest.mark.parametrize("name", OUTCOMES)
@pytest.mark.parametrize("source", [fuzz, one_case, hypothesis, live])
def test_in_this_process(source, name):
    assert source(getattr(faults, name)) == OUTCOMES[name]


@pytest.mark.parametrize("name", IN_THE_OUTPUT)
def test_from_an_output_alone(name, cli, tmp_path):
    kernel, op, folder = getattr(faults, name).__wrapped__, f"{faults.__name__}:OP", tmp_path / "cases"
    assert cli("cases", op, "-n", 2, "--out", folder, "--framework", "torch")[0] == 0
    with gpuemu.emulate():
        x = on_the_device()
        given, output = x.cpu(), kernel(x).cpu()
        for inputs in folder.glob("*/inputs.safetensors"):
            save_file(
                {"y": kernel(load_file(inputs)["x"].cuda()).cpu()}, inputs.with_name("outputs.safetensors")
            )
    status, out, _ = cli("check", folder, "--op", op, "--json")
    assert of_json(json.loads(out), status == 0) == IN_THE_OUTPUT[name]
    assert of_verdict(gpuemu.check(faults.OP, (given,), output)) == IN_THE_OUTPUT[name]


@pytest.fixture
def project(tmp_path, monkeypatch):
    shutil.copy(faults.__file__, tmp_path / "faulty.py")
    (tmp_path / "pyproject.toml").write_text('[tool.gpuemu]\niterations = 2\nframework = "torch"\n')
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")
    monkeypatch.chdir(tmp_path)


def test_in_the_gate_and_then_from_the_store(project, cli, monkeypatch):
    fork_workers(monkeypatch, "torch", "triton")
    kernels = json.loads(cli("ci", "--json")[1])["kernels"]
    assert {each["name"]: of_json(each, each["status"] == "pass") for each in kernels} == OUTCOMES
    records = {
        record.header.kernel: record for record in map(read_record, Path(".gpuemu/failures").iterdir())
    }
    replayed = {
        name: Campaign(getattr(faults, name), None, Options(framework="torch")).replay(str(record.path)).kind
        for name, record in records.items()
    }
    assert replayed == {name: kind for name, kind in OUTCOMES.items() if kind not in (PASS, UNJUDGED)}


def test_as_items_of_pytest(project):
    command = [sys.executable, "-m", "pytest", "--gpuemu-kernels", "--junit-xml", "junit.xml"]
    subprocess.run(command, capture_output=True)
    found = {}
    for item in ElementTree.parse("junit.xml").iter("testcase"):
        kind = re.search(r"^ +\[\w+\] (\w+): ", text := item.findtext("failure", ""), re.MULTILINE)
        found[item.get("name")] = kind[1] if kind else UNJUDGED if "NOT A PASS" in text else text or PASS
    assert found == OUTCOMES
