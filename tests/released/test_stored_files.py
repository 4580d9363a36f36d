"""Each folder here is a project as one release left it, made by that release's own commands:

gpuemu ci --output run.json --report report.html --sign vendor.key
gpuemu calibrate kernels.py:negate kernels.py:subtracts -n 20
gpuemu cases kernels.py:NEGATE -n 3

Lint baselines, live records and NUMA runs are in the data folders of their own tests.
"""

import gzip
import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

WRONG = "kernels.py:skips_the_ninth"


@pytest.fixture(autouse=True, params=["ee787ff"])
def project(request, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name(request.param), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    Path("store").rename(".gpuemu")
    Path("settings.toml").rename("pyproject.toml")


def failing_seeds(run):
    return {failure["seed"] for kernel in run["kernels"] for failure in kernel["failures"]}


def test_failures_are_listed_and_replay_until_they_are_fixed(cli):
    seeds = [path.name.partition("-")[0] for path in Path(".gpuemu/failures").iterdir()]
    listed = cli("failures")[1]
    assert len(seeds) == 2 and all(seed in listed for seed in seeds)
    assert [cli("reproduce", seed)[0] for seed in seeds] == [1, 1]
    assert cli("reproduce", seeds[0], "--kernel", "kernels.py:negate")[0] == 0


def test_a_seed_makes_the_same_case(cli):
    shutil.rmtree(".gpuemu")
    (then,) = [k["failures"] for k in json.loads(Path("run.json").read_text())["kernels"] if k["failures"]]
    for failure in then:
        now = json.loads(cli("reproduce", failure["seed"], "--kernel", WRONG, "--json")[1])
        assert "not in the store" in now["note"] and now["message"] == failure["message"]


def test_a_run_merges_into_a_new_report(cli):
    status, out, _ = cli("merge", "run.json", "--json", "--report", "new.html")
    then = json.loads(Path("run.json").read_text())
    assert status == 1 and failing_seeds(json.loads(out)) == failing_seeds(then)
    assert "skips_the_ninth" in Path("new.html").read_text()


def test_a_signed_report_verifies(cli):
    Path("report.html").write_bytes(gzip.decompress(Path("report.html.gz").read_bytes()))
    assert cli("verify", "report.html", "--key", "vendor.key.pub")[0] == 0
    assert cli("verify", "report.html", "--key", "vendor.key.pub", "--require-pass")[0] == 1


def test_a_calibration_applies(cli):
    status, out, _ = cli("fuzz", WRONG, "--calibration", "gpuemu-calibration.toml")
    assert status == 1 and "gpuemu-calibration.toml" in out


@pytest.mark.parametrize(("sign", "status"), [(-1, 0), (1, 1)])
def test_a_case_folder_is_judged(cli, sign, status):
    for inputs in Path("cases").glob("*/inputs.safetensors"):
        save_file({"output": sign * load_file(inputs)["x"]}, inputs.with_name("outputs.safetensors"))
    assert cli("check", "cases", "--op", "kernels.py:NEGATE")[0] == status
