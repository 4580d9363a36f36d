"""The committed results, their labels and the docs agree with each other and with the installed packages."""

import json
from dataclasses import replace

import pytest

from benchmarks.mutation import rows, study
from benchmarks.mutation.__main__ import main
from benchmarks.mutation.report import DOCS, Label, Score
from gpuemu_core.base.errors import UsageError


@pytest.fixture(scope="module")
def score():
    return Score.read(rows.COMMITTED)


@pytest.fixture(scope="module")
def mutants():
    return {each.id: each.subject in study.HELD_OUT for each in study.choose()}


def test_each_set_in_the_results_is_whole(score, mutants):
    measured_on, installed = score.header["versions"], rows.installed_versions()
    assert all(measured_on[name] == installed[name] for name in rows.MUTATED_PACKAGES)
    measured = {row["id"]: row["held_out"] for row in score.mutants}
    sets = {False, *measured.values()}
    assert measured == {name: is_held_out for name, is_held_out in mutants.items() if is_held_out in sets}


def test_each_label_names_a_mutant_and_no_result_contradicts_it(score, mutants):
    assert score.labels.keys() <= mutants.keys()
    assert not score.contradicted


def test_the_docs_hold_the_measured_tables(score):
    page = DOCS.read_text(encoding="utf-8")
    assert score.written_into(page) == page != replace(score, mutants=[]).written_into(page)


def scored(outcomes, equivalent=(), **facts):
    facts = {"held_out": True, "language": "CUDA", **facts}
    mutants = [{"id": at, "outcome": outcome, **facts} for at, outcome in enumerate(outcomes)]
    return Score({}, [], mutants, {at: Label("equivalent", "") for at in equivalent})


@pytest.mark.parametrize("fifth", ["survived", "trusted"])
def test_only_a_labelled_survivor_leaves_the_denominator(fifth):
    outcomes = ["killed"] * 196 + ["survived"] * 4 + [fifth, "not reached", "does not compile", "same code"]
    score, labelled = scored(outcomes), scored(outcomes, [200])
    assert (len(score.non_equivalent), score.meets_target) == (201, False)
    assert (len(labelled.non_equivalent), labelled.meets_target) == (200, True)
    assert not replace(labelled, unmutated=[{"cases": {"fail": 1}}]).meets_target
    assert not scored(outcomes, [200, 0]).meets_target


def test_the_target_needs_cuda_and_enough_that_are_held_out():
    kills = ["killed"] * 200
    assert scored(kills).meets_target
    short = scored(kills[1:]), scored(kills, held_out=False), scored(kills, language="Triton")
    assert not any(each.meets_target for each in short)


def test_a_run_goes_on_after_a_torn_line(tmp_path):
    path = tmp_path / "results.jsonl"
    assert rows.resume(path, 0, 100) == {}
    rows.append(path, {"id": "first"})
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b'{"id": "sec')
    assert list(rows.resume(path, 0, 100)) == ["first"]
    rows.append(path, {"id": "second"})
    assert list(rows.read(path)[1]) == ["first", "second"]
    with pytest.raises(UsageError, match="name a new file"):
        rows.resume(path, 1, 100)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("notes\n", "does not hold results"),
        ("no line break", "does not hold results"),
        (json.dumps({"format": 1}) + "\n", "has format 1"),
        (json.dumps({"format": 2, "versions": {"triton": "3.0"}}) + "\n", "name a new file"),
    ],
)
def test_another_file_is_refused_and_left_alone(tmp_path, capsys, content, message):
    path = tmp_path / "other"
    path.write_text(content)
    assert main(["--results", str(path)]) == 2
    assert message in capsys.readouterr().err
    assert path.read_text() == content
