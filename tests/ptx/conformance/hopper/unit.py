"""The device functions that this suite's kernels share."""

from pathlib import Path

from tests.ptx.conformance.harness import Unit

HOPPER = Unit(Path(__file__).with_name("hopper.cuh").read_text(), "sm_90a")
