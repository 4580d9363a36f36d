"""The corpus against its records: what a GPU said of its kernels, and what docs/evidence.md says."""

from collections import Counter

import pytest

import gpuemu
from benchmarks import studies
from benchmarks.corpus import measure, plan, records, report
from benchmarks.corpus.catalogue import BY_NAME, ENTRIES, Entry
from gpuemu_core.fuzz.campaign import Campaign
from gpuemu_core.model.options import Options

RECORDS = records.published()
# Each Triton variant is compiled by itself, so one fault and one control stand for their function.
SAMPLES = {
    (entry.module, entry.function, entry.grad, bool(entry.fault)): (entry.name, seed)
    for entry in ENTRIES
    if (seed := RECORDS.get("cuda", {}).get("samples", {}).get(entry.name))
}.values()


def campaign(name):
    entry = BY_NAME[name]
    options = Options.parse({**entry.options("emulated"), "engine": "ttir"})
    return Campaign(entry.kernel(), entry.op(), options, call_first=False)


def verdict_on(name, **recipe):
    subject = campaign(name)
    return subject.attempt(gpuemu.Case(subject.subject.op, **recipe)).verdict


def test_every_fault_has_its_twin():
    assert len(BY_NAME) == len(ENTRIES) and all(entry.twin in ENTRIES for entry in ENTRIES if entry.fault)


def test_the_docs_show_the_records():
    page = report.PAGE.read_text()
    assert page == report.written_into(page, RECORDS)


@pytest.mark.parametrize("device", RECORDS)
def test_a_record_covers_every_kernel_that_its_device_runs(device):
    expected = {entry.name for entry in ENTRIES if device == "emulated" or entry.language != "tf"}
    assert {*RECORDS[device]["faults"], *RECORDS[device]["controls"]} == expected


@pytest.mark.parametrize(("name", "seed"), SAMPLES)
def test_the_emulator_says_what_the_gpu_said(name, seed):
    result = campaign(name).run_seed(int(seed, 16))
    assert result.status == ("fail" if BY_NAME[name].fault else "pass") and result.kind != "crash", result


@pytest.mark.parametrize(
    ("name", "cause", "accumulator"),
    [
        ("triton_gelu_tanh_for_erf", "logic", None),
        ("triton_row_sum_half_accumulator", "precision", "reductions.py"),
    ],
)
def test_a_failure_says_which_kind_it_is(name, cause, accumulator):
    verdict = verdict_on(name, sizes={"...": [16], "H": 2000}, dtype="bfloat16")
    assert verdict.cause == cause
    assert (f"accumulator at {accumulator or ''}" in str(verdict.details)) == bool(accumulator)


def test_a_half_accumulator_in_cuda_is_caught_by_its_ptx():
    verdict = verdict_on("cuda_row_sum_half_accumulator", sizes={"...": [16], "H": 2000}, dtype="bfloat16")
    assert verdict.kind == "mismatch" and "accumulator at rows.cu:" in str(verdict.details)


@pytest.mark.parametrize("leading", [[], [2, 3]])
@pytest.mark.parametrize("name", ["triton_row_sum_plain", "triton_softmax_backward_plain"])
def test_a_wrapper_of_rows_takes_any_rank(name, leading):
    assert verdict_on(name, sizes={"...": leading, "H": 20}).ok


def test_attention_wholly_in_bfloat16_passes_on_scores_in_the_hundreds():
    assert campaign("torch_attention_composite").run_seed(0x62FAD5B6AA7304D0).status == "pass"


def test_controls_share_their_cases_evenly_on_successive_seeds():
    tasks = list(plan.tasks(ENTRIES, ["default"], seed=7, campaigns=2, control_cases=100_000))
    campaigns = Counter(name for _, name, _ in tasks)
    controls = [campaigns[entry.name] for entry in ENTRIES if not entry.fault and entry.framework == "torch"]
    assert len(set(tasks)) == len(tasks) and len(set(controls)) == 1
    assert 1000 <= sum(controls) < 1000 + len(controls)
    assert [seed for _, name, seed in tasks if name == "triton_l2norm_no_root"] == [7, 8]


def test_a_false_alarm_is_counted_and_can_be_made_again(monkeypatch, tmp_path):
    """A faulty kernel stands in for a control that fails."""
    name, kernel = "triton_l2norm_plain", BY_NAME["triton_l2norm_no_root"].kernel()
    monkeypatch.setattr(Entry, "kernel", lambda _: kernel)
    monkeypatch.setattr(measure, "SHARED_CASES", 2)
    monkeypatch.setattr(studies, "WORK", tmp_path)
    rows = {(part, name, 0): measure.work("emulated", part, name, 0) for part in ("shared", "allclose")}
    rows["default", name, 0] = {**rows["shared", name, 0], "letters": "F.?r", "alarms": []}
    record = records.summarise({task: {**row, "seconds": 0} for task, row in rows.items()}, 0)
    tables = report.tables({"emulated": record})
    assert "that fail | 1 of 4 |" in tables["headline"] and "judged | 50.0% of 4 |" in tables["headline"]
    assert f"| {name} | shared | 0 | mismatch |" in tables["false alarms"] and "loosened" in tables["rules"]
    alarm = record["alarms"][f"{name} shared 0 1"]
    assert verdict_on(name, **alarm["recipe"], inputs=alarm["scalars"]).message == alarm["message"]


def test_recall_counts_every_case_and_devices_are_compared_on_the_same_ones():
    name = "triton_relu_floor_grid"
    empty = records.summarise({}, 0)
    emulated = {**empty, "faults": {name: ["..F?", "r..."]}, "shared": {name: "aF bF c. dF"}}
    gpu = {**empty, "faults": {name: ["...."]}, "shared": {name: "b. aF c. eF"}}
    tables = report.tables({"emulated": emulated, "cuda": gpu})
    assert "kernel that fail | 50.0% of 2 | 0.0% of 1 |" in tables["headline"]
    assert "kernels that fail | 12.5% of 8 | 0.0% of 4 |" in tables["headline"]
    assert "Cases that fail on both or on neither | 2 of 3 |" in tables["agreement"]
    assert f"only emulated | 1 | {name} (1) |" in tables["agreement"]
    assert f"one only | 1 | {name} |" in tables["agreement"]


def test_a_cuda_file_is_pointed_to_the_commands_that_can_check_it(cli, monkeypatch):
    monkeypatch.chdir(studies.ROOT)
    status, _, err = cli("fuzz", "benchmarks/corpus/kernels/rows.cu:softmax", "--op", "softmax")
    assert status == 2 and all(f"gpuemu {command}" in err for command in ("run", "cases", "check"))


def test_the_frameworks_own_float16_functions_that_are_widened_need_it():
    import jax
    import numpy as np
    import torch

    zeros = np.zeros(65537, np.float16)
    assert np.isinf(jax.jit(jax.nn.logsumexp)(zeros)) and torch.from_numpy(zeros).logsumexp(0).isinf()
    _, pullback = jax.vjp(jax.nn.softmax, np.zeros((1, 4096), np.float16))
    assert (
        pullback(np.ones((1, 4096), np.float16))[0] == 2.0**-12
    ).all()  # A softmax's rows sum to one, so it is 0.
