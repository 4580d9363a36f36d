"""The rules and the pairing of kernels, on synthetic figures."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuemu_core.base.errors import UsageError
from gpuemu_core.plugin.hooks import manager
from gpuemu_lint import baseline, gate
from gpuemu_lint.matching import match
from gpuemu_lint.policy import Allowance, PolicyTable, parse_policy
from gpuemu_lint.recipe import Recipe
from gpuemu_lint.rules import BUILT_IN
from tests.lint.support import synthetic

SINE = {"I2F.F64.S64": 2, "DMUL": 2, "F2F.F32.F64": 2}


def findings(rules, after, before=None):
    row = gate.Row(after, before and before.key, before and before.metrics)
    return gate.judge([row], list(rules), has_baseline=before is not None, strict=False)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({"HMMA.16816": 8}, {"FFMA": 8}, "lost-tensor-cores"),
        ({"HGMMA.64x64x16": 8}, {"HMMA.16816": 64}, "lost-tensor-cores"),
        ({"HMMA.16816": 64, "FFMA": 50}, {"HMMA.16816": 32, "FFMA": 2000}, "lost-tensor-cores"),
        ({"HMMA.16816": 64, "FFMA": 50}, {"HMMA.16816": 32, "FFMA": 60}, ""),
        ({"LDG.E.128": 2}, {"LDG.E.128": 1, "LDG.E": 4}, "lost-vector-loads"),
        ({"LDG.E": 2}, {"LDG.E.U16": 4}, "lost-vector-loads"),
        ({"UTMALDG.2D": 2}, {"LDGSTS.E.128": 8}, "lost-vector-loads"),
        ({"LDGSTS.E.128": 8}, {"UTMALDG.2D": 2, "LDG.E": 1}, ""),
        ({"LDG.E.128": 8}, {"LDG.E.128": 4}, ""),
        ({"LDG.E.128": 8}, {"LDG.E.128": 8, "LDG.E": 30}, ""),
        ({"LDG.E.128": 8}, {"LDG.E.128": 4, "LDG.E": 1}, ""),
        ({"LDG.E": 8}, {"LDG.E.128": 2}, ""),
        ({"FFMA": 1}, SINE, ""),
        (SINE, {**SINE, "F2F.F64.F32": 1, "DADD": 1}, "stray-fp64"),
        ({"FFMA": 1}, {"DFMA": 1}, "stray-fp64"),
        ({"DFMA": 1}, {"DFMA": 9}, ""),
    ],
)
def test_instruction_rules(before, after, expected):
    found = findings(BUILT_IN, synthetic(sass=after), synthetic(sass=before))
    assert [finding.rule for finding in found] == expected.split()


def test_a_block_that_cannot_fit_is_named():
    (finding,) = findings(BUILT_IN, synthetic(arch="sm_86", dynamic_shared_bytes=101377))
    assert (finding.rule, finding.level) == ("cannot-launch", "warning")
    assert not findings(BUILT_IN, synthetic(arch="sm_86", dynamic_shared_bytes=101376))


def test_drift_knows_which_way_is_worse():
    rules = list(parse_policy({"drift": {"registers": "10% + 1", "occupancy": 0}}, "test").rules())
    assert not findings(rules, synthetic(registers=23), synthetic(registers=20))
    assert not findings(rules, synthetic(registers=20), synthetic(registers=200))
    assert len(findings(rules, synthetic(registers=24), synthetic(registers=20))) == 1
    assert "occupancy went from 100 to 75" in findings(rules, synthetic(registers=33), synthetic())[0].message


def test_instruction_patterns_stop_at_a_dot_and_need_their_listing():
    rules = list(parse_policy({"forbid": ["LDG", "div.*"]}, "test").rules())
    assert not findings(rules, synthetic(sass={"LDGSTS.E": 1}, ptx={"add.f32": 1}))
    both = findings(rules, synthetic(sass={"LDG.E": 1}, ptx={"div.rn.f32": 2}))
    assert [finding.level for finding in both] == ["error", "error"]
    assert [finding.level for finding in findings(rules, synthetic())] == ["unchecked"]


def paired(before, after):
    return match(*({kernel.key: kernel.metrics for kernel in side} for side in (before, after)))


def test_a_new_block_size_is_compared_with_the_old_one_on_the_same_case():
    cases = ("float16 64x1024", "float16 59x1001", "float32 64x1024")
    before = [synthetic("k", f"{case}, BLOCK=64", registers=20 + i) for i, case in enumerate(cases)]
    after = [synthetic("k", f"{case}, BLOCK=999", registers=90 - i) for i, case in enumerate(cases)]
    assert paired(before, after) == {new.key: old.key for old, new in zip(before, after, strict=True)}


def test_a_rename_hides_no_regression_and_strangers_are_not_paired():
    matmul = synthetic("matmul_kernel", sass={"HMMA": 64})
    assert paired([matmul], [synthetic("matmul_v2", sass={"FFMA": 999})]) == {"matmul_v2": "matmul_kernel"}
    assert paired([matmul], [synthetic("add_kernel", sass={"FADD": 4})]) == {}
    assert paired([synthetic("k", "float16 8")], [synthetic("k", "float32 8", registers=99)]) == {}


def test_numbered_twins_are_paired_by_their_figures():
    before = [synthetic("k", "f16", registers=30), synthetic("k", "f16, #2", registers=200)]
    assert paired(before, [synthetic("k", "f16", registers=200)]) == {"k[f16]": "k[f16, #2]"}


kernel_sets = st.lists(
    st.builds(
        synthetic,
        st.text("ab_<", min_size=1, max_size=3),
        st.text("f ,#2é", max_size=4),
        registers=st.integers(1, 255),
    ),
    unique_by=lambda kernel: kernel.key,
    max_size=5,
)


@settings(max_examples=40)
@given(kernel_sets, kernel_sets)
def test_pairing_is_one_to_one_and_finds_every_unchanged_kernel(before, after):
    pairs = paired(before, after)
    assert len(set(pairs.values())) == len(pairs)
    assert paired(after, after) == {kernel.key: kernel.key for kernel in after}


@settings(max_examples=20)
@given(kernel_sets.filter(bool))
def test_a_baseline_reads_back_as_it_was_saved(tmp_path_factory, kernels):
    folder = tmp_path_factory.mktemp("baseline")
    baseline.save(folder / "b.json", folder, Recipe("k.ptx", ("sm_90",)), kernels)
    loaded = baseline.load(folder / "b.json")
    assert (loaded.root, loaded.recipe) == (folder, Recipe("k.ptx", ("sm_90",)))
    assert loaded.architectures["sm_90"].kernels == {kernel.key: kernel.metrics for kernel in kernels}


@settings(max_examples=30)
@given(st.integers(0, 999), st.integers(0, 999))
def test_an_allowance_reads_back_as_it_is_shown(percent, amount):
    allowance = Allowance(percent, amount)
    assert parse_policy({"drift": {"registers": str(allowance)}}, "test").drift == {"registers": allowance}


POLICY_KEYS = ["format", *(field.name for field in dataclasses.fields(PolicyTable))]
words = st.sampled_from([*POLICY_KEYS, "id", "arch", "kernels", "registers", "sass", "fp64", "off", "9%", ""])
values = st.recursive(
    words | st.floats() | st.booleans(), lambda v: st.lists(v) | st.dictionaries(words, v), max_leaves=5
)


@settings(max_examples=60)
@given(st.dictionaries(st.sampled_from(POLICY_KEYS), values, max_size=2))
def test_any_toml_is_a_policy_or_one_clear_error(table):
    try:
        rules = list(parse_policy(table, "pack.toml").rules())
    except UsageError as error:
        assert str(error).startswith("pack.toml: ")
    else:
        assert all(finding.message for finding in findings(rules, synthetic(), synthetic()))


def test_a_pack_with_a_misspelt_hook_is_refused_with_its_name(refusal, roomy, tmp_path):
    hook = "@gpuemu.hookimpl\ndef {}():\n    return []\n"
    for names in (["gpuemu_lint_rule"], ["gpuemu_lint_rules", "gpuemu_lint_rule"]):
        (tmp_path / "pack.py").write_text("import gpuemu\n" + "".join(map(hook.format, names)))
        assert "pack.py: unknown hook 'gpuemu_lint_rule'; did you" in refusal(roomy, "--rules", "pack.py")


def test_no_pass_without_a_plugin_that_may_have_rules(refusal, roomy, monkeypatch):
    monkeypatch.setattr(manager(), "refusals", ["plugin 'rules' was not loaded"])
    assert "plugin 'rules' was not loaded" in refusal(roomy)
