"""No name or message that gpuemu prints is a command to a CI system."""

import json
import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuemu_core.base.text import inert_json, inert_lines
from tests.lint.support import HEADER, ptx_kernel

SAID = (
    "said\n::error::a\r ::warning::b\u2028::notice::c ##[error]d ###vso[task.complete]e ##teamcity[buildStatus]"
    "\n--- f\n[[ATTACHMENT|/g]] \x1b[0Ksection_start:1:h\r\nPASS: forged"
)
NAME = "k\n::error::n##[error]##vso[x]"
OBEYED = re.compile(r"^\s*::|##(vso|teamcity)?\[|^(---|\+\+\+|~~~|\^\^\^)\s|\x1b")
KERNELS = f"""
import gpuemu

op = gpuemu.Op("x[N] -> [N]", lambda x: 2 * x, name={NAME!r}, dtypes=["float32"])

@gpuemu.validate(op)
def crashes(x):
    y = x + x
    raise OSError({SAID!r})

@gpuemu.validate(op)
def refuses(x):
    print({SAID!r})
    raise ValueError({SAID!r})
"""


def obeyed(log):
    return [line for line in log.splitlines() if OBEYED.search(line)]


@given(st.lists(st.sampled_from([*"#:[]- \t\r\n\x85+~^|a", "vso", "teamcity", "ATTACHMENT", "##", "---"])))
def test_any_text_comes_out_inert_and_json_keeps_its_values(pieces):
    text = "".join(pieces)
    assert not obeyed(inert_lines(text)) and inert_lines(inert_lines(text)) == inert_lines(text)
    assert json.loads(written := inert_json({text: [text]}, indent=2)) == {text: [text]}
    assert not obeyed(written)


@pytest.fixture
def quiet(cli, tmp_path, monkeypatch):
    """Runs a command as text and as JSON, and returns the text."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)

    def call(*arguments, forms=((), ("--json",))):
        logs = ["".join(cli(*arguments, *form)[1:]) for form in forms]
        assert [obeyed(log) for log in logs] == [[]] * len(logs) and "internal error" not in logs[0]
        assert "error]" in logs[0], "the text never came out"
        return logs[0]

    return call


def test_campaigns_and_their_failures(quiet, forked_workers):
    Path(f"{NAME}.py").write_text(KERNELS)
    quiet("fuzz", f"{NAME}.py:refuses", "-n", 2)
    seed = re.search(r"seed=(\w+)", quiet("fuzz", f"{NAME}.py:crashes", "-n", 2))[1]
    for command in ("reproduce", "explain", "minimize"):
        quiet(command, seed)
    quiet("ci", "-n", 2, "--junit", "junit.xml")
    assert "[[ATTACHMENT" not in "".join(re.findall(r">([^<]*)<", Path("junit.xml").read_text()))
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "--gpuemu-kernels", "--tb=line"], capture_output=True, text=True
    )
    # Two of them are the tests that `minimize` wrote.
    assert "4 failed" in done.stdout and not obeyed(done.stdout + done.stderr)


@pytest.mark.parametrize("command", ["fuzz", "reproduce", "merge", "ops", "verify", "lint", "numa latencies"])
def test_refusals(quiet, command):
    quiet(*command.split(), f"{NAME}.py:k", *["--key", NAME] * (command == "verify"))


def test_a_lint_rules_message(quiet):
    Path("k.ptx").write_text(HEADER + ptx_kernel())
    message = json.dumps(f"{SAID} [here](https://example.invalid)")
    Path("rules.toml").write_text(f'[[rule]]\nid = "r"\nrequire = ["HGMMA"]\nmessage = {message}\n')
    text = quiet("lint", "k.ptx", "--rules", "rules.toml", "--sarif", "out.sarif")
    assert [line[:5] for line in text.splitlines() if line.startswith(("PASS", "FAIL"))] == ["FAIL:"]
    shown = json.loads(Path("out.sarif").read_text())["runs"][0]["results"][0]["message"]["text"]
    assert r"\[here\](https" in shown


def test_a_candidate(quiet):
    source = "import torch\nclass {}(torch.nn.Module):\n    def forward(self, x):\n        {}\n"
    inputs = "def get_inputs(): return [torch.rand(8)]\ndef get_init_inputs(): return []\n"
    Path("problem.py").write_text(source.format("Model", "return x * 2") + inputs)
    noisy = f"print({SAID!r}, flush=True)"
    Path(f"{NAME}.py").write_text(
        f"{noisy}\n" + source.format("ModelNew", f"{noisy}; raise OSError({SAID!r})")
    )
    quiet("judge", "problem.py", f"{NAME}.py", forms=[()])


def test_the_log(caplog):
    logging.getLogger("gpuemu").warning("about %s", SAID)
    assert "forged" in caplog.text and not obeyed(caplog.records[0].getMessage())
