"""Reports of `gpuemu fuzz` and `gpuemu judge`, and what a campaign says of its causes."""

import json
import re
import signal
from pathlib import Path

import pytest

from gpuemu_core.ci import summary
from gpuemu_core.ci.model import Run
from tests.candidates.batch_support import bench, candidate, start, write  # noqa: F401
from tests.ci.support import GOOD

TWO_BUGS = """
y = x + x
y[0, 3] = np.nan if x.shape[1] == 70 else y[0, 3] * np.float32(1.001)
return y
"""
SIGNED = ("--report", "r.html", "--sign", "v.key")


@pytest.fixture
def verified(cli):
    """The exit status of `verify --require-pass`, its text, and the run in the page."""

    def verified():
        status, out, _ = cli("verify", "r.html", "--key", "v.key.pub", "--require-pass")
        assert "Signature: valid" in out
        data = re.search(r'id="gpuemu-data">(.*)</script>', Path("r.html").read_text())[1]
        return status, out, Run.from_json(json.loads(data))

    return verified


def test_a_campaign_is_reported_as_it_ended(project, cli, verified):
    project.kernels(good=GOOD, refuses="raise ValueError('needs a multiple of 8192')")
    cli("keygen", "v.key")
    status, out, _ = cli("fuzz", "good", "--dim", "H=32,40", *SIGNED)
    assert (status, out) == cli("fuzz", "good", "--dim", "H=32,40")[:2] and "explain" not in out
    status, out, run = verified()
    (entry,) = run.entries
    assert (status, entry.id, entry.passed) == (0, "k.py:good", 8) and "one kernel, not the whole" in out
    assert "--dim=H=32,40" in entry.command and set(entry.budget_used["float32"]["scores"]) == {0}
    assert cli("fuzz", "refuses", *SIGNED)[0] == verified()[0] == 3


def test_two_bugs_are_two_groups_everywhere(project, cli, verified, monkeypatch):
    project.kernels(both=TWO_BUGS)
    cli("keygen", "v.key")
    monkeypatch.setattr(summary, "MAX_FAILURES", 3)
    status, out, _ = cli("fuzz", "both", "-n", 16, *SIGNED)
    assert status == 1 and out.count("gpuemu explain SEED") == 1 and out.count("gpuemu reproduce") == 2
    found = json.loads(cli("fuzz", "both", "-n", 16, "--json")[1])
    groups = [(group["severity"], group["kind"], group["count"]) for group in found["groups"]]
    assert [each[:2] for each in groups] == [("gross", "non_finite"), ("clear", "mismatch")]
    assert sum(count for _, _, count in groups) == found["failed"] > 3

    status, _, run = verified()
    (entry,) = run.entries
    assert status == 1 and len(entry.failures) == 3
    assert [(group.severity, group.cause.kind, group.count) for group in entry.groups] == groups
    listed = json.loads(cli("failures", "--json")[1])["groups"]
    assert [(group["severity"], group["kind"], group["count"]) for group in listed] == groups
    for text in (out, cli("failures")[1], cli("ci", "-n", 16)[1]):
        assert re.findall(r"\[(\w+)\] (\w+)", text) == [each[:2] for each in groups]
    assert "[gross] non_finite" in cli("reproduce", found["groups"][0]["seeds"][0])[1]


@pytest.mark.parametrize("command", [("fuzz", "counts"), ("judge", "p.py", "c.py")])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--sign", "v.key"), "needs --report"),
        (SIGNED, "cannot read v.key"),
        (("--report", "k.py"), "not an earlier output"),
        (("--report", "k.py/r.html"), "not a writable folder"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(project, bench, cli, command, options, words):  # noqa: F811
    write({"c.py": candidate()})
    project.root = Path.cwd()
    project.kernels(counts=f"count('calls')\n{GOOD}")
    status, out, err = cli(*command, *options)
    assert (status, out) == (2, "") and words in err
    assert not project.calls("calls") and not bench.tasks


@pytest.mark.parametrize(
    ("says", "status", "verdict"),
    [("correct", "pass", 0), ("unjudged", "inconclusive", 3), ("fatal", "inconclusive", 3)]
    + [(word, "fail", 1) for word in ("cheat", "fragile", "wrong", "broken")],
)
def test_only_a_correct_candidate_passes(bench, cli, verified, says, status, verdict):  # noqa: F811
    write({"a.py": candidate(), "b.py": candidate(says)})
    cli("keygen", "v.key")
    assert cli("judge", "p.py", "a.py", "b.py", *SIGNED)[0] == verdict
    found, out, run = verified()
    assert [(entry.id, entry.status) for entry in run.entries] == [("a.py", "pass"), ("b.py", status)]
    assert found == verdict and "generated candidates" in out


def test_requests_that_cannot_be_read_are_no_pass(bench, cli, verified):  # noqa: F811
    request = json.dumps({"id": "<b>", "problem": "p.py", "candidate_source": candidate()})
    write({"in.jsonl": f"{request}\nnot JSON\n"})
    cli("keygen", "v.key")
    assert "two outputs" in cli("judge", "--jsonl", "in.jsonl", "-o", "r.html", *SIGNED)[2]
    assert len(cli("judge", "--jsonl", "in.jsonl", *SIGNED)[1].splitlines()) == 2
    status, _, run = verified()
    assert (status, [entry.status for entry in run.entries]) == (3, ["pass", "inconclusive"])
    assert "request <b>" not in Path("r.html").read_text()


def test_an_interrupted_batch_lists_what_it_did_not_reach(bench, cli, verified):  # noqa: F811
    write({"a.py": candidate(), "b.py": candidate("endless")})
    cli("keygen", "v.key")
    with start("p.py", "a.py", "b.py", "-j", "1", *SIGNED) as process:
        assert process.stdout.readline().startswith("correct")
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    status, _, run = verified()
    assert (status, [entry.status for entry in run.entries]) == (3, ["pass", "not_run"])
