"""What the core relies on, asked of every adapter."""

import importlib
import importlib.util

import numpy as np
import pytest

import gpuemu
from gpuemu_core.adapters import adapter_for, framework_names, owner_of
from gpuemu_core.adapters.detect import detect_framework
from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import UsageError
from gpuemu_core.model.layouts import Layout, dense_strides
from gpuemu_core.model.observation import Observation
from gpuemu_core.oracle.judge import judge
from gpuemu_core.plugin.adapter import Arithmetic
from tests.adapters.dialects import BUILDERS, dialect

X = np.random.default_rng(0).normal(size=(3, 5))
WEIGHTS = np.random.default_rng(1).normal(size=(5, 4)).astype(np.float32)
# Few shapes, since JAX compiles a kernel for each.
DIMS = {"B": [3], "H": [7, 40]}
OPTIONAL = ["torch", "jax", "tf"]


@pytest.fixture(params=BUILDERS)
def m(request):
    return dialect(request.param)


@pytest.fixture(params=OPTIONAL)
def differentiable(request):
    return dialect(request.param)


def evaluate(m, function, *arrays, **arithmetic):
    return adapter_for(m.name).evaluate(lambda *xs: [function(*xs)], arrays, Arithmetic(**arithmetic))[0]


def fuzz(m, kernel, op, **options):
    options = {"iterations": 12, "seed": 0, "framework": m.name, "device": "cpu", **options}
    return gpuemu.fuzz(m.compiled(kernel), op, **options)


def kinds(result):
    return {failure.kind for failure in result.failures}


def softmax(m, x, shift=0.0):
    wide = m.cast(x, "float32")
    weights = m.exp(wide - m.top(wide))
    return m.like(weights / (m.total(weights) + shift), x)


def softmax_op(m, **options):
    return gpuemu.Op("x[B, H] -> [B, H]", reference=lambda x: softmax(m, x), dims=DIMS, **options)


def test_every_adapter_is_under_test():
    assert set(framework_names()) == set(BUILDERS)


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
@pytest.mark.parametrize("name", dtypes.NAMES)
def test_every_dtype_makes_the_round_trip_bit_for_bit(m, name, shape):
    adapter, dtype = adapter_for(m.name), dtypes.to_numpy(name)
    if dtypes.is_float(name):
        samples = [dtypes.largest(name), np.nan, -0.0, dtypes.smallest(name), 0.1, -3]
    else:
        samples = [1, 0] if name == "bool" else [np.iinfo(dtype).max, np.iinfo(dtype).min, 1]
    values = np.resize(np.array(samples, dtype), shape)
    with adapter.calling("cpu", [name], pytest.fail):
        placed = adapter.place(values, Layout(shape, dense_strides(shape)), "cpu", None)
        found = adapter.to_numpy(placed.array)
    assert owner_of(placed.array) is adapter
    assert (found.dtype, found.shape, found.tobytes()) == (dtype, shape, values.tobytes())
    assert placed.read().tobytes() == values.tobytes() and placed.gaps_intact()


def test_a_placed_array_takes_new_values_and_copies_are_private(m):
    adapter, values = adapter_for(m.name), X.astype(np.float32)
    placed = adapter.place(values, Layout(X.shape, dense_strides(X.shape)), "cpu", None)
    copy = adapter.to_numpy(placed.array)
    placed.write(-values)
    np.testing.assert_array_equal(copy, values)
    copy[...] = 0
    np.testing.assert_array_equal(adapter.to_numpy(placed.array), -values)


