import numpy as np
import pytest

import gpuemu

ROWS = "x[B, H] -> [B, H]"
SMALL = {"B": range(1, 40), "H": range(1, 200)}


def test_a_random_reference_is_refused():
    noisy = gpuemu.Op(ROWS, lambda x: x + np.random.default_rng().normal(size=x.shape), dims=SMALL)
    with pytest.raises(gpuemu.UsageError, match="two answers"):
        gpuemu.fuzz(lambda x: x + np.ones_like(x), noisy, iterations=5)


def test_a_reference_may_refuse_a_short_axis():
    def windows(x):
        return np.lib.stride_tricks.sliding_window_view(x, (3, 3)).max((-1, -2))

    def kernel(x):
        return windows(x) if min(x.shape) > 2 else np.zeros((0, 0), x.dtype)

    result = gpuemu.fuzz(kernel, gpuemu.Op("x[B, H] -> [M, N]", windows, dims=SMALL), iterations=30)
    assert result.ok and "too small" in str(result)


def test_a_reference_that_cannot_do_tails_is_still_at_fault():
    op = gpuemu.Op(ROWS, lambda x: x.reshape(len(x), -1, 2).reshape(x.shape) + 0, dims=SMALL)
    with pytest.raises(gpuemu.UsageError, match="not the kernel"):
        gpuemu.fuzz(np.copy, op, iterations=30)


def test_a_crash_where_the_op_has_no_answer_is_not_a_fault():
    op = gpuemu.Op("x[N], p: float -> [N]", lambda x, p: x / (1 - p), domains={"p": [0.5, 1.0]})
    result = gpuemu.fuzz(lambda x, p: x * x.dtype.type(1 / (1 - p)), op, iterations=12)
    assert result.ok and "ZeroDivisionError" in str(result)
    elsewhere = gpuemu.fuzz(lambda x, p: x * (1 / (0.5 - p)), op, iterations=12)
    assert "crash" in {failure.kind for failure in elsewhere.failures}


@pytest.mark.parametrize(
    ("signature", "function", "advice"),
    [
        ("x[N], at[M]: int64 -> [M]", lambda x, at: np.take(x, at), '"at": gpuemu.domains.Indices'),
        ("x[B, H], axis: int -> [B, H]", lambda x, axis: np.flip(x, axis).copy(), '"axis": '),
    ],
)
def test_an_index_without_a_domain_is_explained(signature, function, advice):
    with pytest.raises(gpuemu.UsageError, match=advice):
        gpuemu.fuzz(function, gpuemu.Op(signature, function), iterations=20)


def test_a_reference_in_another_framework_is_found():
    torch = pytest.importorskip("torch")
    op = gpuemu.Op(ROWS, lambda x: torch.abs(x), dims=SMALL)
    assert gpuemu.fuzz(np.abs, op, iterations=6).ok
    assert gpuemu.fuzz(np.negative, op, iterations=6).failed


@pytest.mark.parametrize(
    ("signature", "reference"),
    [
        ("x[N], scale: float, y[N], N: int -> y", lambda x, scale: x * scale),
        ("x[N], scale: float, y[N], N: int -> y", lambda x, *, scale: x * scale),
        ("x[N], scale: float, y[N], N: int, shift: float = 0.0 -> y", lambda a, b: a * b),
    ],
)
def test_a_reference_takes_only_what_it_needs(signature, reference):
    def kernel(x, scale, y, n, short=False):
        y[: n - short] = (x.astype("float32") * scale)[: n - short]

    op = gpuemu.Op(signature, reference, dims={"N": range(1, 99)})
    assert gpuemu.fuzz(kernel, op, iterations=8).ok
    assert gpuemu.fuzz(lambda x, s, y, n: kernel(x, s, y, n, True), op, 4).failures[0].kind == "unwritten"


def test_a_pair_of_sizes_that_looks_like_bounds_is_pointed_out():
    def warnings(sizes):
        return gpuemu.fuzz(np.abs, gpuemu.Op("x[N] -> [N]", np.abs, dims={"N": sizes}), iterations=3).warnings

    assert "range(1, 513)" in warnings((1, 512))[0]
    assert not warnings((64, 128)) and not warnings([1, 512])


def test_two_values_that_look_like_bounds_are_pointed_out():
    def notes(values):
        return gpuemu.Op("x[N] -> [N]", np.abs, domains={"x": values}).notes

    assert "write (0.1, 10.0)" in notes([0.1, 10.0])[0]
    assert not notes([-1, 1]) and not notes((0.1, 10.0))


def test_a_reference_without_a_gradient_is_at_fault():
    torch = pytest.importorskip("torch")

    def fuzz(kernel, reference):
        return gpuemu.fuzz(kernel, gpuemu.Op(ROWS, reference, dims=SMALL), 3, "0", "torch", "cpu", grad=True)

    with pytest.raises(gpuemu.UsageError, match=r"reference .* has no gradient"):
        fuzz(torch.sin, torch.no_grad()(torch.sin))
    # A step function's gradient really is zero.
    assert fuzz(lambda x: x - x.detach() + x.detach().sign(), torch.sign).failures[0].kind == "gradient"


def test_a_varied_argument_reaches_a_kernel_that_takes_any_keyword():
    op = gpuemu.Op("x[N], *, by: int = 2 -> [N]", lambda x, by: x * by, domains={"by": [4]}, dims={"N": 9})
    assert gpuemu.fuzz(lambda x, **more: x * x.dtype.type(more["by"]), op, iterations=8).ok
    assert gpuemu.fuzz(lambda x, **more: x + x, op, iterations=8).failed


def test_a_flag_with_a_default_is_varied():
    op = gpuemu.Op("x[9], flip: bool = False -> [9]", lambda x, flip: -x if flip else +x)
    assert gpuemu.fuzz(lambda x, flip=False: np.copy(x), op, iterations=20).failed
    assert gpuemu.fuzz(lambda x, flip=True: np.negative(x), op, iterations=20).failed
    assert gpuemu.fuzz(lambda x: np.copy(x), op, iterations=20).ok
