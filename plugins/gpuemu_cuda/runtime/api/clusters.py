"""Which clusters of blocks a kernel can be launched in."""

from __future__ import annotations

import math
import operator

from gpuemu_cuda.runtime.api.registration import Function
from gpuemu_cuda.runtime.calls import Failure
from gpuemu_device.archs import Arch
from gpuemu_device.launches import Grid
from gpuemu_ptx.engine.launch import Configuration, required_cluster
from gpuemu_ptx.engine.layout import MAX_CLUSTER

_PORTABLE = 8


def largest(function: Function, arch: Arch) -> int:
    if arch.capability < 90:
        return 1
    (bound,) = function.kernel.function.directives.get("maxclusterrank", (MAX_CLUSTER,))
    return min(bound, MAX_CLUSTER if function.allows_large_clusters else _PORTABLE)


def cluster_of(function: Function, wanted: Configuration, arch: Arch) -> Grid:
    """From the launch or from the kernel. Raises Failure if they allow none."""
    required, given = required_cluster(function.kernel), wanted.cluster
    cluster = given or required or (1, 1, 1)
    if required not in (None, cluster):
        reason = f"its clusters must be {required}, not {cluster}"
    elif not (given or required) and "explicitcluster" in function.kernel.function.directives:
        reason = "it must be given the size of its clusters"
    elif not 0 < math.prod(cluster) <= largest(function, arch):
        reason = f"its clusters {cluster} must have 1 to {largest(function, arch)} blocks"
    elif any(map(operator.mod, wanted.grid, cluster)):
        reason = f"its grid {wanted.grid} is no multiple of its clusters {cluster}"
    else:
        return cluster
    raise Failure("cudaErrorInvalidClusterSize", reason)
