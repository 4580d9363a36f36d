"""`gpuemu judge` around a fake bench."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gpuemu_core.candidates.batch import requests
from gpuemu_core.candidates.batch.entries import Entry, bad_input
from gpuemu_core.candidates.batch.pool import Pool
from gpuemu_core.candidates.tasks import Settings
from tests.candidates.batch_support import PROBLEM, FakeBench, bench, candidate, start, write  # noqa: F401

pytestmark = pytest.mark.usefixtures("bench")


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def judged():
    names = [(task.problem.name, task.candidate.name) for task in FakeBench.tasks]
    FakeBench.tasks.clear()
    return names


def request(id, says="correct"):
    return json.dumps({"id": id, "problem_source": PROBLEM, "candidate_source": candidate(says)}) + "\n"


def sample(problem, number=0, level=1, run="a"):
    return f"runs/{run}/level_{level}_problem_{problem}_sample_{number}_kernel.py"


@pytest.fixture
def kernelbench():
    write({f"kb/KernelBench/{name}.py": PROBLEM for name in ("level1/1_A", "level1/10_B", "level2/1_C")})
    write({"kb/setup.py": "", sample(1): candidate(), sample(1, 1): candidate("broken")})
    write({"runs/a/level_1_problem_1_sample_0_prompt.txt": f"```\n{candidate()}```\n"})
    write({"runs/a/generation_config.yaml": "level: 1", "blob": candidate("fragile")})
    Path(sample(10)).symlink_to(Path("blob").absolute())


def test_many_get_a_line_each_in_the_order_given(cli):
    write({"c/a.py": candidate("late"), "c/long.py": candidate("wrong")})
    assert cli("judge", "p.py", "c/a.py", "c/long.py", "-j", 2) == (
        1,
        "correct   a.py     it is late\n"
        "wrong     long.py  it is wrong; replay with: gpuemu reproduce 0x1\n"
        "2 candidates: 1 correct, 1 wrong\n",
        "",
    )
    assert len(FakeBench.made) == 2


def test_one_gets_its_feedback_and_a_verdict_at_the_top(cli):
    write({"a.py": candidate()})
    out = cli("judge", "p.py", "a.py")[1].splitlines()
    assert out[:3] == [
        "correct   a.py  it is correct",
        r"    mind the tail\x1b[2J",
        "    sizes judged: x[4, 8]",
    ]
    options = ("--seed", "0x10", "--grad", "--arch", "8.0", "--timeout", 5, "--memory", 0.5)
    status, out, _ = cli("judge", "p.py", "a.py", "--json", "--precision", "fp16", *options)
    wanted = {"format": 1, "verdict": "correct", "candidate": "a.py", "problem": "p.py", "sizes": ["x[4, 8]"]}
    assert status == 0 and wanted.items() <= json.loads(out).items()
    assert FakeBench.tasks[-1].settings == Settings(
        seed=16, grad=True, arch="sm_80", precision="float16", timeout=5.0, memory=1 << 29
    )


@pytest.mark.parametrize(
    ("says", "has_bad_problem", "status"),
    [
        ("correct", False, 0),
        ("unjudged", False, 3),
        ("unjudged", True, 2),
        ("cheat", True, 1),
        ("fatal", False, 3),
    ],
)
def test_the_gravest_answer_sets_the_status(cli, says, has_bad_problem, status):
    write({"t/x/problem.py": PROBLEM + "# raises" * has_bad_problem, "t/x/a.py": candidate()})
    write({"t/y/z/problem.py": PROBLEM, "t/y/z/a.py": candidate(says), "t/y/z/b.py": candidate()})
    result = cli("judge", "t", "--json")
    document = json.loads(result[1])
    assert result[0] == status and sum(document["counts"].values()) == 3
    assert [each["candidate"] for each in document["results"]] == ["t/x/a.py", "t/y/z/a.py", "t/y/z/b.py"]
    assert document["results"][-1]["verdict"] == "correct"


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ("", "nothing to judge"),
        ("p.py", "no candidate is given"),
        ("p.py gone.py", "cannot read gone.py"),
        ("a.py p.py", "swapped"),
        ("raises.py utf16.py a.py a.py -j 2", "get_inputs raised"),
        ("utf16.py a.py", "not UTF-8"),
        ("p.py utf16.py", "not UTF-8"),
        ("p.py empty", "no candidate in empty"),
        ("empty", "no problem.py"),
        ("empty a.py", "holds no problems"),
        ("p.py a.py --resume", "needs --output"),
        ("p.py a.py -o a.py", "not empty"),
        ("p.py a.py -o a.py --resume", "line 1 is not an answer"),
        ("p.py a.py -o empty", "must be a file"),
        ("p.py a.py --eval-results e.json", "problem's number"),
        ("p.py a.py --memory 0", "memory must be"),
        ("p.py a.py --memory nan", "memory must be"),
        ("p.py a.py --timeout 0", "timeout must be"),
        ("p.py a.py --jobs 0", "jobs must be"),
        ("p.py a.py --executor rey", "did you mean 'ray'"),
        ("p.py a.py --address auto", "needs --executor ray"),
        ("p.py --jsonl -", "no other files"),
        ("--jsonl gone", "cannot read gone"),
        ("--jsonl empty/notes.md", "no requests"),
    ],
)
def test_bad_input_is_one_line_and_no_verdict(cli, arguments, why):
    write({"a.py": candidate(), "utf16.py": candidate().encode("utf-16"), "raises.py": PROBLEM + "# raises"})
    write({"empty/notes.md": "\n"})
    status, out, err = cli("judge", *arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1) and why in err
    assert Path("a.py").read_text() == candidate()


def test_a_folder_gives_its_candidates_and_an_unreadable_one_stops_no_other(cli):
    write(
        {"c10.py": candidate(), "c2.py": b"\xff", "c3.md": f"So:\n```\n{candidate()}```", "notes.txt": "Hi"}
    )
    Path("c4.py").symlink_to("gone")
    status, out, _ = cli("judge", "p.py", ".", "--json")
    assert status == 1
    assert [(each["candidate"], each["verdict"], each["cause"]) for each in json.loads(out)["results"]] == [
        ("c2.py", "broken", "unreadable"),
        ("c3.md", "correct", None),
        ("c4.py", "unjudged", "bad_input"),
        ("c10.py", "correct", None),
    ]


@pytest.mark.parametrize("problems", ["kb", "kb/KernelBench", "kb/KernelBench/level1"])
def test_a_run_finds_its_problems(cli, kernelbench, problems):
    write({"named/10_B.py": candidate()})
    assert cli("judge", problems, "runs", "named")[0] == 1
    assert [problem for problem, _ in judged()] == ["1_A.py", "1_A.py", "10_B.py", "10_B.py"]


def test_a_sample_is_never_judged_by_another_problem(cli, kernelbench):
    write({sample(1, level=2): candidate()})
    cli("judge", "kb/KernelBench/level1/1_A.py", "runs/a")
    assert [name for _, name in judged()] == [Path(sample(1, number)).name for number in (0, 1)]
    assert "has no problem 1 of level 2" in cli("judge", "kb/KernelBench/level1", "runs/a")[1]
    assert "holds no problems" in cli("judge", "runs/a", "kb")[2]


def test_eval_results_are_kernelbenchs_and_are_added_to(cli, kernelbench):
    cli("judge", "kb", sample(10), "--eval-results", "e.json")
    cli("judge", "kb", sample(1, 1), sample(1), "--eval-results", "e.json")
    document = json.loads(Path("e.json").read_text())
    rows = [(key, r["sample_id"], r["compiled"], r["correctness"]) for key in document for r in document[key]]
    assert rows == [("1", 0, True, True), ("1", 1, False, False), ("10", 0, True, False)]
    row = document["10"][0]
    assert (row["runtime"], row["runtime_stats"], row["metadata"]["verdict"]) == (-1.0, {}, "fragile")


def test_eval_results_never_mix_levels_or_runs_or_replace_timings(cli, kernelbench):
    timings = json.dumps({"1": [{"sample_id": 0, "metadata": {"hardware": "H100"}, "runtime": 0.4}]})
    write({"gpu.json": timings, sample(1, level=2): candidate(), sample(1, run="b"): candidate()})
    cli("judge", "kb", sample(1), "--eval-results", "e.json")
    judged()
    for *candidates, file, why in [
        (sample(1), "gpu.json", "timings"),
        ("runs/a", "new.json", "one level"),
        (sample(1, level=2), "e.json", "another level"),
        (sample(1), "runs/b", "new.json", "the same sample"),
    ]:
        status, _, err = cli("judge", "kb", *candidates, "--eval-results", file)
        assert status == 2 and why in err
    assert Path("gpu.json").read_text() == timings and not judged()


@pytest.mark.parametrize(
    ("cut", "tail", "again"), [(0, b"", 0), (1, b"", 0), (30, b"", 1), (30, b"\0" * 9, 1)]
)
def test_resuming_judges_only_what_is_missing(cli, cut, tail, again):
    write({"c/a.py": candidate(), "c/b.py": candidate("wrong")})
    first = cli("judge", "p.py", "c", "-o", "out")
    whole = Path("out").read_bytes()
    write({"out": whole[: len(whole) - cut] + tail})
    judged()
    assert cli("judge", "p.py", "c", "-o", "out", "--resume") == first
    assert (len(judged()), Path("out").read_bytes()) == (again, whole)


def test_a_change_or_a_failed_worker_is_judged_again(cli):
    write({"c/a.py": candidate(), "c/b.py": candidate("wrong"), "c/c.py": candidate("fatal")})

    def again(*options):
        cli("judge", "p.py", "c", "-o", "out", "--resume", *options)
        return [name for _, name in judged()]

    assert again() == ["a.py", "b.py", "c.py"]
    write({"c/b.py": candidate("fragile")})
    assert again() == ["b.py", "c.py"]
    assert len(again("--seed", 1)) == 3
    write({"p.py": PROBLEM + "n = 2"})
    assert len(again()) == 3


def test_a_bad_line_gets_an_answer_and_the_loop_goes_on(cli, monkeypatch):
    monkeypatch.setattr(requests, "MAX_LINE_BYTES", 4000)
    write({"a.py": candidate(), "raises.py": PROBLEM + "# raises"})
    bad = {
        "{oops": "not JSON",
        "[1]": "not a JSON object",
        "[" * 3000: "not JSON",
        '"' + "x" * 9000: "longer than",
        '{"id": NaN}': "its id",
        '{"problem": 3}': "problem must be text",
        '{"problem": "p.py"}': '"candidate_source"',
        '{"problem": "p.py", "candidate": "gone.py"}': "not a file",
        '{"problem": "a.py", "candidate": "p.py"}': "swapped",
        '{"problem": "raises.py", "candidate": "a.py"}': "get_inputs raised",
    }
    last = '{"id": [1, "é"], "problem": "p.py", "candidate": "a.py", "reward": NaN}'
    write({"in": "\r\n".join(["\ufeff" + request(7), *bad, last])})
    status, out, err = cli("judge", "--jsonl", "in", "-o", "out")
    first, *refused, final = lines(out)
    assert (status, err, Path("out").read_text()) == (2, "", out)
    assert [(each["id"], each["verdict"]) for each in (first, final)] == [
        (7, "correct"),
        ([1, "é"], "correct"),
    ]
    for number, (answer, why) in enumerate(zip(refused, bad.values(), strict=True), 3):
        assert (answer["verdict"], answer["cause"], answer["line"]) == ("unjudged", "bad_input", number)
        assert why in answer["reason"]


def test_a_loop_gets_each_answer_before_it_asks_again_and_ctrl_c_ends_it():
    with start("--jsonl", "-", "-j", "2") as process:
        process.stdin.write(request("slow", "endless"))
        for number in range(3):
            process.stdin.write(request(number))
            process.stdin.flush()
            assert json.loads(process.stdout.readline())["id"] == number
        process.send_signal(signal.SIGINT)
        assert (process.wait(30), process.stdout.read(), process.stderr.read()) == (130, "", "")


def test_ctrl_c_loses_no_result_that_waits_behind_a_slow_one(cli):
    write({"1_P.py": PROBLEM, "c/a.py": candidate("endless"), "c/b.py": candidate("wrong")})
    with start("1_P.py", "c", "-j", "2", "-o", "out", "--eval-results", "e.json") as process:
        while process.poll() is None and not (os.path.exists("out") and os.path.getsize("out")):
            time.sleep(0.02)
        second = cli("judge", "1_P.py", "c/b.py", "-o", "out", "--resume")
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=30)
    assert second[0] == 2 and "another gpuemu judge" in second[2]
    assert (process.returncode, err) == (130, "")
    assert out.startswith("wrong     b.py") and out.endswith("interrupted after 1 of 2: 1 wrong\n")
    assert [row["sample_id"] for row in json.loads(Path("e.json").read_text())["1"]] == [1]


def test_input_is_read_no_faster_than_answers_are_taken():
    numbers = iter(range(1000))
    answers = Pool([FakeBench] * 2).answers(Entry(number, {}, bad_input("")) for number in numbers)
    next(answers)
    time.sleep(0.2)
    answers.close()
    assert next(numbers) < 10


def test_help_loads_none_of_it():
    script = "import sys, gpuemu.cli; gpuemu.cli.build_app(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()
    assert "gpuemu.cli.judge" in loaded and "gpuemu_core.candidates.batch" not in loaded
