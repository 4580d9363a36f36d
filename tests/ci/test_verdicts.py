"""What the gate says of a project, and that nothing unchecked passes."""

import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from gpuemu_core.ci import checking
from gpuemu_core.store.failures import Store, read_snapshot
from tests.ci.support import GOOD, HOSTILE, PRELUDE, TAIL, by_name, run_shell, source, start, statuses


def test_a_right_project_passes_from_any_of_its_folders(project, monkeypatch):
    project.kernels("src/a.py", one=GOOD, two=GOOD)
    monkeypatch.chdir("src")
    status, entries = project.ci("--output", "result.json")
    assert (status, project.run["ok"], project.run["format"]) == (0, True, 1)
    assert [(e["id"], e["passed"]) for e in entries.values()] == [("src/a.py:one", 8), ("src/a.py:two", 8)]
    assert entries["one"]["coverage"]["dtypes"] == {"float32": 8}
    assert "a real GPU: it ran on the CPU" in entries["one"]["gaps"]
    assert (project.root / "src/result.json").exists()


def test_broken_kernels_hide_no_others(project):
    project.kernels(good=GOOD, tail=TAIL, picky="assert x.shape[1] == 5, 'shape must be 5'")
    project.kernels("dies.py", dies="if x.shape[1] == 70: os.kill(os.getpid(), signal.SIGSEGV)\n" + GOOD)
    project.write("raises.py", PRELUDE + "1 / 0\n@gpuemu.validate(OP)\ndef raises(x): ...")
    project.write("exits.py", PRELUDE + "os._exit(0)\n@gpuemu.validate(OP)\ndef exits(x): ...")
    project.write("syntax.py", PRELUDE + "@gpuemu.validate(OP)\ndef syntax(x: ...")
    status, entries = project.ci()
    assert status == 1
    assert statuses(entries) == {
        **dict.fromkeys(("raises", "exits", "syntax.py"), "error"),
        "good": "pass",
        "tail": "fail",
        "dies": "fail",
        "picky": "inconclusive",
    }
    assert "ZeroDivisionError" in entries["raises"]["message"]
    assert list(entries["dies"]["kinds"]) == ["crash"]


def test_no_kernels_is_not_a_pass(project, cli):
    status, out, _ = cli("ci")
    assert status == 3 and "found no kernel" in out and "NOT A PASS" in out


def test_a_kernel_that_cannot_load_is_not_a_pass_even_if_it_is_known_to_fail(project):
    project.kernels(good=GOOD)
    project.write("bad.py", PRELUDE + "1 / 0\n@gpuemu.validate(OP)\ndef bad(x): ...")
    project.settings('[tool.gpuemu.ci.known_failures]\nbad = "wrong"')
    status, entries = project.ci()
    assert (status, statuses(entries)) == (3, {"bad": "error", "good": "pass"})


def test_an_import_that_hangs_costs_only_its_kernels(project, monkeypatch):
    monkeypatch.setattr(checking, "STALL_SECONDS", 0)
    project.kernels(good=GOOD)
    project.write("hangs.py", PRELUDE + "time.sleep(600)\n@gpuemu.validate(OP)\ndef hangs(x): ...")
    project.settings("[tool.gpuemu.ci.kernels]\nhangs = { timeout = 0.1 }")
    status, entries = project.ci()
    assert (status, statuses(entries)) == (3, {"hangs": "error", "good": "pass"})
    assert "did not return within 2 s" in entries["hangs"]["message"]


def test_known_failures(project, cli):
    project.kernels(tail=TAIL, mended=GOOD)
    project.settings('[tool.gpuemu.ci.known_failures]\ntail = "no mask yet"\n"k.py:mended" = "was wrong"')
    status, out, _ = cli("ci")
    assert status == 0
    assert "KNOWN FAILURE k.py:tail" in out and "reason: no mask yet" in out
    assert "now passes, so take it out of known_failures (its reason was: was wrong)" in out

    project.settings('[tool.gpuemu.ci.known_failures]\ntail = { reason = "it crashes", kinds = ["crash"] }')
    status, entries = project.ci()
    assert status == 1 and "but not with mismatch" in entries["tail"]["message"]


