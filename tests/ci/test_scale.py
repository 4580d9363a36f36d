"""Jobs, shards, budgets, killed workers and resuming."""

import hashlib
import json
import shutil
import signal
import time
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuemu_core.base.errors import UsageError
from gpuemu_core.ci.checking import OUT_OF_TIME, Checker, Progress
from gpuemu_core.ci.model import Entry
from gpuemu_core.ci.plan import Task
from gpuemu_core.ci.summary import summarise
from gpuemu_core.fuzz.isolation import Worker
from gpuemu_core.model.options import Job, Options
from gpuemu_core.model.pace import parse_budget
from gpuemu_core.store.failures import Store
from tests.ci.support import GOOD, PRELUDE, SAMPLE, TAIL, by_name, findings, start, statuses, wait_until


def afresh(project, *arguments):
    shutil.rmtree(Store().root, ignore_errors=True)
    return project.ci("--seed", 7, *arguments)


def test_one_seed_gives_the_same_findings_however_the_work_is_split(project, cli):
    spoils = "np.spoiled = True; " + GOOD
    victim = "return x + x + 1e3 * (1 + np.abs(x).max()) * hasattr(np, 'spoiled')"
    project.kernels("a.py", spoils=spoils, victim=victim, tail=TAIL)
    project.kernels("b.py", far_victim=victim)
    status, whole = afresh(project)
    assert (status, statuses(whole)) == (1, {**dict.fromkeys(whole, "pass"), "tail": "fail"})
    assert "passes alone" in whole["victim"]["warnings"][0]
    assert findings(afresh(project, "--jobs", 3)[1]) == findings(whole)

    parts = [afresh(project, "--shard", f"{n}/2", "--output", f"shards/{n}/result.json")[1] for n in (1, 2)]
    assert sorted([*parts[0], *parts[1]]) == sorted(whole)
    status, out, _ = cli("merge", "shards", "--json")
    merged = by_name(json.loads(out))
    assert status == 1 and findings(merged) == findings(whole) and list(merged) == list(whole)


def test_files_that_import_modules_of_one_name_each_get_their_own(project):
    for folder, factor in (("a", 2), ("b", 3)):
        project.write(f"{folder}/helper.py", f"FACTOR = {factor}")
        project.kernels(f"{folder}/k.py", **{folder: "import helper; return x * np.float32(helper.FACTOR)"})
    assert statuses(project.ci()[1]) == {"a": "pass", "b": "fail"}


def test_kernels_of_one_file_share_a_process_and_jobs_run_at_once(project):
    meet = "count('{}')\nwhile not Path(os.environ['CALLS'], '{}').exists(): time.sleep(0.01)\n" + GOOD
    project.kernels("a.py", one=meet.format("one", "far"), two="count('two'); " + GOOD)
    project.kernels("b.py", far=meet.format("far", "two"))
    assert project.ci("--jobs", 2)[0] == 0
    assert set(project.calls("one")) == set(project.calls("two")) != set(project.calls("far"))


def test_merge_passes_only_a_whole_run(project, cli):
    project.kernels(one=GOOD, two=GOOD)
    for index in (1, 2):
        status, out, _ = cli("ci", "--shard", f"{index}/2", "--output", f"{index}.json")
        assert status == 0 and f"PASS (shard {index} of 2 only)" in out
    assert cli("merge", "2.json", "1.json", "1.json")[0] == 0

    def refusal(*files):
        status, out, _ = cli("merge", "1.json", *files)
        assert status == 3 and "NOT RUN k.py:two" in out and "missing shard 2/2" in out
        return out

    refusal()
    assert "cannot read 3.json" in refusal("3.json")
    Path("cut.json").write_text(Path("2.json").read_text()[:300])
    assert "truncated or damaged" in refusal("cut.json")
    cli("ci", "--shard", "2/2", "--seed", 1, "--output", "seed.json")
    assert "other kernels or options" in refusal("seed.json")
    assert cli("ci", "--shard", "3/3", "--output", "three.json")[0] == 3
    assert "3 shards, not 2" in refusal("three.json")
    project.write("helper.py", "")
    cli("ci", "--shard", "2/2", "--output", "later.json")
    assert "other sources" in refusal("later.json")
    assert cli("merge", "cut.json")[0] == 2


