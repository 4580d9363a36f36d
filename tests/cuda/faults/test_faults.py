"""Every fault is found, by its kind and line, and no correct program is accused."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.cuda.faults.catalogue import FOLDER, TOOLS, cases, recorded

FAULTS = [case for case in cases() if case.variant == "fault"]
CORRECT = [case for case in cases() if case.variant == "correct"]
# With -G an atomic is a call into the toolkit's headers.
ALSO_UNOPTIMISED = ("block_atomic_between_blocks", "maximum_tested_then_stored", "lock_without_fences")
LIMITS = {
    "parameter_array_overrun-fault": "a kernel's parameters are bounded as one block",
    "bits_set_in_an_unwritten_word-correct": "global memory is defined or not by whole bytes",
}


def each(chosen):
    def marks(case):
        return [pytest.mark.xfail(reason=LIMITS[str(case)], strict=True)] if str(case) in LIMITS else []

    chosen = chosen + [replace(case, flags="-G") for case in chosen if case.name in ALSO_UNOPTIMISED]
    return pytest.mark.parametrize("case", [pytest.param(x, id=str(x), marks=marks(x)) for x in chosen])


@pytest.fixture(scope="module")
def emulated():
    command = [sys.executable, "-P", FOLDER / "forks.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def run(case):
            print(
                json.dumps([str(case.source), case.flags, case.variant, case.name]),
                file=server.stdin,
                flush=True,
            )
            return json.loads(server.stdout.readline())

        yield run


@each(FAULTS)
def test_a_fault_is_found(emulated, case):
    result = emulated(case)
    assert len(result["events"]) == 1, result
    ((event, text),) = result["events"]
    assert (text.partition(":")[0] if event == "finding" else event) == case.kind, text
    named = re.search(rf"\b{case.source.name}:(\d+)", text)
    assert named, text
    assert int(named[1]) in case.lines, text
    assert case.variable in text


@each(CORRECT)
def test_a_correct_program_passes(emulated, case):
    result = emulated(case)
    assert [text for event, text in result["events"] if event != "warning"] == []
    assert (result["status"], result["output"]) == (0, f"{case.name} is right\n")


def test_a_gpu_agrees_on_what_is_correct():
    record = recorded()
    assert [case.name for case in CORRECT if record[str(case)][0] != "right"] == []


def test_no_fault_that_compute_sanitizer_finds_is_beyond_our_limits():
    record = recorded()
    assert set(record) == {str(case) for case in cases() if not case.may_hang}
    found = {str(case) for case in FAULTS if not case.may_hang and set(record[str(case)][1]) & set(TOOLS)}
    assert found
    assert found.isdisjoint(LIMITS)
