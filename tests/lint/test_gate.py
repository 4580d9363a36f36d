"""Baselines, limits, rule packs and reports, through the command line."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from gpuemu_core.plugin.hooks import hook
from gpuemu_lint import baseline as baselines
from tests.lint.support import CUDA, DATA, HEADER, ROOT, line_of, ptx_kernel

PACK = ROOT / "examples" / "lint_rules"


def rules_of(report):
    return {(finding["rule"], finding["level"]) for finding in report["findings"]}


@pytest.fixture
def baseline(lint, roomy):
    assert lint(roomy, "--save-baseline", "base.json")[0] == 0
    return Path("base.json")


def test_a_kernel_made_to_spill_fails_and_an_unchanged_one_passes(cli, baseline, roomy, cramped):
    assert cli("lint", roomy, "--baseline", baseline, "--strict")[0] == 0
    status, out, _ = cli("lint", cramped, "--baseline", baseline)
    assert status == 1
    assert "cramped.ptx:4: error: crowd: spills registers" in out
    assert "-> 24" in out and "before" in out and out.splitlines()[-1].startswith("FAIL")


def test_a_spill_warns_without_a_baseline_and_is_accepted_by_one(lint, cramped):
    status, report = lint(cramped, "--save-baseline", "base.json")
    assert (status, rules_of(report)) == (0, {("spills", "warning")})
    assert lint(cramped, "--strict")[0] == 1
    status, report = lint(cramped, "--baseline", "base.json", "--strict")
    assert (status, report["findings"]) == (0, [])


def test_an_unrelated_edit_leaves_the_baseline_as_it_was(lint, baseline, roomy):
    before = baseline.read_text()
    roomy.write_text("// a comment that moves every line\n" + roomy.read_text())
    assert lint("--baseline", baseline, "--update")[0] == 0
    assert baseline.read_text() == before
    assert str(roomy.parent) not in before and '\n          "registers": ' in before


def test_new_removed_and_renamed_kernels_are_named(cli, lint, tmp_path):
    empty = ".entry legacy() { ret; }\n"
    Path("k.ptx").write_text(HEADER + ptx_kernel("crowd") + empty)
    lint("k.ptx", "--save-baseline", "base.json")
    Path("k.ptx").write_text(HEADER + ptx_kernel("mob") + ptx_kernel("extra", values=3))
    status, out, _ = cli("lint", "--baseline", "base.json")
    assert status == 0
    assert {"new: extra (sm_80)", "removed: legacy (sm_80)", "renamed: crowd -> mob (sm_80)"} <= set(
        out.split("\n")
    )


def test_a_baseline_that_shares_no_kernel_is_not_a_pass(lint, baseline):
    Path("other.ptx").write_text(HEADER + ".entry unrelated() { ret; }\n")
    status, report = lint("other.ptx", "--baseline", baseline)
    assert (status, report["status"]) == (3, "inconclusive")


def test_another_architecture_is_never_compared(refusal, baseline, cramped):
    message = refusal(cramped, "--baseline", baseline, "--arch", "sm_90")
    assert "another architecture" in message and "sm_80" in message and "sm_90" in message
    cramped.write_text(cramped.read_text().replace("sm_80", "sm_90"))
    assert "another architecture" in refusal(cramped, "--baseline", baseline)


def test_another_toolchain_is_compared_only_on_request(lint, refusal, baseline, cramped):
    document = json.loads(baseline.read_text())
    document["architectures"]["sm_80"]["toolchain"]["ptxas"] = "11.8.89"
    baseline.write_text(json.dumps(document))
    assert "another toolchain (ptxas 11.8.89 there" in refusal("--baseline", baseline)
    status, report = lint(cramped, "--baseline", baseline, "--any-toolchain")
    assert status == 1 and any("another toolchain" in note for note in report["targets"][0]["notes"])
    assert lint("--baseline", baseline, "--update")[0] == lint("--baseline", baseline)[0] == 0


def test_a_projects_baselines_are_checked_from_any_folder(
    lint, refusal, roomy, cramped, tmp_path, monkeypatch
):
    Path("pyproject.toml").write_text("[tool.gpuemu.lint]\nmax = { registers = 100 }\n")
    assert "name a target" in refusal()
    lint("roomy.ptx", "--save-baseline", "lint-baselines/crowd.json")
    moved = shutil.copytree(tmp_path, tmp_path / "clone")
    monkeypatch.chdir(moved / "lint-baselines")
    assert lint()[0] == 0
    shutil.copy(cramped, moved / "roomy.ptx")
    assert [lint()[0], lint("--update")[0], lint()[0]] == [1, 0, 0]
    (moved / "pyproject.toml").write_text("[tool.gpuemu.lint]\nmax = { registers = 20 }\n")
    assert rules_of(lint()[1]) == {("limit", "error")}


def test_ci_gets_one_gate_for_each_baseline(lint, roomy, cramped, tmp_path):
    def gates():
        return [g for offered in hook().gpuemu_ci_gates(root=tmp_path) for g in offered if "lint" in g.name]

    assert gates() == []
    lint(roomy, "--save-baseline", "lint-baselines/my crowd.json")
    (gate,) = gates()
    assert gate.command == "gpuemu lint --baseline 'lint-baselines/my crowd.json'"
    assert gate.run().status == "pass"
    shutil.copy(cramped, roomy)
    result = gate.run()
    assert (result.status, result.findings[0].file, result.findings[0].line) == ("fail", str(roomy), 4)


def test_format_1_opens():
    loaded = baselines.load(DATA / "baseline-format-1.json")
    (metrics,) = loaded.architectures["sm_80"].kernels.values()
    assert (loaded.recipe.target, metrics["sass.fma"], metrics["sass.fp64"]) == ("roomy.ptx", 40, 0)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 2', "upgrade"),
        ('"root"', '\n<<<<<<< HEAD\n"root"', "merge conflict"),
        ("gpuemu lint baseline", "shopping list", "not a lint baseline"),
        ("}\n}", "", "truncated"),
        ('"registers"', '"regsters"', "did you mean 'registers'"),
        ('"stack_bytes": 0', '"stack_bytes": NaN', "stack_bytes must be a count"),
        ('"target": "roomy.ptx"', '"target": 7', "recipe.target must be text, not 7"),
        ('"target": "roomy.ptx",', "", "name the target"),
        ('"toolchain"', '"tools"', "did you mean 'toolchain'"),
    ],
)
def test_a_damaged_baseline_is_refused(refusal, baseline, old, new, cause):
    baseline.write_text(baseline.read_text().replace(old, new))
    assert cause in refusal("--baseline", baseline)


def test_saving_never_overwrites_another_file(refusal, roomy):
    before = roomy.read_text()
    assert "not a lint baseline" in refusal(roomy, "--save-baseline", roomy)
    assert "not a SARIF" in refusal(roomy, "--sarif", roomy)
    assert roomy.read_text() == before
    assert "--save-baseline" in refusal(roomy, "--baseline", "gone.json")


def test_limits_and_drift_on_the_command_line(lint, refusal, baseline, roomy, cramped):
    registers = lint(roomy)[1]["kernels"][0]["metrics"]["registers"]
    assert [lint(roomy, "--max", f"registers={registers - less}")[0] for less in (0, 1)] == [0, 1]
    assert lint(roomy, "--min", "sass.tensor_core=1")[0] == 1
    relaxed = ("--drift", "stack_bytes=off,sass.instructions=500%")
    assert rules_of(lint(cramped, "--baseline", baseline, *relaxed)[1]) == {("spills", "error")}
    assert "did you mean 'registers'" in refusal(roomy, "--max", "register=1")
    assert "METRIC=VALUE" in refusal(roomy, "--max", "128")


def test_the_example_toml_pack(lint):
    assert lint(CUDA, "--rules", PACK / "limits.toml")[0] == 0
    status, report = lint(CUDA, "--rules", PACK / "limits.toml", "--nvcc-flags=-DWORSE")
    errors = {(f["rule"], f["kernel"][:7]) for f in report["findings"] if f["level"] == "error"}
    assert (status, errors) == (1, {("limit", "crowded"), ("gemm-on-tensor-cores", "gemm")})


def test_the_rules_in_the_manual(lint):
    page = (ROOT / "docs" / "lint.md").read_text()
    for language, name in (("toml", "rules.toml"), ("python", "rules.py")):
        Path(name).write_text(page.partition(f"```{language}\n")[2].partition("```")[0])
    status, report = lint(CUDA, "--rules", "rules.toml", "--rules", "rules.py", "--kernel", "gemm")
    assert (status, rules_of(report)) == (1, {("gemm-on-tensor-cores", "error")})


def test_the_example_python_pack_as_a_file(lint):
    status, report = lint(CUDA, "--rules", PACK / "house_rules.py", "--save-baseline", "base.json")
    (finding,) = report["findings"]
    assert (status, finding["rule"], finding["line"]) == (1, "float-atomics", line_of(CUDA, "float-atomics"))
    assert lint("--baseline", "base.json", "--rules", PACK / "house_rules.py")[0] == 0
    assert lint(CUDA)[0] == 0


def test_the_example_python_pack_as_an_installed_plugin(tmp_path):
    entries = tomllib.loads((PACK / "pyproject.toml").read_text())["project"]["entry-points"]["gpuemu"]
    installed = tmp_path / "site" / "house_rules-1.0.dist-info"
    installed.mkdir(parents=True)
    (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: house-rules\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text(
        "[gpuemu]\n" + "".join(f"{k} = {v}\n" for k, v in entries.items())
    )
    path = os.pathsep.join([str(installed.parent), str(PACK), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-X", "importtime", "-m", "gpuemu", "lint", CUDA, "--kernel", "steady"]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 1 and "[float-atomics]" in done.stdout
    assert " torch\n" not in done.stderr and " triton\n" not in done.stderr


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("r.toml", "format = 2", "upgrade"),
        ("r.toml", "[maxx]\nregisters = 1", "did you mean 'max'"),
        ("r.toml", "max.registers = 'few'", "max.registers must be a finite number"),
        ("r.toml", "drift.registers = 'a bit'", "must be like"),
        ("r.toml", "severity.spils = 'off'", "did you mean 'spills'"),
        ("r.toml", "forbid = ['dfma']", "upper case"),
        ("r.toml", "require = ['WGMMA']", "lower case"),
        ("r.toml", "[[rule]]\nid = 'idle'", "checks nothing"),
        ("r.toml", "[rule]\nid = 'one'", "double brackets"),
        ("r.toml", "", "holds no rule"),
        ("r.py", "def gpuemu_lint_rules(): return []", "hookimpl"),
        ("r.py", "import nowhere", "cannot load"),
        (
            "r.py",
            "import gpuemu, gpuemu_lint\n@gpuemu.hookimpl\n"
            "def gpuemu_lint_rules(): return [gpuemu_lint.Rule('odd', '', lambda k, b: 1 / 0)]",
            "rule 'odd' broke on crowd: ZeroDivisionError",
        ),
    ],
)
def test_a_broken_rule_pack_is_refused(refusal, roomy, name, text, cause):
    Path(name).write_text(text)
    assert cause in refusal(roomy, "--rules", name)


def test_sarif_points_at_source_lines(lint, baseline, tmp_path):
    (tmp_path / "my kernels").mkdir()
    Path("my kernels/k.ptx").write_text(HEADER + ptx_kernel(most_registers=24))
    report = lint("my kernels/k.ptx", "--baseline", baseline, "--sarif", "out.sarif")[1]
    document = json.loads(Path("out.sarif").read_text())
    (run,) = document["runs"]
    assert (document["version"], len(run["results"])) == ("2.1.0", len(report["findings"]))
    result = run["results"][0]
    assert all({"fullDescription", "help"} <= rule.keys() for rule in run["tool"]["driver"]["rules"])
    assert len({str(each["partialFingerprints"]) for each in run["results"]}) == len(run["results"]) > 2
    assert run["tool"]["driver"]["rules"][result["ruleIndex"]]["id"] == result["ruleId"] == "spills"
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "my%20kernels/k.ptx", "uriBaseId": "SRCROOT"},
        "region": {"startLine": 4},
    }
