"""Running a Pallas kernel once, as a campaign does, and reading what was said of it."""

import jax
import numpy as np

from gpuemu_core.base.errors import KernelFault
from gpuemu_jax import pallas


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def heard(kernel, *arguments):
    said = []
    with pallas.sanitizing(said.append):
        return jax.tree.map(np.asarray, jax.jit(lambda *given: kernel(*given))(*arguments)), said


def result_of(kernel, *arguments):
    """Of a kernel about which there is nothing to say."""
    result, said = heard(kernel, *arguments)
    assert not said
    return result


def fault_of(kernel, *arguments):
    faults = [each for each in heard(kernel, *arguments)[1] if isinstance(each, KernelFault)]
    assert faults
    return faults[0]
