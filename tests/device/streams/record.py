"""On a GPU, `python -m tests.device.streams.record tests/device/streams/h200.json` writes what each case does there."""

import json
import multiprocessing
import sys
from pathlib import Path

import torch

from tests.device.streams import captures, waits

FILE = Path(__file__).with_name("h200.json")
RECORD = json.loads(FILE.read_text()) if FILE.exists() else None


def outcome(job):
    kind, name = job
    try:
        if kind == "captures":
            return captures.CASES[name]()
        # Loading a kernel, or asking the driver for memory, would wait for the device.
        waits.run(name, False)
        return [(torch.cuda.synchronize(), waits.run(name, fault))[1] for fault in (True, False)]
    except Exception as error:  # noqa: BLE001
        return f"raised {error!r}"


def main(path):
    jobs = [*(("waits", name) for name in waits.CASES), *(("captures", name) for name in captures.CASES)]
    # A process for each, since a failed capture leaves torch's allocator and generator in disorder.
    with multiprocessing.get_context("fork").Pool(12, maxtasksperchild=1) as pool:
        outcomes = pool.map(outcome, jobs, 1)
    record = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "waits": {}, "captures": {}}
    for (kind, name), found in zip(jobs, outcomes, strict=True):
        record[kind][name] = found
    Path(path).write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