def test_a_killed_worker_loses_no_case(project):
    project.kernels(tail=TAIL)
    undisturbed = findings(afresh(project)[1])
    project.kernels(tail="if count('tail') == 4: os.kill(os.getpid(), signal.SIGKILL)\n" + TAIL)
    with (project.root / "k.py").open("a") as file:
        file.write("if count('import') == 1: os.kill(os.getpid(), signal.SIGKILL)\n")
    assert findings(afresh(project)[1]) == undisturbed
    assert len(set(project.calls("import"))) == 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_resumes(project, number, tmp_path, monkeypatch):
    waits = "if count('waits') == 6: time.sleep(600)\n"
    project.kernels(done="count('done'); " + GOOD, waits=waits + GOOD, last=GOOD)
    process = start("ci", "--json")
    wait_until(lambda: len(project.calls("waits")) == 6)
    process.send_signal(number)
    out, err = process.communicate(timeout=60)
    if number != signal.SIGKILL:
        run = json.loads(out)
        assert (process.returncode, run["ok"], by_name(run)["last"]["status"]) == (130, False, "not_run")
        assert "--resume" in err
    calls = len(project.calls("done"))
    (tmp_path / "_vendor" / "packaging-1.0.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "_vendor")  # as importing setuptools does

    status, entries = project.ci("--resume")
    assert status == 0 and [entry["passed"] for entry in entries.values()] == [8, 8, 8]
    assert len(project.calls("done")) == calls
    assert (len(project.calls("waits")) - 6 < calls) == (number != signal.SIGKILL)
    assert not list(Store().root.rglob("*.json"))


def test_nothing_is_resumed_after_a_change_to_the_sources(project):
    project.write("helper.py", "FACTOR = 2")
    project.kernels(
        done="import helper; return x * np.float32(helper.FACTOR)",
        stops="if count('stops') == 1: os.kill(os.getppid(), signal.SIGTERM); time.sleep(600)\n" + GOOD,
    )
    process = start("ci")
    assert "PASS   k.py:done" in process.communicate()[0]
    project.write("helper.py", "FACTOR = 3.0")
    assert statuses(project.ci("--resume")[1]) == {"done": "fail", "stops": "pass"}


def test_a_journal_of_the_first_format_is_not_trusted_and_says_so(project, cli):
    project.kernels(tail=TAIL)
    entry = json.loads(SAMPLE.read_text())["kernels"][0] | {"id": "k.py:tail", "status": "pass"}
    name = hashlib.sha256(b"'k.py:tail'").hexdigest()[:20]
    earlier = {"format": 1, "identity": "0" * 64, "entry": entry, "stored": []}
    project.write(Store().root / f"ci/1-of-1/{name}.json", json.dumps(earlier))
    status, _, err = cli("ci", "--resume")
    assert status == 1 and "Cannot resume: the unfinished run is from another release" in err


def test_a_kernel_that_the_budget_never_reached_is_not_a_pass(project, cli):
    project.write("k.py", PRELUDE + "time.sleep(600)\n@gpuemu.validate(OP)\ndef slow(x): ...")
    project.kernels("later.py", later=GOOD)
    status, out, _ = cli("ci", "--budget", "0.5s")
    assert status == 3 and out.count(f"not reached: {OUT_OF_TIME}") == 2


def test_a_slow_kernel_gives_way_and_then_carries_on(project, monkeypatch):
    # The clock jumps while the first kernel has its turn, as if each of its cases took minutes.
    real = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: real() + 400 * bool(project.calls("slow")))
    body = "Path(os.environ['CALLS'], 'order').open('a').write('{0} '); count('{0}'); " + GOOD
    project.kernels(slow=body.format("slow"), quick=body.format("quick"))
    project.settings("timeout = 1000")
    status, entries = project.ci("--budget", "10m")
    order = project.calls("order")
    assert (status, entries["slow"]["passed"], entries["slow"]["stopped"]) == (0, 8, None)
    assert (order[0], order[-1]) == ("slow", "slow") and order.count("slow") == order.count("quick")


