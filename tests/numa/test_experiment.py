"""Real processes on this host's first node, which stands in for both. The latencies are synthetic."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

from gpuemu_core.base import supervisor
from gpuemu_numa import advice, counters, machine, plan, process, records
from tests.numa import synthetic

SAVED = Path(__file__).with_name("data") / "format-1"
QUICK = ("--unit", "ms", "--wait", 0, "--warmup", 0, "--rounds", 1, "--out", "saved")
# It leaves a grandchild in another session, which a kill of the process group would miss.
SERVICE = ("sh", "-c", "echo $$ >>pids; (setsid sleep 600 & echo $! >>pids); touch up; exec sleep 600")
UP = "until rm up 2>/dev/null; do sleep 0.01; done"


def stand_in(monkeypatch):
    here = machine.topology()
    node = here.usable_memory()[0]
    bound = [plan.Placement(name, here.usable_cpus(node)[-1:], "bind", (node,)) for name in plan.NAMES[1:]]
    monkeypatch.setattr(advice, "without_running", lambda _: None)
    monkeypatch.setattr(plan, "placements", lambda *_: (plan.Placement("as-is"), *bound))
    monkeypatch.setattr(
        counters.shutil, "which", lambda name, real=shutil.which: None if name == "perf" else real(name)
    )


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stand_in(monkeypatch)
    Path("samples").write_text("".join(f"{1 + n / 1000}\n" for n in range(1000)))
    Path("pids").touch()
    yield
    assert not alive()


@pytest.fixture
def no_plot(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)


def alive():
    return [pid for pid in Path("pids").read_text().split() if Path("/proc", pid).exists()]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_service_is_warmed_up_measured_saved_and_rerun(cli, no_plot, tmp_path, monkeypatch):
    Path("out.csv").write_text("mine")
    load = "echo >>loads; cp samples out.csv"
    options = ("--ready", UP, "--load", load, "--latencies", "out.csv", "--warmup", 1, "--json")
    status, out, err = cli("numa", "experiment", *QUICK, *options, "--", *SERVICE)
    assert (status, json.loads(out)["stopped"]) == (3, None), err
    assert "No hardware counters: perf is not installed." in out and "pip install '.[numa]'" in out
    assert len(Path("loads").read_text()) == 8
    assert Path("saved/latencies-from-before").read_text() == "mine"
    assert [run.latencies.percentiles["p99"].ms for run in records.load_runs(Path("saved"))] == pytest.approx(
        [1.989] * 4
    )
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir("saved")
        again = cli("numa", "rerun", ".", "--out", tmp_path / "again")[2]
    assert len(Path("loads").read_text()) == 16
    assert again.splitlines()[-4:] == err.splitlines()[-4:]


def test_only_the_service_is_placed(cli, no_plot):
    show = "grep Cpus_allowed_list /proc/self/status >&2; head -n 1 /proc/self/numa_maps >&2"
    service = ("sh", "-c", f"{show}; touch up; exec sleep 600")
    cli("numa", "experiment", *QUICK, "--load", f"{UP}; {show}; cat samples", "--", *service)
    local = plan.placements()[1]
    assert f"\t{local.cpus[0]}\n" in (log := Path("saved/runs/0001-local/service.log").read_text())
    assert " bind:" in log
    for name in ("local/load.log", "as-is/service.log"):
        assert " default " in Path(f"saved/runs/0001-{name}").read_text()


def test_a_command_that_times_itself(cli, no_plot):
    script = "echo >>runs; sleep 0.1; cat samples"
    assert cli("numa", "experiment", *QUICK, "--warmup", 1, "--", "sh", "-c", script)[0] == 3
    runs = records.load_runs(Path("saved"))
    assert (len(runs), len(Path("runs").read_text())) == (4, 5)
    assert any(run.evidence.data_bytes for run in runs)


@pytest.mark.parametrize(
    ("third_load", "status", "message"),
    [
        (
            "kill -9 $(tail -n 2 pids | head -n 1); sleep 600",
            3,
            "the service ended before its load did: it was killed",
        ),
        ("echo refused >&2; exit 7", 3, "the load command exited with status 7 after printing 'refused'"),
        (": >out", 2, "it is empty"),
        ("printf '\\377\\0' >out", 2, "not UTF-8 text"),
        ("true", 2, "did not write out"),
    ],
)
def test_a_failed_run_is_explained_and_earlier_runs_are_kept(cli, no_plot, third_load, status, message):
    load = f"echo $$ >>loads; {UP}; if [ $(wc -l <loads) = 3 ]; then {third_load}; else cp samples out; fi"
    found, _, err = cli("numa", "experiment", *QUICK, "--load", load, "--latencies", "out", "--", *SERVICE)
    assert found == status
    assert message in err and "2 finished runs are kept in saved" in err
    assert not any(Path("/proc", pid).exists() for pid in Path("loads").read_text().split())
    assert "Only 2 of 4 runs finished" in cli("numa", "report", "saved")[1]


def test_a_service_that_cannot_start(cli):
    service = ("sh", "-c", "echo port taken; exit 4")
    status, _, err = cli("numa", "experiment", *QUICK, "--ready", "false", "--load", "true", "--", *service)
    assert status == 3 and "exited with status 4 after printing 'port taken'" in err


def test_a_hung_load_and_a_service_that_ignores_sigterm(cli, monkeypatch):
    monkeypatch.setattr(supervisor, "GRACE_SECONDS", 0.1)
    service = ("sh", "-c", "trap '' TERM; sleep 600 & echo $! >>pids")  # it also forks away and exits
    status, _, err = cli(
        "numa", "experiment", *QUICK, "--timeout", 0.5, "--load", "sleep 600", "--", *service
    )
    assert status == 3 and "the load command had not succeeded after 0.5 s" in err


def test_unreadable_pages_are_a_gap_in_the_evidence(cli, no_plot, monkeypatch):
    def forbidden(pid):
        raise PermissionError

    monkeypatch.setattr(process, "pages", forbidden)
    out = cli("numa", "experiment", *QUICK, "--load", f"{UP}; cat samples", "--", *SERVICE)[1]
    assert "No page placement: no permission" in out


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_gpuemu(number):
    code = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from pathlib import Path; from gpuemu_numa import actions, plan, advice;"
        "advice.without_running = lambda _: None;"
        "plan.placements = lambda *_: tuple(map(plan.Placement, plan.NAMES));"
        f"actions.experiment(plan.Settings({SERVICE}, '.', 'echo $$ >>pids; sleep 600', wait=0), None, False)"
    )
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True) as gpuemu:
        wait_until(lambda: len(alive()) == 3)
        gpuemu.send_signal(number)
        err = gpuemu.communicate()[1]
    assert number == signal.SIGKILL or "interrupted; 0 finished runs are kept" in err
    wait_until(lambda: not alive())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--", "./absent"), "cannot run './absent'"),
        (("--rounds", 0, "--", "true"), "--rounds must be from 1"),
        (("--timeout", "nan", "--", "true"), "--timeout must be"),
        (("--ready", "true", "--", "true"), "--ready needs --load"),
        (("--latencies", ".", "--", "true"), "plain file"),
        (("--load", "true", "--load-cpus", 9000, "--", "true"), "CPU 9000"),
        (("--out", ".", "--", "true"), "is not empty"),
        (("--out", "samples/x", "--", "true"), "cannot write to"),
        (("--", "docker", "run", "image"), "does not inherit a placement"),
    ],
)
def test_bad_usage_is_refused_before_anything_runs(cli, arguments, message):
    status, out, err = cli("numa", "experiment", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_report_has_intervals_a_command_and_a_plot(cli):
    folder = records.create(synthetic.EXPERIMENT, Path("saved"))
    for run in synthetic.runs(0, {"as-is": 1.3, "remote": 1.6, "interleaved": 1.3}):
        records.save_run(folder, run)
    status, out, _ = cli("numa", "report", folder)
    assert status == 1
    assert "numactl --physcpubind=0-1 --membind=0 serve" in out and "gpuemu numa rerun saved" in out
    for placement in json.loads((folder / "report.json").read_text())["placements"]:
        assert list(placement["latency_ms"]) == ["p50", "p99", "p99.9"]
        assert all(each["low"] < each["value"] < each["high"] for each in placement["latency_ms"].values())
    assert len(ElementTree.parse(folder / "plot.svg").findall(".//{*}use")) >= 120  # a dot for each run


def test_format_1_still_opens():
    # Recorded in the two-node guest, with synthetic latencies.
    assert records.load_experiment(SAVED).placements[2].numactl()[1:] == ["--physcpubind=2-3", "--membind=0"]
    assert {run.placement: run.evidence.remote_share for run in records.load_runs(SAVED)}["remote"] == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "upgrade gpuemu"),
        ('"rounds": 1', '"rounds": "1"', "rounds must be a whole number, not '1'"),
        ('"rounds": 1', '"round": 1', "did you mean 'rounds'"),
        ('"name": "local"', '"name": "../x"', "placements must be"),
        ("{", "", "not valid JSON"),
    ],
)
def test_newer_and_damaged_experiments_are_refused(cli, old, new, message):
    Path(records.PLAN).write_text((SAVED / records.PLAN).read_text().replace(old, new, 1))
    status, _, err = cli("numa", "rerun", ".")
    assert status == 2 and message in err
