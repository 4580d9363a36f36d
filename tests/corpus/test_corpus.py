"""The corpus against its records: what an H200 said of each kernel, and what docs/evidence.md says."""

import json

import pytest

import gpuemu
from benchmarks.corpus import measure, plan, report
from benchmarks.corpus.catalogue import BY_NAME, ENTRIES
from gpuemu_core.run.trial import try_case

EMULATED, GPU = (json.loads(path.read_text()) for path in report.RECORDS.values())
SETTING = measure.Setting(GPU["seed"], "emulated", as_dealt="aimed" not in GPU)
SEEN_ON_THE_GPU = [
    entry
    for entry in ENTRIES
    if entry.fault and entry.language in ("triton", "cuda") and entry.name != "cuda_row_sum_half_accumulator"
]


def names(entries):
    return [entry.name for entry in entries]


def campaign(name, count):
    subject = SETTING.subject(BY_NAME[name])
    return subject, list(SETTING.cases(subject, count, "campaign", name))


def test_the_corpus_is_as_large_as_the_docs_say():
    faults = [entry for entry in ENTRIES if entry.fault]
    assert len(BY_NAME) == len(ENTRIES) and all(entry.twin in ENTRIES for entry in faults)
    families, page = {entry.family for entry in ENTRIES}, " ".join(report.PAGE.read_text().split())
    assert f"{len(ENTRIES) - len(faults)} correct kernels and {len(faults)} faulty twins" in page
    assert f"{len(families)} ops" in page


def test_the_docs_show_the_records():
    page, tables = report.PAGE.read_text(), report.tables(EMULATED, GPU)
    assert all(table in page for table in tables.values())


def test_the_records_cover_every_kernel_that_their_device_runs():
    assert list(EMULATED["verdicts"]) == names(ENTRIES)
    assert list(GPU["verdicts"]) == names(e for e in ENTRIES if e.language != "tf")


@pytest.mark.parametrize("name", names(SEEN_ON_THE_GPU))
def test_a_fault_that_the_gpu_showed_is_caught_emulated(name):
    subject, cases = campaign(name, len(GPU["verdicts"][name]))
    on_gpu = [case for case, letter in zip(cases, GPU["verdicts"][name], strict=True) if letter == "F"]
    quickest_first = sorted(on_gpu, key=lambda case: subject.op.elements(case.sizes))
    verdicts = (try_case(subject, case).verdict for case in quickest_first)
    assert any(verdict.status == "fail" and verdict.kind != "crash" for verdict in verdicts)


@pytest.mark.parametrize(
    "name", names(e for e in ENTRIES if not e.fault and e.language in ("triton", "torch", "cuda"))
)
def test_a_control_passes_emulated_where_it_passed_on_the_gpu(name):
    subject, cases = campaign(name, 10)
    passed = [case for case, letter in zip(cases, GPU["verdicts"][name], strict=False) if letter == "."]
    middling = sorted(passed, key=lambda case: subject.op.elements(case.sizes))[len(passed) // 2]
    verdict = try_case(subject, middling).verdict
    assert verdict.ok, verdict


@pytest.mark.parametrize(
    ("name", "cause"),
    [("triton_gelu_tanh_for_erf", "logic"), ("triton_row_sum_half_accumulator", "precision")],
)
def test_a_failure_says_which_kind_it_is(name, cause):
    subject = SETTING.subject(BY_NAME[name])
    case = gpuemu.Case(subject.op, sizes={"...": [16], "H": 2000}, dtype="bfloat16")
    verdict = try_case(subject, case).verdict
    assert verdict.cause == cause
    assert ("accumulator at reductions.py:" in str(verdict.details)) == (cause == "precision")


def test_the_half_accumulator_that_the_gpu_missed_is_caught_by_its_ptx():
    subject = SETTING.subject(BY_NAME["cuda_row_sum_half_accumulator"])
    case = gpuemu.Case(subject.op, sizes={"...": [16], "H": 2000}, dtype="bfloat16")
    verdict = try_case(subject, case).verdict
    assert verdict.kind == "mismatch" and "accumulator at rows.cu:" in str(verdict.details)


def test_attention_wholly_in_bfloat16_passes_on_scores_in_the_hundreds():
    subject = SETTING.subject(BY_NAME["torch_attention_composite"])
    assert try_case(subject, gpuemu.Case.from_seed(subject.op, "0x62fad5b6aa7304d0")).verdict.ok


def test_every_part_of_the_study_runs_and_is_drawn(tmp_path):
    from benchmarks.corpus import plots

    entries = [BY_NAME["triton_l2norm_plain"], BY_NAME["triton_l2norm_no_root"]]
    measure.work(plan.tasks(entries, plan.PARTS, "emulated", most=2), SETTING, tmp_path)
    summary = report.summarise(tmp_path, SETTING)
    assert summary["verdicts"] == {"triton_l2norm_plain": "..", "triton_l2norm_no_root": "FF"}
    assert summary["rules"]["gpuemu"]["published"] == (2, 2)
    assert (
        "| triton_l2norm_no_root | published | fails | fails | 1; 100%"
        in report.tables(summary, None)["faults"]
    )
    plots.draw(summary, tmp_path / "plots")
    assert "NaN-injected" in (tmp_path / "plots" / "strategies.svg").read_text()


def test_a_cuda_file_is_pointed_to_the_commands_that_can_check_it(cli, monkeypatch):
    monkeypatch.chdir(report.HERE.parents[1])
    status, _, err = cli("fuzz", "benchmarks/corpus/kernels/rows.cu:softmax", "--op", "softmax")
    assert status == 2 and all(f"gpuemu {command}" in err for command in ("run", "cases", "check"))
