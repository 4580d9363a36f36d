import numpy as np
import pytest

import gpuemu

QUICK = {"framework": "numpy", "iterations": 48, "dtypes": ["float32"], "dims": {"H": range(1, 40)}}


def any_rank(x):
    return np.maximum(x, 0)


def unpacks(x):
    rows, width = x.shape
    return np.maximum(x, 0).reshape(rows, width)


def misreads(x):
    y, count = np.zeros(x.shape, x.dtype), x.shape[0] * x.shape[-1]
    y.reshape(-1)[:count] = np.maximum(x, 0).reshape(-1)[:count]
    return y


def stumbles_on_some(x):
    return np.maximum(x, 0).reshape(-1, 2) if x.ndim == 3 and x.shape[-1] % 2 else np.maximum(x, 0)


def test_a_builtin_is_tried_at_every_rank():
    result = gpuemu.fuzz(any_rank, "relu", **QUICK)
    assert result.ok and result.scope.judged["ranks"] == [1, 2, 3, 4]


def test_a_rank_that_a_kernel_refuses_costs_no_case():
    result = gpuemu.fuzz(unpacks, "relu", **QUICK)
    assert result.ok and not result.rejected and len(result.cases) == 48
    assert (result.scope.judged["ranks"], result.scope.refused["ranks"]) == ([2], [1, 3, 4])


def test_an_error_on_every_input_of_a_rank_is_a_refusal():
    result = gpuemu.fuzz(lambda x: np.maximum(x, 0)[:, : x.shape[1]].transpose(0, 1), "relu", **QUICK)
    assert result.ok and result.scope.refused["ranks"] == [1, 3, 4]


@pytest.mark.parametrize("kernel", [misreads, stumbles_on_some])
def test_a_rank_that_is_misread_fails(kernel):
    result = gpuemu.fuzz(kernel, "relu", **QUICK)
    assert result.failed and all(len(case.shapes["x"]) > 2 for case in result.failures)
    assert gpuemu.fuzz(kernel, "relu", **{**QUICK, "dims": {**QUICK["dims"], "...": 1}}).ok


@pytest.mark.parametrize(
    "takes", [lambda width: width > 100, lambda width: width < 32], ids=["wide", "narrow"]
)
def test_a_check_of_sizes_is_no_refusal_of_a_rank(takes):
    def checked(kernel):
        def wrapper(x):
            assert takes(x.shape[-1])
            return kernel(x)

        return gpuemu.fuzz(wrapper, "relu", **{**QUICK, "dims": {"H": [5, 12, 31, 101, 130]}})

    assert checked(misreads).failed
    assert not checked(lambda x: np.maximum(x, 0)[:, : x.shape[1]].transpose(0, 1)).failed


def test_the_remedy_is_named():
    assert "make it assert so, or pass --dim '...=1'" in str(gpuemu.fuzz(misreads, "relu", **QUICK))


def test_a_product_that_ignores_a_batch_has_refused_it():
    def first_two_axes(a, b):
        return np.zeros((a.shape[0], b.shape[1]), a.dtype) if a.ndim > 2 else a @ b

    result = gpuemu.fuzz(first_two_axes, "matmul", **{**QUICK, "dims": dict.fromkeys("MKN", range(1, 9))})
    assert result.ok and result.scope.judged["ranks"] == [2]


def test_the_sizes_of_models_and_those_between_are_dealt():
    result = gpuemu.fuzz(any_rank, "relu", framework="numpy", strategy="blind", dtypes=["float32"])
    wider = [case for case in result.cases if case.seed >> 62 == 2]
    assert len(wider) > 10 and all(gpuemu.Case.from_seed("relu", c.seed).sizes == c.sizes for c in wider)
    assert any(case.sizes["H"] > 1024 and case.sizes["H"] % 64 == 0 for case in wider)
