import itertools
import json

import numpy as np
import pytest

import gpuemu

SCALE = gpuemu.Op("x[B, H], w[H] -> [B, H]", lambda x, w: x * w, dims={"H": range(1, 300), "B": range(1, 20)})


def scale(x, w):
    return x * w


def tail_bug(x, w):
    y = np.zeros(x.shape, x.dtype)
    whole = x.shape[1] // 32 * 32 or x.shape[1]
    y[:, :whole] = (x * w)[:, :whole]
    return y


def kinds(result):
    return {failure.kind for failure in result.failures}


def test_a_correct_kernel_passes():
    result = gpuemu.fuzz(scale, SCALE)
    assert result.ok and result.failed == result.rejected == 0 and result.passed >= 95
    assert result.device == "cpu"


def test_a_tail_bug_is_caught_and_explained():
    result = gpuemu.fuzz(tail_bug, SCALE, iterations=200)
    assert not result.ok and not result and kinds(result) == {"mismatch"}
    assert result.pattern == "where H > 32 and H is not a multiple of 32"
    assert all(failure.shapes["x"][1] % 32 for failure in result.failures)
    assert any("last partial tile" in str(failure) for failure in result.failures)
    assert json.loads(json.dumps(result.to_json(), allow_nan=False))["failures"][0]["seed"].startswith("0x")


def test_no_pattern_is_claimed_for_failures_at_random():
    def flaky(x, w):
        return x * w + (sum(x.tobytes()) % 5 == 0)

    for seed in range(3):
        result = gpuemu.fuzz(lambda x, w: flaky(x, w).astype(x.dtype), SCALE, iterations=60, seed=seed)
        assert result.failed and result.pattern is None


def test_a_seed_decides_everything():
    def outcome(seed, iterations=20):
        return [(case.seed, case.status) for case in gpuemu.fuzz(tail_bug, SCALE, iterations, seed).cases]

    assert outcome(5) == outcome("0x5") == outcome(5, 30)[:20] != outcome(6)


def test_a_loud_refusal_is_rejected_not_failed():
    def picky(x, w):
        assert x.flags.c_contiguous
        return x * w

    result = gpuemu.fuzz(picky, SCALE, iterations=40)
    assert result.ok and result.rejected >= 5 and f"{result.rejected} rejected: AssertionError" in str(result)


def test_refusing_everything_is_not_a_pass():
    def never(x, w):
        raise NotImplementedError

    result = gpuemu.fuzz(never, SCALE, iterations=10)
    assert (result.ok, result.failed, result.rejected, result.exit_status) == (False, 0, 10, 3)


@pytest.mark.parametrize(
    "error", [IndexError("size 3"), ZeroDivisionError(), RuntimeError("boom"), SystemExit(0)]
)
def test_an_accident_is_a_crash(error):
    def crashing(x, w):
        raise error

    assert kinds(gpuemu.fuzz(crashing, SCALE, iterations=2)) == {"crash"}


def test_cuda_cpp_without_a_gpu_is_not_a_crash():
    def launches_cuda(x, w):
        raise RuntimeError("CUDA error: no CUDA-capable device is detected")

    with pytest.raises(gpuemu.UsageError, match="`gpuemu cases`"):
        gpuemu.fuzz(launches_cuda, SCALE, iterations=2)


def assumes_rows_are_dense(x, w):
    return np.lib.stride_tricks.as_strided(x, x.shape, (x.strides[0], x.itemsize)) * w


def scales_in_place(x, w):
    y = x * w
    w[...] = 1
    return y


def writes_past_the_end(x, w):
    if all(w.strides):
        np.lib.stride_tricks.as_strided(w, (len(w) + 1,), w.strides)[-1] = 0
    return x * w


def noisy(x, w, calls=itertools.count()):  # noqa: B008
    return (x * w * (1 + next(calls) % 2)).astype(x.dtype)


def remembers(x, w, cache={}):  # noqa: B006
    key = (x.ctypes.data, x.shape, x.dtype)
    return cache.setdefault(key, (x, x * w))[1].copy()


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        (scales_in_place, "input_mutated"),
        (writes_past_the_end, "out_of_bounds"),
        (noisy, "nondeterministic"),
        (remembers, "mismatch"),
        (lambda x, w: x.astype(np.float64) * w, "dtype"),
        (lambda x, w: "done", "dtype"),
    ],
)
def test_faults_beyond_values(kernel, kind):
    assert kinds(gpuemu.fuzz(kernel, SCALE, iterations=25, layouts=["contiguous", "padded"])) == {kind}


