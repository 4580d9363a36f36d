"""What an experiment runs: its settings, its four placements and their order."""

from __future__ import annotations

import os
import random
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from gpuemu_core.sdk.basics import UsageError
from gpuemu_numa.machine import Topology
from gpuemu_numa.policy import memory_policy, pinned
from gpuemu_numa.ranges import format_list
from gpuemu_numa.units import unit_named

AS_IS, LOCAL, REMOTE, INTERLEAVED = NAMES = ("as-is", "local", "remote", "interleaved")

# Clients that ask a daemon or another host to do the work, which then inherits nothing from us.
_CLIENTS = {"docker", "docker-compose", "nerdctl", "kubectl", "systemctl", "ssh"}


@dataclass(frozen=True)
class Settings:
    command: tuple[str, ...]
    directory: str
    load: str | None = None
    latencies: str | None = None
    unit: str | None = None
    column: str | None = None
    ready: str | None = None
    wait: float = 1.0
    warmup: int = 1
    rounds: int = 10
    timeout: float = 600.0
    margin: float = 10.0
    node: int | None = None
    load_cpus: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        limits = {
            "wait": (0, 86400),
            "warmup": (0, 100),
            "rounds": (1, 1000),
            "timeout": (0.1, 86400),
            "margin": (0.1, 50),
        }
        for name, (least, most) in limits.items():
            if not least <= (value := getattr(self, name)) <= most:
                raise UsageError(f"--{name} must be from {least} to {most}, not {value}")
        if "\0" in "".join(text for text in (*self.command, *vars(self).values()) if isinstance(text, str)):
            raise UsageError("a command or a path cannot hold a zero byte")
        if self.unit is not None:
            unit_named(self.unit)
        if self.load is None and (self.ready or self.load_cpus):
            raise UsageError(f"--{'ready' if self.ready else 'load-cpus'} needs --load")


@dataclass(frozen=True)
class Placement:
    name: str
    cpus: tuple[int, ...] = ()  # empty: not pinned
    policy: str | None = None
    nodes: tuple[int, ...] = ()

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.cpus:
                stack.enter_context(pinned(self.cpus))
            if self.policy:
                stack.enter_context(memory_policy(self.policy, self.nodes))
            yield

    def numactl(self) -> list[str]:
        """The words that give a command this placement."""
        options = [f"--physcpubind={format_list(self.cpus)}"] if self.cpus else []
        if self.policy:
            flag = "membind" if self.policy == "bind" else self.policy
            options.append(f"--{flag}={format_list(self.nodes)}")
        return ["numactl", *options] if options else []


@dataclass(frozen=True)
class Experiment:
    settings: Settings
    host: Topology
    placements: tuple[Placement, ...]

    def schedule(self) -> Iterator[tuple[int, Placement]]:
        """Every round holds each placement once, so slow drift falls on all of them alike."""
        shuffler = random.Random(self.settings.seed)
        for number in range(1, self.settings.rounds + 1):
            for placement in shuffler.sample(self.placements, len(self.placements)):
                yield number, placement


def placements(host: Topology, node: int | None) -> tuple[Placement, ...]:
    """The four placements, on a host where this process may use the memory of two nodes or more."""
    memory = host.usable_memory()
    homes = [number for number in memory if host.usable_cpus(number)]
    if not homes:
        raise UsageError("no node offers this process both CPUs and memory; widen its cpuset")
    if node is None:
        beside_gpus = [gpu.node for gpu in host.devices if gpu.kind == "gpu" and gpu.node in homes]
        node = beside_gpus[0] if beside_gpus else None
    home = host.node(homes[0] if node is None else node)
    if home.id not in homes:
        raise UsageError(
            f"this process cannot use both the CPUs and the memory of node {home.id}; "
            f"choose --node from {format_list(homes)}"
        )
    # A node without CPUs is a GPU's memory or an expander, and stands in only if there is no other.
    ordinary = tuple(number for number in memory if host.node(number).cpus)
    spread = ordinary if len(ordinary) > 1 else memory
    far = max((n for n in spread if n != home.id), key=lambda n: home.distances.get(n, 0))
    cpus = host.usable_cpus(home.id)
    return (
        Placement(AS_IS),
        Placement(LOCAL, cpus, "bind", (home.id,)),
        Placement(REMOTE, cpus, "bind", (far,)),
        Placement(INTERLEAVED, (), "interleave", spread),
    )


def check_runnable(experiment: Experiment) -> None:
    """Refuse now what would otherwise fail some way into the first round."""
    settings = experiment.settings
    if not settings.command:
        raise UsageError("give the command to run after --, as in: gpuemu numa experiment -- ./serve")
    if not os.path.isdir(settings.directory):
        raise UsageError(f"the working directory {settings.directory} does not exist")
    program = settings.command[0]
    client = next((word for word in settings.command if word != "sudo"), program)
    if client in _CLIENTS or (os.path.isabs(client) and Path(client).name in _CLIENTS):
        raise UsageError(
            f"{client} hands the work to a process that does not inherit a placement; "
            "run gpuemu where the service runs, and give it the service's own command"
        )
    if shutil.which(os.path.join(settings.directory, program) if "/" in program else program) is None:
        raise UsageError(f"cannot run {program!r}: it is not found, or not executable")
    if settings.latencies is not None:
        path = Path(settings.directory, settings.latencies)
        if path.is_symlink() or (path.exists() and not path.is_file()):
            raise UsageError(f"--latencies must name a plain file that the load writes, and {path} is not")
    for placement in experiment.placements:
        with placement.applied():
            pass
    if settings.load_cpus is not None:
        with pinned(settings.load_cpus):
            pass
