"""The runner that the long studies share. `json.loads` stands in for their work: a task spells its row."""

import json
import os
import signal

import pytest

from benchmarks import studies


def test_a_run_resumes_after_a_torn_line_and_outlives_a_ruined_process(tmp_path):
    journal, tasks = tmp_path / "rows.jsonl", [('{"n": 1}',), ('{"n": 2, "ruined": true}',), ('{"n": 3}',)]
    journal.write_text(json.dumps([tasks[0], {"n": "kept"}]) + '\n[["cut sh')
    rows = studies.run(json.loads, tasks, journal, jobs=1)
    assert [row["n"] for row in rows.values()] == ["kept", 2, 3] and studies.read_journal(journal) == rows


@pytest.mark.parametrize(("work", "task", "minutes"), [(os._exit, (1,), None), (signal.pause, (), 0)])
def test_a_task_that_dies_or_runs_out_of_time_is_reported_unfinished(work, task, minutes, tmp_path, capsys):
    assert studies.run(work, [task], tmp_path / "rows.jsonl", 1, minutes) == {}
    assert "1 of 1 tasks are unfinished" in capsys.readouterr().err


def test_only_all_is_a_hundred_percent():
    assert studies.share(99_999, 100_000) == "99.9% of 100,000" and studies.share(3, 3) == "100.0% of 3"


def test_a_table_with_no_place_in_the_page_is_an_error():
    page = "a\n<!-- one -->\nold\n<!-- end -->\nb\n"
    assert studies.filled(page, {"one": r"new \1"}) == page.replace("old", r"new \1")
    with pytest.raises(ValueError, match="no block 'two'"):
        studies.filled(page, {"two": ""})
