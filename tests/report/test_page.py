"""The report as headless Chromium shows it."""

import json
from dataclasses import replace

import pytest

from gpuemu_core.base.text import visible
from gpuemu_core.ci.model import Run, read_run
from gpuemu_report.page import render
from tests.ci.support import HOSTILE, SAMPLE, hostile_run


def section(page, name):
    return page.locator(page.get_by_role("link", name=name, exact=True).get_attribute("href"))


def test_verdicts_coverage_and_provenance(show):
    run = read_run(SAMPLE)
    page = show(render(run))
    assert page.inner_text("#verdict").startswith("FAIL 1 failed, 1 could not run")
    labels = page.locator("#verdicts .badge").all_inner_texts()
    assert labels == ["FAIL", "ERROR", "KNOWN FAILURE", "NOT COVERED", "PASS"]
    assert "No real GPU was used" in page.inner_text("#places") and "Not signed" in page.inner_text("header")
    entry, tail = run.by_urgency[0], section(page, "tail")
    for words in (entry.header.source_hash, entry.failures[0].replay, run.seed):
        assert words in tail.inner_text()
    assert page.locator("#verdicts .severity").all_inner_texts() == ["gross", "gross"]
    assert f"mismatch in output: {entry.failed} failures" in tail.locator(".group").inner_text()
    assert "H: 32 to 70" in tail.locator(".covered").inner_text()
    assert "bfloat16, float16" in tail.locator(".gaps").inner_text()
    assert "reason: no mask yet" in section(page, "known").inner_text()
    assert f"numpy {run.versions['numpy']}" in page.inner_text("main")
    assert json.loads(page.text_content("#gpuemu-data")) == read_run(SAMPLE).to_json()

    assert not tail.locator("details pre").first.is_visible()
    tail.locator("summary").first.click()
    assert tail.locator("details pre").first.is_visible()


def test_the_plots_put_things_where_they_are(show):
    page = show(render(read_run(SAMPLE)))

    def box(name, selector):
        return section(page, name).locator(selector).evaluate("e => e.getBoundingClientRect().toJSON()")

    assert box("tail", ".crosses")["bottom"] < box("tail", ".budget")["top"] < box("tail", ".dots")["top"]
    assert (
        box("good", ".budget")["top"] < box("good", ".dots")["top"] and not box("good", ".crosses")["width"]
    )
    # The sample is wrong from column 64 of 70.
    right, wrong = box("tail", ".level.l1"), box("tail", ".level.l4")
    assert wrong["left"] == pytest.approx(right["right"], abs=0.1)
    assert right["width"] / wrong["width"] == pytest.approx(64 / 6, rel=0.01)


def test_the_budget_used_is_drawn_where_a_run_has_it(show):
    run = read_run(SAMPLE)
    scores = {"float16": {"elements": [100], "scores": [0.995]}}
    old = replace(run.by_urgency[-1], scores=scores)
    page = show(render(replace(run, entries=[old])))
    assert "*" in page.inner_text("td.gauge") and "does not say how near" in page.inner_text("#ungauged")

    new = replace(old, budget_used={"float16": {"elements": [100], "scores": [0.25]}})
    page = show(render(replace(run, entries=[new])))
    assert page.inner_text("td.gauge").strip() == "25%" and not page.locator("#ungauged").count()
    zero, line, dot = (
        page.locator(selector).first.evaluate("e => e.getBBox().y")
        for selector in (".grid", ".budget", ".dots")
    )
    assert (zero - dot) / (zero - line) == pytest.approx(0.25, abs=0.01)


def test_an_emulated_pass_is_not_shown_as_one_on_a_gpu(show):
    run = read_run(SAMPLE)
    good = run.by_urgency[-1]
    for device, name, words in (("emulated", "sm_90", "Emulated sm_90"), ("cuda", "H100", "GPU: H100")):
        entry = replace(good, header=replace(good.header, device=device, device_name=name))
        page = show(render(replace(run, entries=[entry])))
        assert words in page.inner_text("#verdicts")
        assert ("No real GPU" in page.inner_text("#places")) == (device == "emulated")


def test_a_run_that_checked_nothing_or_only_a_part_says_so(show):
    assert (
        show(render(Run("p", problems=["missing shard 2/2"]))).inner_text("#verdict").startswith("NOT A PASS")
    )
    assert "shard 1 of 2 only" in show(render(replace(read_run(SAMPLE), shard=(1, 2)))).inner_text("#verdict")


def test_hostile_text_stays_text_and_fits_a_phone(show):
    # Without its content security policy, so that the escaping alone is tested.
    page = show(render(hostile_run()).replace(b"Content-Security-Policy", b"x-none"))
    shown = visible(HOSTILE)
    assert page.title() == f"Kernel Correctness Report: {shown}"
    assert page.locator(".name").all_text_contents() == [shown] * 3
    assert page.locator("img, [onerror]").count() == 0 and page.locator("script").count() == 1
    assert json.loads(page.text_content("#gpuemu-data"))["project"] == HOSTILE
    page.set_viewport_size({"width": 380, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
