"""`gpuemu judge` with its real bench, on a tiny Triton problem."""

import json
from pathlib import Path

from tests.candidates.batch_support import DOUBLE, doubler, write


def test_a_run_is_judged_stored_and_resumed(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "runs/a/level_1_problem_7_sample_{}_kernel.py".format
    fenced = f"\ufeffHere:\n```python\n{doubler(2)}```\n".replace("\n", "\r\n")
    write({"level1/7_Double.py": DOUBLE, name(0): fenced, name(1): doubler(3), name(2): "x = 1"})
    command = ("judge", "level1", "runs/a", "--json", "-o", "out", "--resume", "--eval-results", "e.json")
    status, out, _ = cli(*command)
    results = json.loads(out)["results"]
    assert (status, [each["verdict"] for each in results]) == (1, ["correct", "wrong", "broken"])
    assert Path(results[1]["stored"]).is_file()
    assert [row["correctness"] for row in json.loads(Path("e.json").read_text())["7"]] == [True, False, False]
    assert cli(*command)[:2] == (1, out)  # down to the seconds that each took


def test_a_problem_that_raises_stops_no_later_request(cli, tmp_path):
    problems = (DOUBLE + "raise KeyError('sizes')\n", DOUBLE)
    asked = [json.dumps({"problem_source": each, "candidate_source": doubler(2)}) for each in problems]
    write({tmp_path / "in": "\n".join(asked)})
    status, out, _ = cli("judge", "--jsonl", tmp_path / "in")
    refused, judged = map(json.loads, out.splitlines())
    assert (status, refused["cause"], judged["verdict"]) == (2, "bad_input", "correct")
    assert "sizes" in refused["reason"]
