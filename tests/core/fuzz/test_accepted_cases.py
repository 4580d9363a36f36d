import numpy as np

import gpuemu

DOUBLE = gpuemu.Op("x[B, H] -> [B, H]", lambda x: 2 * x, dims={"B": range(1, 200), "H": range(1, 300)})


def picky(x):
    assert x.flags.c_contiguous and x.dtype == np.float16 and x.shape[0] % 16 == 0 and x.shape[1] % 64 == 0
    return x + x


def test_a_picky_kernel_gets_cases_that_it_takes():
    result = gpuemu.fuzz(picky, DOUBLE, iterations=40)
    assert result.ok and result.passed + result.inconclusive == 20 and 30 < result.rejected <= 40


def test_its_bug_is_found_under_a_seed_that_makes_it_again():
    def first_tile_only(x):
        y = picky(x)
        y[64:] = 0
        return y

    failure = gpuemu.fuzz(first_tile_only, DOUBLE, iterations=40).failures[0]
    assert gpuemu.Case.from_seed(DOUBLE, failure.seed).shapes == failure.shapes


def test_the_options_still_hold():
    result = gpuemu.fuzz(picky, DOUBLE, iterations=10, dtypes=["float32"])
    assert (result.ok, result.rejected, len(result.cases)) == (False, 10, 10)


def test_a_kernel_that_only_refuses_views_gets_no_more():
    def dense(x):
        assert x.flags.c_contiguous
        return x + x

    assert len(gpuemu.fuzz(dense, DOUBLE, iterations=20).cases) == 20
