"""The store under many writers, a kill in mid-write and a full disk. What `save` acknowledged must be there."""

import errno
import json
import shlex
import signal
import subprocess
import sys

import numpy as np
import pytest

from gpuemu_core.store.failures import Store, read_snapshot
from tests.ci.support import TAIL, project  # noqa: F401

ELEMENTS = 50_000
WRITER = f"""
import itertools, resource, signal, sys
import numpy as np
from gpuemu_core.model.results import CaseResult, Header
from gpuemu_core.model.verdict import failed
from gpuemu_core.store.failures import Record, Store

def save(seed, value=None, elements={ELEMENTS}):
    header = Header("k", "op", "x[N] -> [N]", "numpy", "cpu", "cpu", {{}})
    case = CaseResult(seed, "fail", failed("mismatch", "wrong"), "float32", {{"x": (elements,)}})
    Store().save(Record(header, case), {{"input.x": np.full(elements, seed if value is None else value, "f4")}})
"""


def writer(script, *arguments):
    command = [sys.executable, "-u", "-c", WRITER + script, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def contents():
    """Each stored seed, and the one value of its array."""
    listing = Store().listing()
    assert not listing.damaged
    return {
        record.case.seed: np.unique(read_snapshot(record)["input.x"]).item() for record in listing.records
    }


def on_a_small_disk(folder, script):
    """Run a shell script while `folder` holds 1 MiB, and leave what it wrote there."""
    folder.mkdir()
    name, copy = shlex.quote(str(folder)), folder.with_name("copy")
    mount = f"mount -t tmpfs -o size=1m none {name}"
    if subprocess.run(["sh", "-c", f"unshare -rm {mount}"], capture_output=True).returncode:
        pytest.fail("this test mounts a small disk, for which it needs `unshare -rm` to be allowed")
    script = f"{mount} && {{ {script}; }}; cp -r {name} {shlex.quote(str(copy))}"
    done = subprocess.run(["unshare", "-rm", "sh", "-c", script], capture_output=True, text=True, check=True)
    copy.replace(folder)
    return done


def test_eight_writers_that_are_killed_as_they_write():
    script = """
print("ready"); input()
for seed in itertools.count(int(sys.argv[1])):
    save(1, value=seed)  # All of them rewrite this one.
    save(seed)
    print(seed)
"""
    writers = [writer(script, 10_000 * number) for number in range(1, 9)]
    try:
        assert [each.stdout.readline() for each in writers] == ["ready\n"] * 8
        for each in writers:
            print(file=each.stdin, flush=True)
        acknowledged = [int(each.stdout.readline()) for _ in range(5) for each in writers]
        assert not Store().listing().damaged  # A reader among the writers sees only whole files.
    finally:
        for each in writers:
            each.kill()
    acknowledged += [int(line) for each in writers for line in each.communicate()[0].split()]
    found = contents()
    assert [each.returncode for each in writers] == [-signal.SIGKILL] * 8
    assert all(found[seed] == seed for seed in acknowledged) and found[1] >= 10_000


def test_a_kill_in_mid_write_leaves_the_earlier_failure_whole():
    # The system ends the process at the byte where a file reaches this limit.
    script = f"""
save(1); save(2)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, ({ELEMENTS}, {ELEMENTS}))
save(2, value=9)
"""
    process = writer(script)
    process.communicate()
    assert process.returncode == -signal.SIGXFSZ
    assert ELEMENTS in [path.stat().st_size for path in Store().folder.iterdir()]
    assert contents() == {1: 1, 2: 2}


def test_a_full_disk_refuses_a_failure_and_keeps_the_others():
    script = """
try:
    for seed in range(1, 100):
        save(seed)
        print(seed)
except OSError as error:
    print(error.errno)
try:
    save(1, value=9)
except OSError:
    save(99, elements=1)  # The failed writes gave their space back.
"""
    done = on_a_small_disk(Store().root, shlex.join([sys.executable, "-c", WRITER + script]))
    *acknowledged, number = map(int, done.stdout.split())
    assert number == errno.ENOSPC and len(acknowledged) > 2
    assert contents() == {seed: seed for seed in (*acknowledged, 99)}
    assert sorted(Store().folder.iterdir()) == Store().paths()


def test_the_gate_still_fails_a_kernel_on_a_full_disk(project):  # noqa: F811
    project.kernels(tail=TAIL)
    gate = f"{shlex.quote(sys.executable)} -m gpuemu ci --json"
    done = on_a_small_disk(Store().root, f'head -c 2000000 /dev/zero > "$GPUEMU_DIR/filler"; {gate}')
    (entry,) = json.loads(done.stdout)["kernels"]
    assert entry["status"] == "fail" and "No space left" in entry["warnings"][0]
    assert all(case["stored"] is None and case["replay"] for case in entry["failures"])
    assert "cannot be resumed" in done.stderr and contents() == {}
