"""Each rule, by a correct result that needs it and a wrong one that it does not excuse."""

import re
from pathlib import Path

import numpy as np

import gpuemu
from gpuemu_core.model.verdict import Verdict
from gpuemu_core.oracle.rules import RULES


def test_the_docs_list_exactly_the_table():
    page = (Path(__file__).parents[3] / "docs" / "oracle.md").read_text(encoding="utf-8")
    section = page.partition("## Rules")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)` \| (.+) \|$", section, re.M) == [(r.name, r.why) for r in RULES.values()]


def test_an_ordinary_pass_needs_no_rule_and_no_probe():
    calls = []
    op = gpuemu.Op("x[N] -> [N]", lambda x: calls.append(1) or np.tanh(x))
    x = np.linspace(-3, 3, 100).astype(np.float16)
    y = np.tanh(x.astype(np.float32)).astype(np.float16)
    gpuemu.check(op, x, y)
    calls.clear()
    verdict = gpuemu.check(op, x, y)
    assert (verdict.ok, verdict.rules, len(calls)) == (True, (), 1)


def test_rules_are_stored_and_older_records_have_none():
    stored = Verdict("pass", rules=("ties",)).to_json()
    assert stored["rules"] == ["ties"]
    assert Verdict.from_json(stored).rules == ("ties",)
    del stored["rules"]
    assert Verdict.from_json(stored) == Verdict("pass")
