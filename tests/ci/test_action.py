"""The GitHub Action: actionlint on its text, and its steps run as a runner would run them."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from gpuemu_core.ci import scaffold
from tests.ci.runner import ACTION, STEPS, Job
from tests.ci.support import GOOD, REPOSITORY, TAIL

# The first major version of each whose action.yml says node24. GitHub has removed Node 20 from its runners.
ON_NODE_24 = {"checkout": 5, "setup-python": 6, "upload-artifact": 6, "download-artifact": 7}
# It looks for the key wherever this user can, and leaves a daemon to go on looking.
SPY = """
if count("spy") == 1:
    import subprocess
    ancestors, pid = [], os.getpid()
    while pid != int(os.environ["TEST_PID"]):
        ancestors.append(Path(f"/proc/{pid}/environ"))
        pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    files = [*ancestors, *filter(Path.is_file, Path(os.environ["RUNNER_TEMP"]).rglob("*"))]
    Path("seen").write_bytes(b"".join(path.read_bytes() for path in files))
    Path("variables").write_text(" ".join(os.environ))
    subprocess.run("setsid sleep 600 >/dev/null 2>&1 & echo $! >daemon", shell=True)
return x + x
"""


@pytest.fixture
def job(tmp_path):
    return lambda installs=False, **inputs: Job(tmp_path / "artifacts", installs=installs).run(**inputs)


@pytest.fixture
def key(cli, tmp_path):
    cli("keygen", tmp_path / "key")
    return (tmp_path / "key").read_text()


def test_actionlint_accepts_the_action_the_examples_and_what_init_writes(project, cli):
    (project.root / ".git").mkdir()
    project.write(".github/actions/gpuemu/action.yml", (REPOSITORY / "action.yml").read_text())
    cli("init")
    for example in (REPOSITORY / "examples/ci").glob("github*.yml"):
        shutil.copy(example, ".github/workflows")
    # actionlint reads only the inputs of a composite action, so its steps are shown to it as a workflow.
    call = {"inputs": {name: {"type": "string"} for name in ACTION["inputs"]}}
    outputs = {name: spec["value"] for name, spec in ACTION["outputs"].items()}
    job = {"runs-on": "ubuntu-latest", "steps": STEPS, "outputs": outputs}
    project.write(
        ".github/workflows/steps.yml", yaml.safe_dump({"on": {"workflow_call": call}, "jobs": {"a": job}})
    )
    done = subprocess.run(["actionlint"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    with open(".github/workflows/github.yml", "a") as file:
        file.write("        with: { no-such-input: 1 }\n")
    assert "no-such-input" in subprocess.run(["actionlint"], capture_output=True, text=True).stdout


def test_inputs_reach_the_shell_only_through_the_environment():
    scripts = [step["run"] for step in STEPS if "run" in step]
    assert len(scripts) == 3 and not any("${{" in script or "INPUT_" in script for script in scripts)


def test_every_action_that_we_name_runs_on_a_supported_node():
    files = [REPOSITORY / "action.yml", *REPOSITORY.glob("examples/ci/*"), Path(scaffold.__file__)]
    used = re.findall(r"uses: actions/([\w-]+)@v(\d+)", "".join(path.read_text() for path in files))
    assert {name for name, _ in used} == ON_NODE_24.keys()
    assert all(int(major) >= ON_NODE_24[name] for name, major in used)


def test_no_kernel_meets_the_key(project, cli, job, key, tmp_path, monkeypatch):
    project.kernels(spy=SPY)
    project.write(
        "site/sitecustomize.py", "import os; assert 'INPUT_SIGNING_KEY' not in os.environ, 'exposed'"
    )
    monkeypatch.setenv("PYTHONPATH", str(project.root / "site"))
    monkeypatch.setenv("TEST_PID", str(os.getpid()))
    done = job(signing_key=key)
    assert (done.status, done.outputs["status"]) == (0, "pass") and "exposed" not in done.log, done.log
    assert b"RUNNER_TEMP" in (seen := Path("seen").read_bytes()) and b"PRIVATE KEY" not in seen
    assert not {"GITHUB_ENV", "GITHUB_OUTPUT"} & set(Path("variables").read_text().split())
    assert not Path("/proc", Path("daemon").read_text().strip()).exists()
    report = tmp_path / "artifacts/gpuemu/report.html"
    assert cli("verify", report, "--key", tmp_path / "key.pub", "--require-pass")[0] == 0


def test_signing_loads_no_plugin(project, job, tmp_path, key):
    project.kernels(good=GOOD)
    folder = job(args="--output mine.json").outputs["folder"]
    assert Path("mine.json").read_bytes() == Path(folder, "result.json").read_bytes()
    script = (
        f"import runpy; assert runpy.run_path({str(REPOSITORY / 'action/main.py')!r})['sign']() == 0\n"
        "from gpuemu_core.plugin.hooks import manager; assert not manager.cache_info().currsize"
    )
    given = {
        "INPUT_SIGNING_KEY": key,
        "INPUT_FOLDER": folder,
        "GITHUB_OUTPUT": os.devnull,
        "RUNNER_TEMP": tmp_path,
    }
    subprocess.run([sys.executable, "-c", script], env={**os.environ, **given}, check=True)
    assert "<!-- dsse" in Path(folder, "report.html").read_text()


def test_a_bad_key_fails_the_job_and_keeps_the_result(project, job, tmp_path):
    project.kernels(good=GOOD)
    done = job(signing_key="not a key")
    assert (done.status, done.outputs["status"]) == (2, "error") and "the report is not signed" in done.log
    assert (tmp_path / "artifacts/gpuemu/result.json").exists()


def test_shards_and_a_signed_merge(project, cli, job, key, tmp_path):
    def verified(name):
        return cli("verify", tmp_path / "artifacts" / name / "report.html", "--key", tmp_path / "key.pub")[:2]

    project.kernels(good=GOOD, tail=TAIL)
    for index, expected in ((1, (0, "pass")), (2, (1, "fail"))):
        done = job(shard=f"{index}/2", args="-n 10", signing_key=key)
        assert (done.status, done.outputs["status"]) == expected, done.log
        status, said = verified(f"gpuemu-shard-{index}-of-2")
        assert status == 0 and f"(shard {index} of 2 only)" in said

    done = job(merge="true", signing_key=key)
    folder = Path(done.outputs["folder"])
    assert done.status == 1 and "::error file=k.py,line=" in done.log and "1 failed, 1 passed" in done.log
    assert {path.name for path in folder.iterdir()} == {"report.html", "result.json", "junit.xml", "failures"}
    assert verified("gpuemu")[0] == 0
    assert cli("reproduce", next((folder / "failures").iterdir()))[0] == 1
    secret = key.splitlines()[1]
    files = [path for path in done.temporary.rglob("*") if path.is_file()]
    assert secret not in done.log and not any(secret.encode() in path.read_bytes() for path in files)


@pytest.mark.parametrize(
    "inputs",
    [
        {"budget": '1m"; touch owned; "', "args": "--seed $(touch${IFS}owned)", "shard": "1/2\nstatus=pass"},
        {"args": "'unclosed"},
        {"artifact_name": "../x\nstatus=pass"},
        {"merge": "true"},
    ],
)
def test_bad_inputs_are_refused_and_never_run(project, job, inputs):
    done = job(**inputs)
    assert (done.status, done.outputs["status"] or "error") == (2, "error") and "Traceback" not in done.log
    assert not Path("owned").exists()


def test_the_install_step_installs_the_actions_own_checkout(project, job, tmp_path, monkeypatch):
    (tmp_path / "pip.py").write_text("import json, sys; print(json.dumps(sys.argv[1:])); sys.exit(9)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    log = job(installs=True, extras="triton, jax", install="-e '.[a b]'").log
    assert json.loads(log)[-3:] == [f"{REPOSITORY.resolve()}[triton,jax,report]", "-e", ".[a b]"]
    assert job(installs=True, extras="a] --index-url=x [b").status == 2