def test_a_kernel_that_was_cut_short_before_one_of_its_dtypes_is_no_pass(project):
    project.write("k.py", "import gpuemu, numpy\n@gpuemu.validate('relu')\ndef k(x): return x * (x > 0)")
    task, progress = Task(Entry("k.py:k", "k"), Job("k.py:k", None, Options(iterations=20))), Progress()
    checker = Checker(lambda heartbeat: Worker(Store(), heartbeat), lambda: None)
    checker.check(task, progress, lambda: True)
    checker.close()
    assert progress.stopped and summarise(task, progress).ok
    progress.cases = {n: replace(case, dtype="float32") for n, case in progress.cases.items()}
    entry = summarise(task, progress)
    assert entry.status == "not_run" and "float16" in entry.message


def test_a_hang_is_not_a_pass_when_the_budget_ends_before_the_timeout(project, monkeypatch):
    project.kernels(hangs="if count('hangs') == 9: time.sleep(600)\n" + GOOD)
    real, beats = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: real() + 500 * bool(beats))

    def stop():
        beats.extend(project.calls("hangs")[8:])
        return OUT_OF_TIME if beats else None

    task = Task(Entry("k.py:hangs", "hangs"), Job("k.py:hangs", None, Options(iterations=20, timeout=1000)))
    progress = Progress()
    Checker(lambda heartbeat: Worker(Store(), heartbeat), stop).check(task, progress, lambda: False)
    entry = summarise(task, progress)
    assert entry.passed >= 3 and entry.status == "inconclusive" and "had run for" in entry.message


@pytest.mark.parametrize(
    ("text", "seconds"),
    [(90, 90), (1.5, 1.5), ("90s", 90), ("10 min", 600), ("1H30m", 5400), ("2 hours", 7200)],
)
def test_budgets_as_people_write_them(text, seconds):
    assert parse_budget(text) == seconds


@given(st.text("0123456789.hms e-in", max_size=8))
def test_a_budget_is_positive_or_refused(text):
    try:
        assert parse_budget(text) > 0
    except UsageError as error:
        assert repr(text) in str(error)


BRANCHY = """
    if count("branchy") == 30 and Path("interrupt").exists(): time.sleep(600)
    if x.shape[1] == 70 and x.shape[0] == 3:
        return 2 * x
    if x.shape[1] > 70:
        return x
    return x + x
"""


def test_a_resumed_campaign_is_steered_and_covered_as_a_whole_one_is(project):
    project.kernels(branchy=BRANCHY)
    project.write("interrupt", "")
    process = start("ci", "-n", "40", "--json")
    wait_until(lambda: len(project.calls("branchy")) == 30)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)
    (journal,) = Store().root.rglob("*.json")
    assert journal.stat().st_size < 30 * 600
    Path("interrupt").unlink()
    resumed = project.ci("-n", 40, "--resume")[1]["branchy"]
    assert {**resumed, "seconds": 0} == {**project.ci("-n", 40)[1]["branchy"], "seconds": 0}


def test_only_a_run_that_can_reach_a_report_works_out_the_budget_used(project, cli):
    project.kernels(
        done=GOOD,
        stops="if count('stops') == 1: os.kill(os.getppid(), signal.SIGTERM); time.sleep(600)\n" + GOOD,
    )
    start("ci").communicate(timeout=60)
    status, entries = project.ci("--resume")
    assert status == 0 and entries["done"]["scores"] and not entries["done"]["budget_used"]
    assert entries["stops"]["budget_used"]
    assert cli("ci", "--output", "run.json")[0] == 0
    assert all(entry["budget_used"] for entry in json.loads(Path("run.json").read_text())["kernels"])


def test_jobs_that_have_no_kernel_join_a_campaign(project):
    project.kernels(alone="count('alone'); time.sleep(0.02); " + GOOD)
    whole = findings(project.ci("-n", 12)[1])
    assert len(set(project.calls("alone"))) == 1
    assert findings(project.ci("-n", 12, "--jobs", 2)[1]) == whole and len(set(project.calls("alone"))) == 3