@pytest.mark.parametrize("narrow", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("branches", [False, True], ids=["straight", "branching on a value"])
def test_a_cast_inside_a_reference_rounds_nothing(m, narrow, branches):
    def reference(x):
        if branches and m.total(x)[0, 0] > 1e9:
            return x
        return m.exp(m.cast(x, narrow) * 0.1) + 1e-3

    np.testing.assert_allclose(evaluate(m, reference, X), np.exp(X * 0.1) + 1e-3, rtol=1e-14)


def test_float32_weights_that_a_reference_holds_are_widened(m):
    weights = m.array(WEIGHTS)
    for reference in (lambda x: x @ weights, lambda x: m.cast(x, "float32") @ weights):
        np.testing.assert_allclose(evaluate(m, reference, X), X @ WEIGHTS, rtol=1e-13)


@pytest.mark.parametrize("name", ["int32", "float8_e4m3fn"])
def test_casts_that_quantise_stay(m, name):
    found = evaluate(m, lambda x: m.cast(m.cast(x * 4, name), "float32"), X)
    np.testing.assert_array_equal(found, (X * 4).astype(dtypes.to_numpy(name)).astype(np.float64))


def test_unwidened_a_reference_rounds_as_written(m):
    narrow = X.astype(np.float32)
    found = evaluate(m, lambda x: m.cast(m.cast(x, "float16"), "float32"), narrow, widened=False)
    np.testing.assert_array_equal(found, narrow.astype(np.float16))


def test_int64_keeps_its_bits(m):
    values = np.array([2**53 + 1, -(2**62)])
    assert evaluate(m, lambda n: n + 2, values).tolist() == [2**53 + 3, 2 - 2**62]


@pytest.mark.parametrize(
    ("function", "steps"),
    [
        pytest.param(lambda m, x: m.exp(x), 1, id="exp"),
        pytest.param(lambda m, x: m.total(x), 1, id="sum"),
        pytest.param(lambda m, x: x[:, :3] @ x, 1, id="matmul"),
        pytest.param(lambda m, x: m.total(x * x) / 3, 3, id="three steps"),
        pytest.param(lambda m, x: m.top(m.where(x > 0, -x, m.relu(x[:, :1]))), 0, id="selecting"),
    ],
)
def test_jitter_reaches_each_inexact_step_once(m, function, steps):
    exact = evaluate(m, lambda x: function(m, x), X)
    jittered = evaluate(m, lambda x: function(m, x), X, jitter=lambda shape: np.full(shape, 1.5))
    np.testing.assert_allclose(jittered, exact * 1.5**steps, rtol=1e-14)


def test_results_belong_to_the_caller(m):
    given = X.copy()
    evaluate(m, lambda x: x, given)[...] = 0
    np.testing.assert_array_equal(given, X)


def test_a_reference_that_raises_is_blamed(m):
    op = gpuemu.Op("x[B, H] -> [B, H]", reference=lambda x: x.no_such_method(), dims=DIMS)
    with pytest.raises(UsageError, match=r"reference .* failed.*no_such_method"):
        fuzz(m, lambda x: -x, op)


def test_a_correct_kernel_passes_and_a_wrong_one_fails(m):
    passed = fuzz(m, lambda x: softmax(m, x), softmax_op(m))
    assert passed.ok and not passed.rejected, passed
    assert kinds(fuzz(m, lambda x: softmax(m, x, 1e-3), softmax_op(m, dtypes=["float32"]))) == {"mismatch"}
    assert kinds(fuzz(m, lambda x: m.cast(softmax(m, x), "float32"), softmax_op(m))) == {"dtype"}


def test_int64_indices_beside_floats(m):
    op = gpuemu.Op(
        "x[B, H], rows[B]: int64 -> [B, H]", reference=m.take, dims=DIMS, domains={"rows": range(3)}
    )
    assert fuzz(m, lambda x, rows: m.take(x, rows), op, iterations=6).ok
    assert kinds(fuzz(m, lambda x, rows: m.take(x, rows // 2), op, iterations=6)) == {"mismatch"}


def test_check_takes_the_frameworks_arrays(m):
    x = m.cast(m.array(X.astype(np.float32)), "bfloat16")
    for op in ("softmax", softmax_op(m)):
        assert gpuemu.check(op, (x,), softmax(m, x)).ok
        assert gpuemu.check(op, (x,), softmax(m, x, 0.5)).kind == "mismatch"


def test_gradients_pass_against_a_reference_and_a_built_in(differentiable):
    m = differentiable
    result = fuzz(m, lambda x: softmax(m, x), softmax_op(m), grad=True)
    assert result.ok, result
    assert fuzz(m, lambda x: softmax(m, x), "softmax", grad=True, iterations=3).ok


@pytest.mark.parametrize("kept", [0.0, 0.875], ids=["missing", "too small"])
def test_a_wrong_gradient_fails(differentiable, kept):
    m = differentiable

    def kernel(x):
        y = softmax(m, x)
        return m.detach(y) + kept * (y - m.detach(y)) if kept else m.detach(y)

    op = softmax_op(m, dtypes=["float32"])
    assert fuzz(m, kernel, op, iterations=4).ok
    assert kinds(fuzz(m, kernel, op, grad=True, iterations=4)) == {"gradient"}


def test_any_subgradient_passes_at_a_kink_or_a_tie(differentiable):
    m = differentiable
    few = {"domains": {"x": [-1.0, 0.0, 0.5, 2.0]}, "dims": DIMS, "dtypes": ["float32"]}
    relu = gpuemu.Op("x[B, H] -> [B, H]", reference=m.relu, **few)
    top = gpuemu.Op("x[B, H] -> [B, 1]", reference=m.top, **few)
    at_zero = fuzz(m, lambda x: m.where(x >= 0, x, x * 0), relu, grad=True)
    assert at_zero.ok, at_zero
    assert not fuzz(m, m.first_top, top, grad=True).failures


def test_numpy_has_no_gradients():
    m = dialect("numpy")
    with pytest.raises(UsageError, match="needs a framework with gradients"):
        fuzz(m, lambda x: softmax(m, x), softmax_op(m), grad=True)


@pytest.mark.parametrize(
    ("name", "module"), [("numpy", "numpy"), ("torch", "torch"), ("jax", "jax.numpy"), ("tf", "tensorflow")]
)
def test_the_framework_is_read_from_the_kernel(name, module):
    library = importlib.import_module(module)

    def kernel(x):
        return library.exp(x) * np.pi

    assert detect_framework(kernel) == detect_framework(dialect(name).compiled(kernel)) == name


def test_a_gpu_that_is_not_there_is_refused(m):
    adapter = adapter_for(m.name)
    assert adapter.choose_device("cpu") == "cpu" and adapter.default_precision("cpu") is None
    if adapter.choose_device("auto") != "cuda":
        with pytest.raises(UsageError, match="cuda"):
            adapter.choose_device("cuda")


@pytest.mark.parametrize("name", OPTIONAL)
def test_doctor_gives_the_version_or_names_the_extra(name, monkeypatch):
    plugin = importlib.import_module(f"gpuemu_{name}.plugin")
    line = plugin.gpuemu_doctor()[0]
    assert line.works and next(iter(adapter_for(name).versions().values())) in line.detail
    monkeypatch.setattr(importlib.util, "find_spec", lambda module: None)
    line = plugin.gpuemu_doctor()[0]
    assert not line.works and f".[{name}]" in line.detail
    with pytest.raises(UsageError, match=rf"\.\[{name}\]"):
        plugin.load()


@pytest.mark.parametrize("compiled", [False, True])
def test_attention_may_take_its_centre_from_its_rounded_output(differentiable, compiled):
    m, rng = differentiable, np.random.default_rng(0)
    s, v, upstream = 3 * rng.normal(size=(256, 4)), rng.normal(size=(4, 64)), rng.normal(size=(256, 64))
    s[:, 0] += 6
    # Each row's upstream gradient is nearly at right angles to the value that the row attends to.
    upstream -= 0.99 * np.outer(upstream @ v[0], v[0]) / (v[0] @ v[0])
    s, v, upstream = (each.astype(np.float16) for each in (s, v, upstream))
    p = np.exp(s.astype(np.float64))
    p /= p.sum(-1, keepdims=True)
    slopes = upstream.astype(np.float64) @ v.T.astype(np.float64)
    output = (p @ v).astype(np.float16)
    centre = (output.astype(np.float64) * upstream).sum(-1, keepdims=True)

    def reference(s, v):
        return m.softmax(s) @ v

    op = gpuemu.Op("s[M, N], v[N, D] -> [M, D]", m.compiled(reference) if compiled else reference)

    def verdict(centre):
        seen = Observation([output], [upstream], {"s": (p * (slopes - centre)).astype(np.float16)})
        return judge(op, {"s": s, "v": v}, seen, adapter_for(m.name))

    assert verdict(centre).ok
    assert verdict(0 * centre).kind == "gradient"


def test_a_gradient_that_is_always_zero_may_be_left_over_from_a_cancellation(differentiable):
    m, first = differentiable, np.arange(5) == 0
    op = gpuemu.Op("x[B, H], g[B, H] -> [B, H]", lambda x, g: x * m.exp(m.where(m.array(first), 0 * g, g)))
    x, g, upstream = (100 * X).astype(np.float32), X.astype(np.float32), np.ones(X.shape, np.float32)
    decay = np.exp(np.where(first, 0, g))

    def verdict(residue):
        gradients = {"x": decay, "g": np.where(first, np.float32(residue), x * decay)}
        seen = Observation([x * decay], [upstream], gradients)
        return judge(op, {"x": x, "g": g}, seen, adapter_for(m.name))

    assert verdict(1e-4).ok
    assert verdict(0.1).kind == "gradient"


def test_a_reference_that_works_in_place_has_a_gradient(differentiable):
    def reference(x):
        x *= 3
        return x

    op = gpuemu.Op("x[B, H] -> [B, H]", reference, dims=DIMS)
    assert fuzz(differentiable, lambda x: 3 * x, op, grad=True, iterations=3).ok


@pytest.mark.parametrize(("top", "status"), [(300, "inconclusive"), (30, "fail")])
def test_a_gradient_may_be_nan_after_its_result_overflowed(differentiable, top, status):
    x = np.linspace(1, top, 64).astype(np.float16)
    with np.errstate(over="ignore"):
        seen = Observation([x * x], [np.ones_like(x)], {"x": np.where(x == top, np.float16("nan"), 2 * x)})
    op = gpuemu.Op("x[N] -> [N]", lambda x: x * x)
    assert judge(op, {"x": x}, seen, adapter_for(differentiable.name)).status == status


def test_a_config_whose_attributes_are_its_keys_is_passed_over():
    class Config(dict):
        __getattr__ = dict.__getitem__

    config = Config(floor=0)
    assert detect_framework(lambda x: np.maximum(x, config.floor)) == "numpy"
