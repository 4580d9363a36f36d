"""What is known of a dtype from its name."""

from gpuemu_core.base import dtypes


def test_the_size_in_a_name_is_numpys():
    assert [dtypes.itemsize(name) for name in dtypes.NAMES] == [
        dtypes.to_numpy(name).itemsize for name in dtypes.NAMES
    ]
