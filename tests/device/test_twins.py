"""The compiled reading of float64 twins, against numpy's casts."""

import numpy as np
import pytest

from gpuemu_device.buffers import Buffer, View
from gpuemu_device.formats import numpy_dtype

pytestmark = pytest.mark.emulator


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "shape, strides", [((3, 7, 53), (53, 159, 1)), ((5, 9), (0, 2)), ((), ()), ((0,), (1,))]
)
def test_a_twin_counts_only_while_it_rounds_to_the_value_held(dtype, shape, strides):
    random = np.random.default_rng(0)
    twins = random.normal(size=1113) * 2.0 ** random.choice([0, -20, -130, 16, 128], 1113)
    twins[:4] = 1 + 2.0**-11 + 2.0**-40, np.nan, -np.inf, -0.0
    with np.errstate(all="ignore"):
        rounded = twins.astype(np.float32).astype(numpy_dtype(dtype))
        held = np.where(random.random(1113) < 0.3, np.roll(rounded, 1), rounded)
        wanted = np.where(rounded == held, twins, held.astype(np.float64))
    buffer = Buffer(held.ctypes.data, held.nbytes)
    buffer.twins[dtype] = twins
    found = View(buffer, dtype, 0, shape, strides).exact_values()
    wanted = np.lib.stride_tricks.as_strided(wanted, shape, [8 * each for each in strides])
    np.testing.assert_array_equal(found, wanted, strict=True)
