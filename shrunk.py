"""The smallest failing case that `gpuemu minimize 0x3e4251d0270fc686` found. Run it with pytest or python."""

import gpuemu


def test_relu():
    kernel = gpuemu.load('kernels.py:relu')
    case = gpuemu.Case(
        'relu',
        sizes={'...0': 2, 'H': 4},
        dtype='float32',
        seed='0x90b7d5ac8b70f6a9',
        inputs={'x': [[0.0, 0.0, 0.0, 464.84375], [0.0, 0.0, 437.125, 0.0]]},
    )
    gpuemu.assert_valid(kernel, case, framework='numpy')


if __name__ == "__main__":
    test_relu()
