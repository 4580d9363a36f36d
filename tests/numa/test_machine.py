import ctypes
import errno
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuemu_core.base.errors import UsageError
from gpuemu_core.plugin.hooks import hook
from gpuemu_numa import NodePool, counters, memory_policy, pinned, plan, plugin, process
from gpuemu_numa.machine import NODES, topology
from gpuemu_numa.ranges import format_list, parse_list

CPU = max(os.sched_getaffinity(0))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Lay out sysfs for nodes given as {id: (cpus, MiB, distances)}; CPUs 0-1 are socket 0, and so on."""

    def build(nodes, devices=(), allowed=("", "")):
        files = {"proc/self/status": "Cpus_allowed_list:\t{}\nMems_allowed_list:\t{}".format(*allowed)}
        for number, (cpus, memory, distances) in nodes.items():
            node = f"{NODES}/node{number}"
            files |= {f"{node}/cpulist": cpus, f"{node}/distance": distances}
            files[f"{node}/meminfo"] = f"Node {number} MemTotal:  {memory << 10} kB"
            for cpu in parse_list(cpus):
                folder = f"sys/devices/system/cpu/cpu{cpu}/topology"
                files[f"{folder}/physical_package_id"] = files[f"{folder}/thread_siblings_list"] = cpu // 2
        for slot, values in enumerate(devices):
            for name, value in zip(("class", "vendor", "numa_node"), values, strict=True):
                files[f"sys/bus/pci/devices/0000:0{slot}:00.0/{name}"] = value
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr("gpuemu_numa.machine.ROOT", tmp_path)
        return topology()

    return build


@given(st.sets(st.integers(0, 300), min_size=1))
def test_lists_round_trip(numbers):
    assert parse_list(format_list(numbers)) == tuple(sorted(numbers))


def test_topology_of_this_host_needs_only_the_base_install():
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['matplotlib', 'scipy', 'torch', 'jax', 'triton']));"
        "from gpuemu.cli import main; main()"
    )
    arguments = ["numa", "topology", "--json", "--pid", str(os.getpid())]
    seen = json.loads(subprocess.check_output([sys.executable, "-c", code, *arguments]))
    assert seen["format"] == 1
    assert CPU in [cpu for node in seen["nodes"] for cpu in node["cpus"]]
    assert sum(seen["process"]["pages"]["anonymous"].values()) > 1 << 20


def test_sparse_nodes_gpu_memory_and_console_adapters(machine, cli):
    nodes = {0: ("0-1", 64, "10 21 80"), 8: ("2-3", 64, "21 10 80"), 250: ("", 64, "80 80 10")}
    devices = [("0x030000", "0x1a03", 0), ("0x030200", "0x10de", 8), ("0x020700", "0x15b3", -1)]
    here = machine(nodes, devices)
    assert (here.node(8).distances, here.node(8).cores) == ({0: 21, 8: 10, 250: 80}, 1)
    assert [(device.kind, device.node) for device in here.devices] == [("gpu", 8), ("nic", None)]
    assert [" ".join(each.numactl()) for each in plan.placements(here, None)] == [
        "",
        "numactl --physcpubind=2-3 --membind=8",
        "numactl --physcpubind=2-3 --membind=0",
        "numactl --interleave=0,8",
    ]
    assert "The firmware names no node for 0000:02:00.0" in cli("numa", "topology")[1]
    assert "choose --node from 0,8" in cli("numa", "experiment", "--node", 250, "--", "true")[2]


@pytest.mark.parametrize(
    ("cpus", "said"), [("0-1", "not your problem"), ("0-3", "2 sockets show as one node")]
)
def test_one_node_is_said_at_once(machine, cli, tmp_path, cpus, said):
    machine({0: (cpus, 64, "10")})
    status, out, _ = cli("numa", "experiment", "--", "touch", tmp_path / "ran")
    assert status == 0
    assert "one NUMA node" in out and said in out
    assert not (tmp_path / "ran").exists()


def test_a_cpuset_that_forces_remote_memory_is_not_cleared(machine, cli):
    machine({0: ("0-1", 64, "10 21"), 1: ("2-3", 64, "21 10")}, allowed=("0-1", "1"))
    status, out, _ = cli("numa", "experiment", "--", "true")
    assert status == 3
    assert "remote to them" in out


def test_a_kernel_without_numa_is_one_node(machine):
    here = machine({})
    assert len(here.nodes) == 1
    assert "no NUMA information" in here.notes[0]


def test_numa_maps():
    pages = process.parse_maps(
        "1000 default file=/opt/my\\040server mapped=2 N0=2 kernelpagesize_kB=4\n"
        "2000 default file=/lib/libc.so.6 mapped=1 N1=1 kernelpagesize_kB=4\n"
        "3000 prefer (many):0-1 file=/models/a.safetensors mapped=3 N0=1 N1=2 kernelpagesize_kB=4\n"
        "4000 bind=static:1 anon=1 dirty=1 N1=1 kernelpagesize_kB=2048\n"
        "5000 default\n",
        "/opt/my server",
    )
    assert (pages.code, pages.files, pages.anonymous) == (
        {0: 8192, 1: 4096},
        {0: 4096, 1: 8192},
        {1: 2 << 20},
    )
    assert pages.policies == ("bind=static:1", "default", "prefer (many):0-1")


def test_a_missing_or_forbidden_process(cli, monkeypatch):
    def forbidden(pid):
        raise PermissionError

    assert cli("numa", "topology", "--pid", 2**30)[::2] == (
        2,
        f"gpuemu: there is no process {2**30}, or it is hidden from this user\n",
    )
    monkeypatch.setattr(process, "pages", forbidden)
    status, _, err = cli("numa", "topology", "--pid", os.getpid())
    assert status == 2 and "no permission to read the pages" in err


@pytest.mark.parametrize(
    ("context", "message"),
    [
        (lambda: pinned([CPU, 9000]), "cannot run on CPU 9000"),
        (lambda: pinned("3-1"), "rising range"),
        (lambda: pinned([]), "empty"),
        (lambda: pinned(-1), "numbered from 0"),
        (lambda: pinned(), "either"),
        (lambda: pinned(node=999), "no node 999"),
        (lambda: memory_policy("interleaved", 0), "did you mean 'interleave'"),
        (lambda: memory_policy("bind"), "needs nodes"),
        (lambda: memory_policy("bind", 5000), "memory of node 5000"),
        (lambda: NodePool([999]), "got 999"),
    ],
)
def test_refusals_change_nothing(context, message):
    before = os.sched_getaffinity(0)
    with pytest.raises(UsageError, match=message), context():
        pass
    assert os.sched_getaffinity(0) == before
    assert Path("/proc/thread-self/numa_maps").read_text().split()[1] == "default"


def test_no_permission_for_memory_policies(machine, cli, monkeypatch):
    class Confined:  # as under a container's default seccomp profile
        def syscall(self, *arguments):
            ctypes.set_errno(errno.EPERM)
            return -1

    machine({0: (str(CPU), 64, "10 21"), 1: (str(CPU + 1), 64, "21 10")})
    monkeypatch.setattr(ctypes, "CDLL", lambda *_, **__: Confined())
    status, _, err = cli("numa", "experiment", "--", "true")
    assert status == 2 and "no permission" in err and "CAP_SYS_NICE" in err
    assert not plugin.gpuemu_doctor()[0].works


def on_a_new_worker():
    def work():
        hook().gpuemu_worker_started()
        return os.sched_getaffinity(0)

    with ThreadPoolExecutor(1) as worker:
        return worker.submit(work).result()


def test_the_hook_pins_the_worker_alone(monkeypatch):
    before = os.sched_getaffinity(0)
    monkeypatch.setenv("GPUEMU_WORKER_CPUS", str(CPU))
    assert on_a_new_worker() == {CPU}
    assert all(line.works for line in plugin.gpuemu_doctor())
    assert os.sched_getaffinity(0) == before


@pytest.mark.parametrize("setting", ["all", "0,", "0 1", "node:", "node:999", "9000", "-1"])
def test_a_bad_worker_setting_is_reported_and_checks_go_on(monkeypatch, caplog, setting):
    monkeypatch.setenv("GPUEMU_WORKER_CPUS", setting)
    assert on_a_new_worker() == os.sched_getaffinity(0)
    assert f"not pinned: GPUEMU_WORKER_CPUS={setting!r}" in caplog.text
    assert not plugin.gpuemu_doctor()[-1].works


def test_perf_counts_a_process_that_starts_after_it(monkeypatch):
    # Software events, since a virtual machine has no memory counters; the plumbing is the same.
    monkeypatch.setattr(counters, "EVENTS", ("page-faults", "task-clock"))
    script = f"read line; '{sys.executable}' -S -c 'bytes(range(256)) * 16000'"
    child = subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE)
    with child, counters.hardware([child.pid]) as reading:
        child.communicate(b"\n")
    assert reading.problem is None
    assert reading.counts["page-faults"] > 300


@pytest.mark.parametrize(
    ("printed", "counts", "problem"),
    [
        (
            "90;;node-loads:u;1\n7;;cpu_core/node-load-misses/;1",
            {"node-loads": 90, "node-load-misses": 7},
            None,
        ),
        ("<not supported>;;node-loads;0\n<not supported>;;node-load-misses;0", {}, "has no counter"),
        ("Error:\nConsider adjusting /proc/sys/kernel/perf_event_paranoid", {}, "no permission"),
        ("WARNING: perf not found for kernel 6.8", {}, "perf failed: WARNING"),
    ],
)
def test_what_perf_may_print(tmp_path, monkeypatch, printed, counts, problem):
    (tmp_path / "perf").write_text(f"#!/bin/sh\necho '{printed}' >&2\n")
    (tmp_path / "perf").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with counters.hardware([os.getpid()]) as reading:
        pass
    assert reading.counts == counts
    assert problem in reading.problem if problem else reading.problem is None
