"""Streams and graphs in whole programs. waits.h200.txt has what `right`, then `fault`, printed on an H200."""

import re
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")
WAITS = PROGRAMS / "waits.cu"
CASES = re.findall(r"^  CASE\((\w+)\)", WAITS.read_text(), re.M)
# The lines that a finding names, where they are marked.
LINES = {
    "event": ["arrives", "slow_fill"],
    "host_reads": ["host_reads"],
    "host_overwrites": ["host_overwrites"],
}


def at(mark):
    lines = WAITS.read_text().splitlines()
    [number] = [number for number, line in enumerate(lines, 1) if line.endswith(f"// {mark}")]
    return f"waits.cu:{number}"


def recorded(name):
    return (PROGRAMS / f"{name}.h200.txt").read_text().splitlines()


def test_captures_and_graphs_answer_as_on_a_gpu(cli):
    status, out, err = cli("run", PROGRAMS / "graphs.cu")
    assert out.splitlines() == recorded("graphs")
    assert status == 0, err


def test_with_every_wait_in_place_nothing_is_said(cli):
    status, out, err = cli("run", WAITS, "right", *CASES)
    assert (status, out.splitlines()) == (0, recorded("waits")[: len(CASES)]), err
    assert len(err.splitlines()) == 1


@pytest.mark.parametrize("case", CASES)
def test_a_missing_wait_is_a_race(cli, case):
    assert f"{case} wrong" in recorded("waits")
    status, _, err = cli("run", WAITS, "fault", case)
    assert status == 1
    [finding] = [line for line in err.splitlines() if line.startswith("gpuemu: finding: race")]
    assert finding.count("waits.cu:") == 2 and all(at(mark) in finding for mark in LINES.get(case, ()))


def test_each_thread_may_have_a_default_stream_of_its_own(cli, tmp_path):
    (source := tmp_path / "threads.cu").write_text("""#include <thread>
        __global__ void set(int* x) { *x = 1; }
        int main() {
          int* x;
          cudaMalloc(&x, 4), cudaMemset(x, 0, 4);
          std::thread([&] { set<<<1, 1>>>(x); }).join();
        }""")
    assert cli("run", source)[0] == 0
    status, _, err = cli("run", "--nvcc", "--default-stream per-thread", source)
    assert status == 1 and "race: set at" in err and "which cudaMemset at" in err