def test_a_declared_kernel_that_is_not_checked_is_no_pass_unless_it_is_skipped(project, cli, monkeypatch):
    project.kernels(good=GOOD, slow=GOOD)
    project.write("bare.py", "import gpuemu\n@gpuemu.validate('relu')\n@triton.jit\ndef bare(x_ptr): ...")
    project.write("live.py", "import gpuemu\n@gpuemu.validate(reference=abs)\ndef live(x): return abs(x)")
    skip = '[tool.gpuemu.ci.skip]\nslow = "needs an H100"\n'
    project.settings(skip + '[tool.gpuemu.ci.known_failures]\nbare = "wrong"')
    status, entries = project.ci("--output", "run.json")
    assert status == 3 and "[tool.gpuemu.ci.skip]" in project.run["objections"][0]
    assert statuses(entries) == {"good": "pass", **dict.fromkeys(("bare", "live", "slow"), "not_covered")}
    assert entries["slow"]["message"] == "skipped: needs an H100"

    # A file without the key `required` says the same.
    Path("old.json").write_text(re.sub(r'"required": \w+, ', "", Path("run.json").read_text()))
    with monkeypatch.context() as github:
        github.setenv("GITHUB_ACTIONS", "true")
        for name in ("run.json", "old.json"):
            status, out, _ = cli("merge", name, "--junit", "j.xml", "--report", "r.html")
            tags = {case.get("name"): case[0].tag for case in ElementTree.parse("j.xml").iter("testcase")}
            assert (status, tags["bare"], tags["live"], tags["slow"]) == (3, "error", "error", "skipped")
            assert "::error file=bare.py" in out and "::warning file=k.py" in out
            assert "<strong>NOT A PASS" in Path("r.html").read_text()

    project.settings(skip + 'bare = "checked live"\nlive = "so is this"')
    assert project.ci()[0] == 0 and project.ci("--strict")[0] == 3
    project.settings(skip + 'good = "so does this"')
    assert project.ci()[0] == 3 and project.run["objections"] == ["no kernel was checked"]


def test_a_kernel_that_needs_what_is_not_here_is_no_pass(project):
    project.kernels(
        good=GOOD, gpu="raise RuntimeError('Found no NVIDIA driver')", lazy="import no_such_module"
    )
    (project.root / "wide.py").write_text(source(wide=GOOD), "utf-16")
    project.settings('[tool.gpuemu.ci.known_failures]\ngpu = "wrong"')
    status, entries = project.ci()
    assert (status, statuses(entries)) == (
        3,
        {"good": "pass", **dict.fromkeys(("gpu", "lazy", "wide.py"), "error")},
    )
    assert "save it as UTF-8" in entries["wide.py"]["message"]


def test_a_known_failure_does_not_hide_what_was_not_checked(project):
    project.kernels(picky="assert x.shape[1] != 64\n" + TAIL, broken="return x.reshape(7, 7)")
    project.settings('[tool.gpuemu.ci.known_failures]\npicky = "no mask"\nbroken = "no mask"')
    status, entries = project.ci()
    assert (status, set(statuses(entries).values())) == (3, {"inconclusive"})
    assert "H=64 was never judged" in entries["picky"]["message"] and entries["picky"]["failed"]
    assert "no call returned" in entries["broken"]["message"]


def test_the_gate_runs_the_cases_of_fuzz_and_states_their_scope(project, cli):
    project.kernels(good=GOOD, picky="assert x.shape[1] != 64\n" + GOOD)
    status, entries = project.ci("-n", 3, "--report", "r.html")
    assert (status, statuses(entries)) == (3, {"good": "pass", "picky": "inconclusive"})
    for name, entry in entries.items():
        alone = json.loads(cli("fuzz", name, "-n", 3, "--json")[1])
        assert all(entry[key] == alone[key] for key in ("ok", "passed", "rejected", "scope"))
    page = Path("r.html").read_text()
    assert '<p class="scope">Judged: float32; rank 2' in page and "<li>H=64 was never judged" in page


