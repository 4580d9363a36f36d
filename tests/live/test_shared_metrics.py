"""Workers that are given one metrics address."""

import contextlib
import os
import socket
import subprocess
import sys
import time
import urllib.request

import pytest

from gpuemu_core.live.shared_counts import SharedCounts

parser = pytest.importorskip("prometheus_client.parser")

WORKER = """
import sys
import numpy as np, gpuemu

relu = gpuemu.validate("relu", name="relu")(lambda x: np.maximum(x, 0))
for _ in range(int(sys.argv[1])):
    relu(np.ones(4, "float32"))
print(gpuemu.flush(), flush=True)
sys.stdin.read()
"""


def scrape(port):
    deadline = time.monotonic() + 60
    while True:
        try:
            text = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
            break
        except OSError:
            assert time.monotonic() < deadline
            time.sleep(0.1)
    samples = (each for family in parser.text_string_to_metric_families(text) for each in family.samples)
    return {(each.name, *sorted(each.labels.values())): each.value for each in samples}


def test_one_scrape_gives_the_sum_and_outlives_the_worker_that_served_it(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {**os.environ, "GPUEMU_METRICS_ADDRESS": str(port), "TMPDIR": str(tmp_path)}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with contextlib.ExitStack() as stack:
        workers = []
        for calls in ("3", "4"):
            command = [sys.executable, "-c", WORKER, calls]
            workers.append(stack.enter_context(subprocess.Popen(command, env=variables, text=True, **pipes)))
            assert workers[-1].stdout.readline() == "True\n"
        before = scrape(port)
        workers[0].kill()
        workers[0].wait()
        after = scrape(port)
        assert workers[1].communicate("")[1] == ""
    assert before["gpuemu_calls_total", "relu"] == after["gpuemu_calls_total", "relu"] == 7
    assert (
        after["gpuemu_verdicts_total", "pass", "real", "relu"]
        == after["gpuemu_checks_total", "pass", "relu"]
        >= 2
    )


def test_a_new_run_starts_from_zero_and_a_folder_that_others_can_write_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    earlier = SharedCounts("127.0.0.1", 9)
    earlier.write({("calls", "relu"): 5})
    os.close(earlier._member)
    later = SharedCounts("127.0.0.1", 9)
    assert later.added_to({}) == {}
    os.close(later._member)
    next(tmp_path.glob("gpuemu-metrics-*")).chmod(0o777)
    with pytest.raises(OSError, match="not this user's alone"):
        SharedCounts("127.0.0.1", 9)
