"""What a verdict on files says of itself: a crash, its scope, and what it could not see."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import gpuemu
from gpuemu_core.exchange.rejections import observed
from tests.exchange.programs import answer, checked, facts, places, softmax

CRASHES = [
    "CUDA error: an illegal memory access was encountered",
    "misaligned address",
    "unspecified launch failure",
    "invalid configuration argument",
    "too many resources requested for launch",
    "device-side assert triggered",
    "k.cu:9: void k(): block: [0,0,0], thread: [31,0,0] Assertion `i < n` failed.",
    "cudaErrorInvalidValue",
    "CUDA_ERROR_ILLEGAL_ADDRESS",
    "CUBLAS_STATUS_EXECUTION_FAILED",
    "hipErrorLaunchFailure",
    "HIP error: invalid device function",
    "Memory access fault by GPU node-2",
    "Segmentation fault (core dumped)",
    "killed by signal 11",
    "exit code 139",
    "GPUassert: invalid argument relu.cu 42",
    "kernel failed: invalid device function",
    "cudaMemcpy failed: invalid argument",
    "cuLaunchKernel returned 700",
    "CUDA_CHECK(cudaDeviceSynchronize()) failed with code 719",
    "uncorrectable ECC error encountered",
    "hardware stack error",
    "========= COMPUTE-SANITIZER\n========= Invalid __global__ read of size 4 bytes",
    "==1==ERROR: AddressSanitizer: heap-buffer-overflow",
    "this shape is not supported: cudaErrorIllegalAddress",
    "note\n" * 200 + "CUDA error 700",
]
REFUSALS = [
    "",
    "only float32 is supported",
    "H must be a multiple of 8",
    "misaligned rows are not supported",
    "invalid configuration: H must be at most 1024",
    "needs 200 KB of shared memory; the limit is 48 KB",
    "Assertion `H % 8 == 0' failed.",
    "CUBLAS_STATUS_NOT_SUPPORTED",
    "CUDA error: operation not supported",
    "invalid argument: H must be even",
    "cuBLAS has no kernel for this dtype",
    "the signal has fewer than 16 samples",
    "needs CUDA 12\n========= ERROR SUMMARY: 0 errors",
]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def reject(place, reason, encoding="utf-8"):
    (place / "outputs.safetensors").unlink()
    (place / "rejected.txt").write_text(reason, encoding)


@pytest.mark.parametrize("text", [*CRASHES, *REFUSALS], ids=lambda text: text[-30:])
def test_a_device_error_is_a_crash_and_a_limit_is_a_refusal(text):
    seen = observed(text)
    assert (seen.error is not None, seen.refusal is not None) == (text in CRASHES, text in REFUSALS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_reported_crash_fails_is_stored_and_is_not_hidden_by_an_output(cli, encoding):
    cli("cases", "softmax", "-n", 6, "--dim", "H=2..40")
    answer("cases", softmax)
    reject(places("cases")[0], CRASHES[0], encoding)
    (places("cases")[1] / "rejected.txt").write_text(CRASHES[1])
    status, result = checked(cli, "cases")
    assert (status, [failure["kind"] for failure in result["failures"]]) == (1, ["crash"] * 2)
    status, out, _ = cli("reproduce", result["failures"][0]["seed"])
    assert status == 1 and CRASHES[0] in out


def test_a_machine_without_memory_neither_accuses_nor_passes(cli):
    cli("cases", "softmax", "-n", 6, "--dim", "H=2..40")
    answer("cases", softmax)
    reject(places("cases")[0], "CUDA error: out of memory")
    status, result = checked(cli, "cases")
    assert (status, result["failed"], result["rejected"]) == (3, 0, 0)


@pytest.mark.parametrize(
    ("asked", "fact", "value", "status"),
    [
        (["--dtype", "fp32,bf16", "--dim", "H=2..40"], "dtype", "bfloat16", 3),
        (["--dim", "H=8,24"], "size.H", "24", 3),
        (["--dim", "H=2..40"], "dtype", "bfloat16", 0),
    ],
)
def test_what_was_asked_for_must_be_judged(cli, asked, fact, value, status):
    cli("cases", "softmax", "-n", 12, *asked)
    answer("cases", softmax)
    assert cli("check", "cases")[0] == 0
    for place in places("cases"):
        if facts(place)[fact] == value:
            reject(place, "not supported")
    found, out, _ = cli("check", "cases")
    assert found == status and "Judged: " in out
    assert (f"{value} was never judged" if status else f"Refused: {value}") in out


def test_an_older_folder_asks_for_its_dtypes(cli):
    cli("cases", "softmax", "-n", 8, "--dtype", "fp32,bf16", "--dim", "H=2..40")
    manifest = json.loads(Path("cases/cases.json").read_text())
    del manifest["asked"], manifest["options"]["dims"]
    Path("cases/cases.json").write_text(json.dumps(manifest))
    answer("cases", softmax)
    for place in places("cases"):
        if facts(place)["dtype"] == "bfloat16":
            reject(place, "not supported")
    assert checked(cli, "cases")[1]["scope"]["missing"] == ["bfloat16 was never judged"]


def test_every_listed_size_gets_a_case_that_meets_the_constraints(cli):
    sizes = ["--dim", "H=8,16,24,32,40", "--dtype", "fp16,fp32"]
    assert cli("cases", "softmax", "-n", 1, *sizes)[0] == 0
    assert {facts(place)["size.H"] for place in places("cases")} == {"8", "16", "24", "32", "40"}
    answer("cases", softmax)
    assert cli("check", "cases")[0] == 0
    cli("cases", "softmax", "-n", 9, "--dim", "H=1..500", "--constraint", "H % 7 == 3", "-o", "other")
    assert {int(facts(place)["size.H"]) % 7 for place in places("other")} == {3}


X = np.random.default_rng(0).normal(size=(8, 256)).astype(ml_dtypes.bfloat16)
WIDE = X.astype(np.float32)
SILU = WIDE / (1 + np.exp(-WIDE))
TRUNCATED = (SILU.view(np.uint32) >> 16).astype(np.uint16).view(X.dtype)


def test_a_pass_that_needed_the_kernel_to_be_unseen_says_so(cli):
    verdict = gpuemu.check("silu", X, TRUNCATED)
    assert verdict.ok and "output_only" in verdict.rules
    assert "only the output" in str(verdict) and verdict.warnings == (verdict.message,)
    assert gpuemu.check("silu", X, TRUNCATED, precision="float32").kind == "mismatch"
    np.save("x.npy", X)
    np.save("y.npy", TRUNCATED)
    status, out, _ = cli("check", "--op", "silu", "--input", "x.npy", "--output", "y.npy")
    assert status == 0 and f"warning: {verdict.message}" in out


def test_a_term_that_a_long_sum_can_hide_is_mentioned():
    x = np.ones((1, 60000), np.float32)
    verdict = gpuemu.check("sum", x, x[:, 1:].sum(-1))
    assert verdict.ok and "long_sum" in verdict.rules and "only the output" in verdict.warnings[0]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_a_result_that_is_right_in_float32_gets_no_such_note(dtype):
    a = np.random.default_rng(1).normal(size=(64, 2048)).astype(dtype)
    wide = a.astype(np.float32)
    centred = wide - wide.mean(-1, keepdims=True)
    for op, inputs, result in [
        ("silu", a, wide / (1 + np.exp(-wide))),
        ("gelu_tanh", a, wide / 2 * (1 + np.tanh(0.7978845608 * (wide + 0.044715 * wide**3)))),
        ("layernorm", a, centred / np.sqrt(wide.var(-1, keepdims=True) + 1e-5)),
        ("matmul", (a, a.T), wide @ wide.T),
    ]:
        verdict = gpuemu.check(op, inputs, result.astype(dtype))
        assert (str(verdict), verdict.warnings) == ("pass", ()) and "output_only" not in verdict.rules