def test_a_stored_failure_that_cannot_be_judged_is_not_fixed(project, cli):
    op = 'gpuemu.Op("x[B, H] -> [B, H]", lambda x: 2 * x, name="twice", dims={"H": range(1, 80)}, dtypes=["float32"])'

    def write(body):
        project.write(
            "k.py", source(k=body).replace("@gpuemu.validate(OP)", f"OP = {op}\n@gpuemu.validate(OP)")
        )

    write("return x + x + 1e3 * (1 + np.abs(x).max()) * (x.shape[1] == 70)")
    assert cli("fuzz", "k", "--dim", "H=70", "-n", 2)[0] == 1
    stored = Store().paths()
    for body, expected in [("assert x.shape[1] != 70\n" + GOOD, 3), (GOOD, 0)]:
        write(body)
        assert (project.ci()[0], cli("reproduce", stored[0])[0]) == (expected, expected)
    assert Store().paths() == stored
    stored[0].write_bytes(stored[0].read_bytes()[:50])
    status, entries = project.ci()
    assert status == 3 and "not known to be fixed" in entries["k"]["message"]


def test_a_failure_from_a_gpu_is_not_fixed_by_passing_here(project, cli):
    project.kernels(k="return x + x + 1e3 * (1 + np.abs(x).max()) * os.path.exists('gpu')")
    project.write("gpu", "")
    assert cli("fuzz", "k", "-n", 1)[0] == 1
    Path("gpu").unlink()
    store = Store()
    for record in store.listing().records:
        store.save(replace(record, header=replace(record.header, device="cuda")), read_snapshot(record))
    assert project.ci()[0] == 3
    assert [cli(command, record.path, "--device", "cpu")[0] for command in ("reproduce", "minimize")] == [
        3,
        3,
    ]


def test_settings_name_undecorated_kernels_and_options_for_one(project):
    project.kernels(good=GOOD)
    project.write("plain.py", "import numpy as np\ndef clip(x): return np.where(x > 0, x, np.zeros_like(x))")
    project.settings('[tool.gpuemu.ci.kernels]\n"plain.py:clip" = "relu"\ngood = { iterations = 5 }')
    status, entries = project.ci()
    assert (status, entries["good"]["passed"], entries["clip"]["header"]["op"]) == (0, 5, "relu")
    assert entries["clip"]["command"] == "gpuemu fuzz plain.py:clip --op relu"


def test_a_replay_command_works_in_a_clone_without_the_store(project, cli):
    project.kernels(tail=TAIL)
    failure = project.ci()[1]["tail"]["failures"][0]
    shutil.rmtree(Store().root)
    status, out, _ = cli(*shlex.split(failure["replay"])[1:])
    assert status == 1 and failure["message"] in out


def test_a_replay_command_keeps_a_kernels_own_options(project, cli):
    project.kernels(close="return np.nextafter(x + x, np.float32(np.inf))")
    project.settings("[tool.gpuemu.ci.kernels]\nclose = { atol = 0, rtol = 0 }")
    failure = project.ci()[1]["close"]["failures"][0]
    assert cli(*shlex.split(failure["replay"])[1:])[0] == 1


def test_stored_failures_are_replayed_first(project, cli):
    rare = "count('order'); return x + x + 1e3 * (1 + np.abs(x).max()) * (x.shape[1] == 70)"
    project.kernels("a.py", first="assert count('order') > 1; " + GOOD)
    project.kernels("z.py", rare=rare)
    assert cli("fuzz", "z.py:rare", "-n", 20, "--seed", 5)[0] == 1
    stored = len(Store().paths())
    Path(project.root, "../calls/order").unlink()
    project.settings('dim = "H=32"')
    status, entries = project.ci("-n", 1)
    assert (status, statuses(entries)) == (1, {"first": "pass", "rare": "fail"})
    assert (entries["rare"]["failed"], entries["rare"]["still_failing"]) == (0, stored)

    project.kernels("z.py", rare="count('order'); " + GOOD)
    status, entries = project.ci("-n", 1)
    assert (status, entries["rare"]["replayed"], entries["rare"]["still_failing"]) == (0, stored, 0)


