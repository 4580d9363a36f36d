"""Clusters and tensor maps through the host's API, against what the same program printed on an H200."""

from pathlib import Path

PROGRAM = Path(__file__).with_name("programs") / "hopper.cu"


def test_it_prints_what_a_gpu_did(cli):
    status, out, err = cli("run", "--nvcc", "-arch=sm_90a -lcuda", PROGRAM)
    assert (status, out) == (0, PROGRAM.with_suffix(".h200.txt").read_text()), err
    assert "is no multiple of its clusters (4, 1, 1)" in err
