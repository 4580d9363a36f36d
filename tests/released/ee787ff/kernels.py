import numpy as np

import gpuemu

NEGATE = gpuemu.Op("x[N] -> [N]", lambda x: -x, name="negate", dims={"N": range(1, 24)}, dtypes=["float32"])


@gpuemu.validate(NEGATE)
def negate(x):
    return -x


@gpuemu.validate(NEGATE)
def skips_the_ninth(x):
    return np.where(np.arange(len(x)) == 8, x, -x)


@gpuemu.validate(NEGATE)
def subtracts(x):
    return 0 - x
