"""Runs cases as `gpuemu run` does, but in forks of one process, so that Python starts only once.

Each line read is a JSON list: a source, nvcc's flags, and the program's arguments. Each line written says how it ended.
"""

import functools
import json
import os
import sys
import tempfile
from pathlib import Path

from gpuemu_cuda.programs import building, child
from gpuemu_device.archs import ARCHS
from gpuemu_ptx.engine import launch, runtime  # noqa: F401

TIMEOUT = 120  # a deadlock must be recognised, and not waited out


@functools.cache
def built(source, flags):
    return str(building.build(Path(source), flags.split(), ARCHS["sm_90"]))


def run(source, flags, *arguments):
    library = built(source, flags)
    with tempfile.NamedTemporaryFile("r") as ledger, tempfile.TemporaryFile("w+") as output:
        if (process := os.fork()) == 0:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            child.main(json.dumps([library, "sm_90", TIMEOUT, ledger.name]), source, *arguments)
        status = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
        output.seek(0)
        events = [(event, text) for event, text in map(json.loads, ledger) if event != "launch"]
        return {"status": status, "output": output.read(), "events": events}


if __name__ == "__main__":
    runtime.library()
    for line in sys.stdin:
        print(json.dumps(run(*json.loads(line))), flush=True)
