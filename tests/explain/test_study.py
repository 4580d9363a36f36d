"""The study of suspects runs, and the manual shows its committed results."""

import json

from benchmarks import studies
from benchmarks.suspects import study
from benchmarks.suspects.__main__ import PAGE, RESULTS

RECORD = json.loads(RESULTS.read_text())


def test_the_page_has_the_results_of_every_killed_mutant():
    assert RECORD["mutants"].keys() == study.killed().keys()
    assert studies.filled(PAGE.read_text(), study.tables(RECORD["mutants"])) == PAGE.read_text()


def test_a_mutant_gets_the_rank_that_was_recorded():
    name = "liger.rms_norm _rms_norm_forward_kernel:95:11 flip_comparison(to <=)"
    row, recorded = study.work(name, RECORD["seed"]), RECORD["mutants"][name]
    assert study.is_hit(row) and (row["kind"], row["rank"]) == (recorded["kind"], recorded["rank"])
