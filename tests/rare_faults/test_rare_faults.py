"""The rare faults are what docs/rare-faults.md says. No test runs a campaign on the held-out half."""

from collections import defaultdict
from dataclasses import replace

import pytest

from benchmarks.rare_faults import faults, study

ALL = [fault for half in faults.HALVES for fault in faults.load(half).values()]


def test_the_halves_are_those_of_the_shuffle():
    strata = defaultdict(list)
    for fault in ALL:
        strata[fault.kind, fault.source.suffix].append(fault.name)
    assert len(ALL) == 30 and len(faults.load("held-out")) == 15
    assert faults.held_out(strata.values()) == set(faults.load("held-out"))


def test_every_fix_fits_its_source():
    assert all(fault.mended_text() != fault.source.read_text() for fault in ALL)
    with pytest.raises(ValueError, match="fits 0 places"):
        replace(ALL[0], fix=("no such text", "")).mended_text()


@pytest.mark.parametrize("name", ["logsumexp_in_chunks", "capped_logits"])
def test_a_witness_tells_the_twins_apart(name):
    assert study.has_witness(faults.load("tuning")[name])


def test_an_ordinary_case_is_no_witness():
    fault = faults.load("tuning")["logsumexp_in_chunks"]
    assert not study.has_witness(replace(fault, witness={"sizes": {"H": 2049}}))


def test_a_miss_counts_against_the_figure():
    def row(first):
        return {"cases": first or 120, "passed": 0, "failed": int(bool(first)), "first": first}

    firsts = {("default", 0): 7, ("default", 1): None, ("blind", 0): None, ("blind", 1): None}
    rows = {("tuning", "capped_logits", *key): row(first) for key, first in firsts.items()}
    headline = study.tables({"tuning": study.summarise(rows)})["headline"]
    assert "catch the fault | 50.0% of 2 |" in headline and "catch it | 0.0% of 2 |" in headline
    assert "campaign catches | 0 of 1 |" in headline and "that misses | 120 |" in headline


def test_the_page_shows_the_committed_results():
    page, records = study.PAGE.read_text(), study.published()
    assert page == study.written_into(page, records)