def test_a_misread_layout_fails_and_is_named():
    result = gpuemu.fuzz(assumes_rows_are_dense, SCALE, layouts=["contiguous", "sliced"], iterations=60)
    assert result.failed and "the layout of x is sliced" in result.pattern


def test_an_alias_fails_unless_declared():
    def op(**options):
        return gpuemu.Op("x[N] -> [N]", lambda x: x[::-1], **options)

    assert kinds(gpuemu.fuzz(lambda x: x[::-1], op(), iterations=5)) == {"alias"}
    assert gpuemu.fuzz(lambda x: x[::-1], op(may_alias=True), iterations=5).ok


def test_in_place_arguments_are_judged():
    op = gpuemu.Op("x[N], residual[N] -> [N], residual", lambda x, residual: (2 * x, residual + x))

    def updates(x, residual):
        residual += x
        return 2 * x

    assert gpuemu.fuzz(updates, op, iterations=30).ok
    assert kinds(gpuemu.fuzz(lambda x, residual: (2 * x, residual + x), op, iterations=10)) == {"mismatch"}


def test_out_arguments_are_judged():
    op = gpuemu.Op("x[N], *, out[N] -> out", lambda x: 2 * x, dims={"N": range(2, 99)})
    assert gpuemu.fuzz(lambda x, out: np.multiply(x, 2, out=out), op, iterations=30).ok

    def stops_short(x, out):
        out[:-1] = 2 * x[:-1]

    assert kinds(gpuemu.fuzz(stops_short, op, iterations=10)) == {"unwritten"}


def test_a_convention_is_varied_if_the_kernel_takes_it():
    def rmsnorm(x, w, eps):
        wide = x.astype(np.float32)
        return (wide / np.sqrt((wide * wide).mean(-1, keepdims=True) + eps) * w).astype(x.dtype)

    assert gpuemu.fuzz(rmsnorm, iterations=40).ok
    assert gpuemu.fuzz(lambda x, w, eps=1e-6: rmsnorm(x, w, 1e-6), "rmsnorm", iterations=40).failed
    other = gpuemu.fuzz(lambda x, w: rmsnorm(x, w, 1e-5), "rmsnorm", iterations=40)
    assert other.failed and 'right for the op "rmsnorm(eps=1e-05)"' in str(other)
    assert gpuemu.fuzz(lambda x, w: rmsnorm(x, w, 1e-5), "rmsnorm(eps=1e-5)", iterations=40).ok


def test_a_builtin_finds_the_rank_that_a_kernel_takes():
    def relu(x):
        _, _, _ = x.shape
        return np.maximum(x, x.dtype.type(0))

    result = gpuemu.fuzz(relu, iterations=20)
    assert result.ok and not result.rejected


def test_integer_and_fp8_cases():
    op = gpuemu.Op(
        "a[N], keep[N]: bool, k: int -> [N]: float32",
        lambda a, keep, k: np.where(keep, a.astype(np.float64) * k, 1),
        dtypes=["int8", "fp8"],
    )
    assert gpuemu.fuzz(lambda a, keep, k: np.where(keep, a.astype(np.float32) * k, 1), op, iterations=20).ok
    wraps = gpuemu.fuzz(
        lambda a, keep, k: np.where(keep, a * k, 1).astype(np.float32), op, dtypes="int8", iterations=20
    )
    assert wraps.failed


def test_an_unwritable_store_loses_no_finding(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GPUEMU_DIR", str(tmp_path / "file"))
    result = gpuemu.fuzz(tail_bug, SCALE, iterations=10)
    assert result.failed and "could not be stored" in str(result) and "--kernel" in result.failures[0].replay


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"iterations": 0}, "from 1 to"),
        ({"device": "emualted"}, "did you mean 'emulated'"),
        ({"device": "cuda"}, "numpy kernel runs on the cpu"),
        ({"framework": "pytorh"}, "did you mean 'torch'"),
        ({"grad": True}, "needs a framework with gradients"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(gpuemu.UsageError, match=message):
        gpuemu.fuzz(scale, SCALE, **options)
