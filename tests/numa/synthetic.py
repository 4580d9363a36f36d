"""Seeded synthetic runs. No latency here was measured on any machine."""

import numpy as np

from gpuemu_numa.latencies import PER_MILLE, Latencies, Percentile, samples_needed
from gpuemu_numa.machine import Node, Topology
from gpuemu_numa.plan import NAMES, Experiment, Settings, placements
from gpuemu_numa.records import Evidence, Run

HOST = Topology(
    nodes=tuple(Node(n, (2 * n, 2 * n + 1), 2, (n,), 1 << 30, 1 << 29, {n: 10, 1 - n: 21}) for n in (0, 1)),
    devices=(),
    balancing=False,
    allowed_cpus=(0, 1, 2, 3),
    allowed_nodes=(0, 1),
)
EXPERIMENT = Experiment(Settings(("serve", "--name", "a b"), "/"), HOST, placements(HOST, None))
REMOTE_SHARES = {"as-is": 0.5, "local": 0.0, "remote": 1.0, "interleaved": 0.5}


def lognormal(rng, count):
    return 5 * rng.lognormal(0, 0.4, count)


def pareto(rng, count):
    return 5 * (1 + rng.pareto(3, count))


def bursts(rng, count):
    """Neighbouring requests are slow together, as they are behind one queue."""
    return lognormal(rng, count) * np.repeat(rng.lognormal(0, 0.3, count // 50), 50)


def erratic(rng, count):
    """One run in five is half as slow again."""
    return lognormal(rng, count) * (1.5 if rng.random() < 0.2 else 1)


SHAPES = {shape.__name__: shape for shape in (lognormal, pareto, bursts, erratic)}


def runs(seed, tails=None, *, shape=lognormal, rounds=10, samples=5000, noise=0.05, shares=None, busy=1.0):
    """`tails` multiplies a placement's slowest tenth; its median stays. Runs vary, and the host drifts."""
    rng = np.random.default_rng(seed)
    made = []
    for number in range(1, rounds + 1):
        for name in rng.permutation(NAMES).tolist():
            values = np.sort(shape(rng, samples)) * rng.lognormal(0, noise) * 1.002 ** len(made)
            values[samples * 9 // 10 :] *= (tails or {}).get(name, 1)
            percentiles = {
                key: Percentile(float(values[-(-samples * share // 1000) - 1]), 1e-6)
                for key, share in PER_MILLE.items()
                if samples >= samples_needed(key)
            }
            evidence = Evidence(1.0, {0: busy}, {}, (shares or REMOTE_SHARES)[name], {}, {}, ())
            made.append(Run(number, name, Latencies(samples, percentiles), evidence))
    return made


def calls_different(report):
    findings = {change.finding for each in report.comparisons for change in each.changes.values()}
    return bool(findings & {"better", "worse"})
