"""Process 1 of the two-node guest. It only observes; test_two_nodes.py judges."""

import codecs
import contextlib
import ctypes
import io
import json
import mmap
import os
import subprocess
import sys
import termios
import threading
import traceback
from pathlib import Path

import gpuemu_numa.actions
import gpuemu_numa.pool
from gpuemu_core.base import supervisor
from gpuemu_core.base.errors import UsageError
from gpuemu_numa import NodePool, commands, memory_policy, pinned, plugin

libc = ctypes.CDLL(None, use_errno=True)
PAGES = 256
MOVE_PAGES = 279  # x86-64


def cli(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = commands.app([str(each) for each in arguments], "numa", standalone_mode=False)
    return {"status": status, "err": err.getvalue(), **json.loads(out.getvalue())}


def touch():
    """Fresh pages on each node, as move_pages(2) sees them, which the product does not use."""
    with mmap.mmap(-1, PAGES * 4096, flags=mmap.MAP_PRIVATE) as block:
        block.write(b"x" * len(block))
        start = ctypes.addressof(ctypes.c_char.from_buffer(block))
        addresses = (ctypes.c_void_p * PAGES)(*range(start, start + len(block), 4096))
        nodes = (ctypes.c_int * PAGES)()
        assert libc.syscall(MOVE_PAGES, 0, ctypes.c_long(PAGES), addresses, None, nodes, 0) == 0
    return [list(nodes).count(node) for node in (0, 1)]


def state():
    return {"cpus": sorted(os.sched_getaffinity(0)), "on": libc.sched_getcpu(), "pages": touch()}


def policy():
    return Path("/proc/thread-self/numa_maps").read_text().split()[1]


def refusal(context):
    try:
        with context:
            return None
    except UsageError as error:
        return str(error)


def topology():
    return cli("topology", "--json")


def library():
    seen = {}
    with pinned(node=1):
        seen["first touch"] = state()
        with memory_policy("bind", 0):
            seen["bound"] = state()
            with contextlib.suppress(KeyError), pinned([0]), memory_policy("interleave", "0-1"):
                seen["nested"] = state()
                raise KeyError
            seen["unwound"] = state() | {"policy": policy()}
        with memory_policy("preferred", 0):
            seen["preferred"] = state()
    seen["after"] = state() | {"policy": policy()}
    return seen


def pool():
    with NodePool() as workers:
        return {
            node: workers.submit(node, lambda: state() | {"policy": policy()}).result() for node in (0, 1)
        }


def worker():
    seen = {}

    def work():
        plugin.gpuemu_worker_started()
        seen["worker"] = sorted(os.sched_getaffinity(0))

    os.environ["GPUEMU_WORKER_CPUS"] = "node:1"
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    return seen | {"server": sorted(os.sched_getaffinity(0))}


def process():
    """Placed by numactl, so that the reading is checked against another tool's doing."""
    command = ["numactl", "--physcpubind=0-1", "--membind=1", "sh", "-c", "echo; read line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        seen = cli("topology", "--pid", child.pid, "--json")["process"]
        os.seteuid(65534)
        try:
            gpuemu_numa.actions.topology(child.pid, as_json=True)
        except UsageError as error:
            seen["as another user"] = str(error)
        finally:
            os.seteuid(0)
        return seen


def experiment():
    Path("samples").write_text("".join(f"{1 + n / 1000}\n" for n in range(1000)))
    service = "read line <asked; data=$(cat samples samples); echo >answered; while :; do :; done"
    load = "echo >asked; read line <answered; sleep 0.2; cat samples"
    os.mkfifo("asked")
    os.mkfifo("answered")
    options = ["--load", load, "--unit", "ms", "--wait", 0, "--warmup", 0, "--rounds", 1, "--out", "saved"]
    seen = cli("experiment", *options, "--json", "--", "sh", "-c", service)
    seen["files"] = {str(path): path.read_text() for path in Path("saved").rglob("*.json")}
    seen["left"] = supervisor.descendants(1)
    shown = {}
    for placement in gpuemu_numa.records.load_experiment(Path("saved")).placements[1:]:
        with placement.applied():
            ours = subprocess.check_output(["numactl", "--show"], text=True)
        theirs = subprocess.check_output([*placement.numactl(), "numactl", "--show"], text=True)
        # The next node to interleave on changes with every allocation.
        shown[placement.name] = [
            [line for line in text.splitlines() if "interleave next" not in line and "venode" not in line]
            for text in (ours, theirs)
        ]
    return seen | {"shown": shown}


def cpuset():
    mount("cgroup2", "/cgroup")
    Path("/cgroup/cgroup.subtree_control").write_text("+cpuset")
    group = Path("/cgroup/limited")
    group.mkdir()
    for name, value in {"cpuset.cpus": "2-3", "cpuset.mems": "1", "cgroup.procs": "1"}.items():
        (group / name).write_text(value)
    return {
        "topology": topology(),
        "experiment": cli("experiment", "--json", "--", "sh"),
        "cpus": refusal(pinned([1, 2])),
        "memory": refusal(memory_policy("interleave", [0, 1])),
    }


def mount(kind, place):
    os.makedirs(place, exist_ok=True)
    assert libc.mount(kind.encode(), place.encode(), kind.encode(), 0, None) == 0, kind


def main():
    for kind, place in {"proc": "/proc", "sysfs": "/sys", "devtmpfs": "/dev", "tmpfs": "/scratch"}.items():
        mount(kind, place)
    os.chdir("/scratch")
    os.environ["PATH"] = "/bin"
    seen = {}
    for step in (topology, library, pool, worker, process, experiment, cpuset):
        try:
            seen[step.__name__] = step()
        except Exception:  # noqa: BLE001 - handed to the test, which fails with it
            seen[step.__name__] = {"crash": traceback.format_exc()}
    with open("/dev/ttyS1", "w") as port:
        print(json.dumps(seen), file=port, flush=True)
        termios.tcdrain(port)
    libc.reboot(0x4321FEDC)  # power off


def list_imports():
    import scipy.special  # noqa: F401 - the statistics load it when they are first used

    topology()
    for encoding in ("ascii", "utf-8-sig"):
        codecs.lookup(encoding)
    modules = list(sys.modules.values())
    files = [vars(module).get(name) for module in modules for name in ("__file__", "__cached__")]
    print(json.dumps([[file for file in files if file], sys.path[1:]]))


if __name__ == "__main__":
    main() if os.getpid() == 1 and "--imports" not in sys.argv else list_imports()
