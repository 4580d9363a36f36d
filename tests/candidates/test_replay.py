"""The documented example, and its failures replayed."""

import json
import shutil
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples" / "judge"


def test_a_failure_replays_until_it_is_fixed(cli, tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    status, out, _ = cli("judge", "problem.py", "two_pass.py", "one_pass.py", "overrun.py", "--json")
    results = json.loads(out)["results"]
    assert (status, [each["verdict"] for each in results]) == (1, ["correct", "fragile", "wrong"])
    assert (
        "once the mean is large" in results[1]["reason"]
        and results[2]["reason"] == "out_of_bounds at overrun.py:13"
    )
    lines = [f"[{each['severity']}] " * bool(each["severity"]) + each["reason"] for each in results]
    for page in ("README.md", "docs/guide-generated.md"):
        text = (EXAMPLES.parents[1] / page).read_text()
        assert all(f"  {line}" in text for line in lines)
    command = results[1]["replay"].split()[1:]
    status, out, _ = cli(*command)
    assert status == 1 and "Reproduced" in out
    assert cli("minimize", results[1]["seed"])[0] == 2
    shutil.copy("two_pass.py", "one_pass.py")
    status, out, _ = cli(*command)
    assert status == 0 and "now passes" in out
    Path("one_pass.py").unlink()
    status, out, _ = cli(*command)
    assert status == 1 and "its stored output" in out