def test_stored_failures_of_other_kernels(project, cli):
    project.kernels(good=GOOD)
    project.write("plain.py", PRELUDE + f"def plain(x): {TAIL}")
    assert cli("fuzz", "plain.py:plain", "--op", "OP")[0] == 1
    status, entries = project.ci()
    assert (status, entries["plain"]["status"]) == (1, "fail")
    project.write("plain.py", "1 / 0")
    status, entries = project.ci()
    assert (status, entries["plain"]["status"]) == (3, "inconclusive")

    store = Store()
    record = store.listing().records[0]
    for kernel in (HOSTILE.replace("\ud800", ""), "k.py:good"):
        header = replace(record.header, kernel=kernel, target=None)
        store.save(replace(record, header=header, origin="live"), read_snapshot(record))
    (store.folder / "0x1-cut.safetensors").write_bytes(record.path.read_bytes()[:50])
    (project.root / "plain.py").unlink()
    status, entries = project.ci()
    assert status == 0 and entries["good"]["replayed"] == 0
    messages = [entry["message"] for entry in entries.values() if entry["status"] == "not_covered"]
    assert len(messages) == 4
    for words in ("no longer exists", "how to load", "truncated"):
        assert any(words in message for message in messages)


def test_a_failure_of_a_live_call_is_replayed_at_its_shapes(project):
    project.write(
        "k.py",
        "import gpuemu\n@gpuemu.validate(reference=lambda x: 2 * x)\ndef k(x): return x * (2 + (len(x) == 777))",
    )
    run_shell("python -c 'import gpuemu, k, numpy; k.k(numpy.ones(777, numpy.float32)); gpuemu.flush()'")
    status, entries = project.ci()
    assert (status, entries["k"]["still_failing"]) == (1, 1)


def test_an_old_experiment_with_another_op_or_tolerance_is_no_alarm(project, cli):
    project.kernels(good="return (x.astype(np.float64) * (2 + 3e-7)).astype(x.dtype)")
    assert cli("fuzz", "k.py:good", "--atol", 0, "--rtol", 0)[0] == 1
    assert cli("fuzz", "k.py:good", "--op", "relu", "--dtype", "float32")[0] == 1
    status, entries = project.ci()
    assert status == 0 and entries["good"]["replayed"]
    assert any("judged as relu" in gap for gap in entries["good"]["gaps"])


