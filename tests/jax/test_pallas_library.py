"""Some of the kernels that JAX ships. benchmarks/pallas_library.py has the rest."""

import runpy
from pathlib import Path

import pytest

LIBRARY = Path(__file__).parents[2] / "benchmarks" / "pallas_library.py"


@pytest.mark.parametrize("name", ["gpu layer norm", "tpu grouped matmul", "tpu paged attention"])
def test_it_passes_as_shipped_and_fails_with_a_race_planted(name):
    library = runpy.run_path(str(LIBRARY))
    kernel = library["KERNELS"][name]
    shipped = library["campaign"](kernel)
    assert shipped.ok and not shipped.warnings, shipped
    planted = library["campaign"](kernel, list(kernel.faults)[-1])
    assert {failure.kind for failure in planted.failures} == {"race"}
