"""The gate and the judge on a real Ray, which is always one that these tests start on loopback."""

import hashlib
import json
import re
import secrets
import shutil
import socket
import subprocess
import sys

import pytest

from gpuemu_core.model.options import Job
from gpuemu_core.model.steps import Step
from gpuemu_core.store.failures import Store, read_snapshot
from gpuemu_ray.actor import NodeActor
from tests.candidates.batch_support import DOUBLE, doubler, write
from tests.ci.support import GOOD, TAIL, by_name, findings, start, statuses

# A worker's parent is the actor that supervises it.
KILL_ACTOR = "if count('tail') == 4: os.kill(os.getppid(), signal.SIGKILL); time.sleep(60)\n"

# As a candidate is imported, once: the actor is the nearest of its ancestors that Ray has named so.
KILL_JUDGE = """import os, pathlib
pid, mark = os.getpid(), pathlib.Path({mark!r})
while not mark.exists():
    pid = int(pathlib.Path(f"/proc/{{pid}}/stat").read_text().rpartition(")")[2].split()[1])
    if pathlib.Path(f"/proc/{{pid}}/cmdline").read_text().startswith("ray::BenchActor"):
        mark.touch()
        os.kill(pid, 9)
"""


def on_ray(*arguments):
    process = start("ci", "--json", "--executor", "ray", *arguments)
    out, err = process.communicate(timeout=300)
    return process.returncode, by_name(json.loads(out)) if out else err


@pytest.fixture(scope="module")
def cluster():
    """The address of a cluster that claims two GPUs."""
    script = (
        "import sys; from gpuemu_ray.cluster import private\n"
        "with private(2, 2) as ray: print(ray['gcs_address'], file=sys.__stdout__, flush=True); sys.stdin.read()"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(16))
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", script], **pipes) as head:
            yield head.stdout.readline().strip()


def test_a_private_ray_stays_on_loopback_and_a_killed_actor_loses_no_case(project, tmp_path):
    project.kernels(good=GOOD, tail=TAIL)
    local = project.ci()[1]
    shutil.rmtree(Store().root)

    project.kernels(good=GOOD, tail=KILL_ACTOR + TAIL)
    trace = ["strace", "-f", "-qq", "--seccomp-bpf", "-e", "trace=bind,connect", "-o", tmp_path / "trace"]
    command = [*trace, sys.executable, "-m", "gpuemu", "ci", "--json", "--executor", "ray", "--jobs", "2"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1, done.stderr
    assert findings(by_name(json.loads(done.stdout))) == findings(local)
    assert len(set(project.calls("tail"))) > 1
    assert len([read_snapshot(record) for record in Store().listing().records]) == local["tail"]["failed"]

    calls = [line for line in (tmp_path / "trace").read_text().splitlines() if "sa_family=AF_INET" in line]
    addresses = {re.search(r'"(.*?)"', line)[1] for line in calls}
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not any("htons(53)" in line for line in calls)  # Nor is any name looked up.


def test_a_cluster_gives_each_job_its_gpu_and_replays_the_drivers_failures(project, cluster):
    project.kernels(tail=TAIL)
    stored = project.ci()[1]["tail"]["failed"]
    note = f"Path({str(project.root)!r}, 'gpu' + os.environ['CUDA_VISIBLE_DEVICES']).touch()\n"
    wait = f"while len(list(Path({str(project.root)!r}).glob('gpu*'))) < 2: time.sleep(0.01)\n"
    project.kernels(tail=note + wait + GOOD, other=note + wait + GOOD)
    status, entries = on_ray("--address", cluster, "--gpus", 1, "--device", "cpu")
    assert (status, entries["tail"]["replayed"]) == (0, stored)
    assert sorted(path.name for path in project.root.glob("gpu*")) == ["gpu0", "gpu1"]


def test_candidates_survive_a_lost_actor_and_their_failures_come_home(project, cluster, tmp_path):
    killer = KILL_JUDGE.format(mark=str(tmp_path / "killed"))
    write({"t/a/problem.py": DOUBLE, "t/a/1.py": killer + doubler(2), "t/a/2.py": doubler(3)})
    write({"t/b/problem.py": DOUBLE + "1 / 0", "t/b/1.py": doubler(2)})
    process = start("judge", "t", "--json", "--executor", "ray", "--address", cluster, "--jobs", 1)
    out, err = process.communicate(timeout=300)
    assert process.returncode == 1 and (tmp_path / "killed").exists(), err
    right, wrong, refused = json.loads(out)["results"]
    assert (right["verdict"], wrong["verdict"], refused["cause"]) == ("correct", "wrong", "bad_input")
    assert "ZeroDivisionError" in refused["reason"] and "Traceback" not in refused["reason"]
    assert [str(path) for path in Store().paths()] == [wrong["stored"]]


def test_asking_for_gpus_never_gives_a_pass_without_one(project, cluster):
    project.kernels(good=GOOD)
    status, entries = on_ray("--address", cluster, "--gpus", 1)
    assert (status, statuses(entries)) == (3, {"good": "error"})
    assert "cuda" in entries["good"]["message"] and "was lost" not in entries["good"]["message"]
    status, message = on_ray("--address", cluster, "--gpus", 4)
    assert status == 2 and "2 GPUs, and a job needs 1 and 4" in message


def test_a_node_without_the_same_sources_gets_a_copy(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "")  # Unpacking sets it, and changes folder; both are undone afterwards.
    project.kernels(tail=TAIL)
    source = (project.root / "k.py").read_bytes()
    sources = {"k.py": hashlib.sha256(source).hexdigest()}
    actor = NodeActor()
    assert actor.enter(str(project.root), sources)
    project.kernels(tail=GOOD)
    assert not actor.enter(str(project.root), sources) and not actor.enter(
        str(project.root / "gone"), sources
    )
    actor.unpack({"k.py": source})
    header = actor.open(Job("k.py:tail"))
    snapshots = [actor.run(Step(index))[1] for index in range(8)]
    actor.finish()
    assert (header.target, header.source_hash) == ("k.py:tail", sources["k.py"]) and any(snapshots)


def test_a_wrong_address_is_refused_at_once(project, cli):
    project.kernels(good=GOOD)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        status, _, err = cli("ci", "--executor", "ray", "--address", f"127.0.0.1:{closed.getsockname()[1]}")
    assert status == 2 and "no Ray cluster answers" in err
    status, _, err = cli("ci", "--executor", "ray", "--address", "no port")
    assert status == 2 and "HOST:PORT" in err