def test_gates_of_plugins_run_in_processes_of_their_own(project, tmp_path, monkeypatch):
    plugin = tmp_path / "site"
    (plugin / "house-1.dist-info").mkdir(parents=True)
    (plugin / "house-1.dist-info/METADATA").write_text("Name: house\nVersion: 1\n")
    (plugin / "house-1.dist-info/entry_points.txt").write_text("[gpuemu]\nhouse = house\n")
    (plugin / "house.py").write_text(
        "import os, gpuemu\n"
        "from gpuemu_core.plugin.ci import Gate, GateFinding, GateResult\n"
        "@gpuemu.hookimpl\n"
        "def gpuemu_ci_gates(root):\n"
        "    yield Gate('raises', lambda: 1 / 0)\n"
        "    yield Gate('dies', lambda: os._exit(0))\n"
        "    yield Gate('finds', lambda: GateResult('fail', 'bad', [GateFinding('error', 'x', root / 'k.py', 4)]))\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(plugin))
    project.kernels(good=GOOD)
    process = start("ci", "--json")
    entries = by_name(json.loads(process.communicate()[0]))
    assert process.returncode == 1
    assert statuses(entries) == {"good": "pass", "raises": "error", "dies": "error", "finds": "fail"}
    assert entries["finds"]["findings"] == [{"level": "error", "message": "x", "file": "k.py", "line": 4}]


def test_lint_runs_where_there_is_a_baseline(project, cli):
    ptx = (
        ".version 8.0\n.target sm_80\n.address_size 64\n.visible .entry fill(.param .u64 p) {\n"
        ".reg .b64 %a; .reg .f32 %f; .reg .f64 %d;\nld.param.u64 %a, [p]; ld.global.f32 %f, [%a];\n"
        "STEP\nst.global.f32 [%a], %f; ret;\n}\n"
    )
    project.kernels(good=GOOD)
    project.write("fill.ptx", ptx.replace("STEP", "add.f32 %f, %f, %f;"))
    assert cli("lint", "fill.ptx", "--save-baseline", "lint-baselines/fill.json")[0] == 0
    assert project.ci()[0] == 0 and [gate["status"] for gate in project.run["gates"]] == ["pass"]
    project.write(
        "fill.ptx", ptx.replace("STEP", "cvt.f64.f32 %d, %f; sqrt.rn.f64 %d, %d; cvt.rn.f32.f64 %f, %d;")
    )
    assert project.ci()[0] == 1 and project.run["gates"][0]["findings"]


@pytest.mark.parametrize(
    ("settings", "arguments", "words"),
    [
        ("budgt = 3", [], "did you mean 'budget'"),
        ('known_failures = ["a"]', [], "must be a table"),
        ('known_failures.good = " "', [], "needs a reason"),
        ("known_failures.good = { kinds = [] }", [], "needs a reason"),
        ('known_failures.good = { reason = "r", kinds = "mismach" }', [], "did you mean 'mismatch'"),
        ('known_failures.god = "r"', [], "did you mean 'good'"),
        ('skip.twin = "r"', [], "2 kernels are called 'twin'"),
        ("kernels.good = { iteration = 3 }", [], "did you mean 'iterations'"),
        ("strict = 1", [], "true or false"),
        ("", ["--budget", "soon"], "such as 90s"),
        ("", ["--budget", "0"], "such as 90s"),
        ("", ["--jobs", "0"], "jobs must be"),
        ("", ["--shard", "0/2"], "I from 1 to N"),
        ("", ["--shard", "3/2"], "I from 1 to N"),
        ("", ["--executor", "rey"], "did you mean 'ray'"),
        ("", ["--gpus", "1"], "need --executor ray"),
        ("", ["--gpus", "1.5"], "--gpus must be"),
        ("", ["--sign", "key"], "needs --report"),
        ("", ["--report", "r.html", "--sign", "key"], "cannot read key"),
        ("", ["--report", "k.py"], "not an earlier output"),
        ("", ["--junit", "."], "not an earlier output"),
        ("", ["--junit", "k.py/j.xml"], "cannot write"),
        ("", ["--junit", "same", "--output", "./same"], "two outputs"),
    ],
)
def test_bad_input_is_refused_before_any_kernel_runs(project, cli, settings, arguments, words):
    project.kernels(good="count('good'); " + GOOD, twin=GOOD)
    project.kernels("other.py", twin=GOOD)
    project.settings(f"[tool.gpuemu.ci]\n{settings}")
    status, out, err = cli("ci", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1) and words in err
    assert not project.calls("good") and (project.root / "k.py").read_text().startswith(PRELUDE)


def test_the_decorator_is_found_under_a_projects_own_names(project):
    wrong = "def {}(x):\n    return x + 1\n"
    project.write("compat.py", "from gpuemu import validate\n")
    project.write(
        "a.py", PRELUDE + "from compat import validate\n@validate(OP)\n" + wrong.format("passed_on")
    )
    project.write("b.py", PRELUDE + "checked = gpuemu.validate(OP)\n@checked\n" + wrong.format("preset"))
    project.write("c.py", "from json import loads as validate\n@validate\n" + wrong.format("unrelated"))
    assert statuses(project.ci()[1]) == {"passed_on": "fail", "preset": "fail"}


def test_a_failure_that_no_seed_makes_is_replayed_from_its_snapshot(project, cli):
    op = 'gpuemu.Op("x[B, H] -> [B, H]", np.negative, dims={"B": 2})'
    body = "assert x.dtype == 'float32' or x.shape[1] == 5120\n    return x if x.dtype != 'float32' else -x"
    project.write(
        "rare.py", f"import numpy as np, gpuemu\n@gpuemu.validate({op})\ndef rare(x):\n    {body}\n"
    )
    (failure,) = project.ci()[1]["rare"]["failures"]
    assert failure["replay"].endswith(".safetensors") and cli(*shlex.split(failure["replay"])[1:])[0] == 1
