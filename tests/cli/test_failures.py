import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpuemu_core.store import tensors
from gpuemu_core.store.failures import Store, read_snapshot

SAMPLES = Path(__file__).with_name("format1")
pytestmark = pytest.mark.usefixtures("forked_workers")


@pytest.fixture
def found(cli, project):
    return json.loads(cli("fuzz", "tail", "-n", 20, "--json")[1])["failures"]


def fix(project):
    project.write_text(project.read_text().replace("y[:, 64:] = 0", "pass"))


def test_reproduce_gives_the_same_verdict_then_sees_the_fix(cli, project, found):
    failure = next(each for each in found if each["layouts"])
    status, out, _ = cli("reproduce", int(failure["seed"], 16), "--json")
    again = json.loads(out)
    assert status == 1 and again["reran"] and again["verdict"] == failure["verdict"]
    assert again["layouts"] == failure["layouts"]
    fix(project)
    status, out, _ = cli("reproduce", failure["seed"])
    assert status == 0 and "now passes" in out


def test_without_the_kernel_the_stored_output_is_judged(cli, project, found):
    project.unlink()
    status, out, _ = cli("reproduce", found[0]["seed"], "--json")
    again = json.loads(out)
    assert (status, again["reran"], again["verdict"]["wrong"]) == (1, False, found[0]["verdict"]["wrong"])


def test_a_seed_alone_makes_the_case_again(cli, project, found):
    shutil.rmtree(Store().root)
    status, out, _ = cli("reproduce", found[0]["seed"], "--kernel", "tail", "--json")
    assert status == 1 and json.loads(out)["verdict"] == found[0]["verdict"]


def test_another_kernel_can_be_tried_on_a_failure(cli, project, found):
    assert cli("reproduce", found[0]["seed"], "--kernel", "good")[0] == 0


def test_failures_found_from_python_replay_on_the_command_line(cli, project):
    project.with_name("script.py").write_text(
        "import gpuemu\n"
        "op = gpuemu.Op('x[N] -> [N]', lambda x: 2 * x)\n"
        "thrice = lambda x: 3 * x\n"
        "if __name__ == '__main__':\n"
        "    print(gpuemu.fuzz(thrice, op, iterations=1).failures[0].seed)\n"
    )
    seed = subprocess.check_output([sys.executable, "script.py"], text=True)
    status, out, _ = cli("reproduce", seed, "--json")
    assert status == 1 and json.loads(out)["reran"]


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:5], lambda data: data[:-1] + b"?"]
)
def test_a_damaged_snapshot_is_named_and_harms_no_other(cli, project, found, damage):
    path = Path(found[0]["stored"])
    path.write_bytes(damage(path.read_bytes()))
    status, _, err = cli("reproduce", found[0]["seed"])
    assert status == 2 and path.name in err
    assert len(json.loads(cli("failures", "--json")[1])["failures"]) >= len(found) - 1
    assert cli("reproduce", found[1]["seed"])[0] == 1


def test_a_newer_format_is_refused_by_name(cli, project, found):
    path = Path(found[0]["stored"])
    document = {**json.loads(tensors.read_metadata(path)["gpuemu"]), "format": 2}
    path.write_bytes(tensors.encode({}, {"gpuemu": json.dumps(document)}))
    assert "has format 2" in cli("reproduce", found[0]["seed"])[2]


def test_format_1_still_opens(cli, project):
    (sample,) = SAMPLES.glob("*.safetensors")
    status, out, _ = cli("reproduce", sample, "--json")
    again = json.loads(out)
    assert (status, again["reran"], again["kind"], again["kernel"]) == (1, True, "mismatch", "tail")
    assert (
        again["verdict"]["wrong"]
        == json.loads(tensors.read_metadata(sample)["gpuemu"])["case"]["verdict"]["wrong"]
    )


def test_minimize_writes_a_test_that_fails_until_the_fix(cli, project, found):
    largest = max(found, key=lambda each: each["verdict"]["total"])
    status, out, _ = cli("minimize", largest["seed"], "--json")
    shrunk = json.loads(out)
    assert (status, shrunk["shapes"]["x"], shrunk["layouts"]) == (1, [1, 65], {})
    assert set(shrunk["values"].values()) == {"ones"}
    shutil.rmtree(Store().root)
    command = [sys.executable, shrunk["test_file"]]
    assert "1 of 65 elements wrong" in subprocess.run(command, capture_output=True, text=True).stderr
    fix(project)
    assert subprocess.run(command).returncode == 0
    assert "test_tail" in runpy.run_path(shrunk["test_file"])


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        ("pass", "pass", 0),
        ("raise ValueError('unsupported')", "pass", 3),
        ("pass", "raise ValueError('no')", 1),
    ],
)
def test_only_a_case_that_now_passes_is_fixed(cli, project, found, before, after, status):
    """A kernel may refuse its inputs before it computes; raising afterwards is a crash."""
    mended = project.read_text().replace("y[:, 64:] = 0", after)
    project.write_text(mended.replace("def tail(x, w):", f"def tail(x, w):\n    {before}"))
    assert [cli(command, found[0]["seed"])[0] for command in ("reproduce", "minimize")] == [status, status]


def test_a_stored_output_that_is_right_shows_no_fix(cli, project, found):
    store = Store()
    record = store.listing().records[0]
    arrays = read_snapshot(record)
    store.save(record, {**arrays, "compared.actual": arrays["compared.expected"]})
    project.write_text("1 / 0")
    assert cli("reproduce", record.path)[0] == 3


def test_minimize_overwrites_nothing(cli, project, found):
    assert "exists already" in cli("minimize", found[0]["seed"], "-o", "kernels.py")[2]


def test_another_kernel_inherits_the_failed_ones_op(cli, project):
    project.with_name("other.py").write_text("def fixed(x, w):\n    return x * w\n")
    seed = json.loads(cli("fuzz", "tail", "-n", 8, "--json")[1])["failures"][0]["seed"]
    status, out, _ = cli("reproduce", seed, "--kernel", "other.py:fixed")
    assert status == 0 and "now passes (fixed" in out
