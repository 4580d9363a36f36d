"""The numpy interpreter against XLA, both in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gpuemu_core.adapters import adapter_for
from gpuemu_core.base.errors import Undefined
from gpuemu_core.plugin.adapter import Arithmetic
from gpuemu_jax.interpreter import elementwise, indexing
from gpuemu_jax.interpreter.machine import equations_in

X = np.random.default_rng(0).normal(size=(4, 6, 5))
N = np.array([-(2**31), -7, -1, 0, 1, 5, 33, 2**31 - 1], np.int32)
ROWS = np.array([3, 0, 9, -1, 3])
UNARY = [
    *(
        "abs",
        "acos",
        "acosh",
        "asin",
        "asinh",
        "atan",
        "atanh",
        "cbrt",
        "ceil",
        "cos",
        "cosh",
        "erf",
        "erf_inv",
    ),
    *("erfc", "exp", "exp2", "expm1", "floor", "is_finite", "lgamma", "log", "log1p", "logistic", "neg"),
    *("rsqrt", "sign", "sin", "sinh", "sqrt", "square", "stop_gradient", "tan", "tanh", "digamma"),
]
BINARY = ["add", "atan2", "div", "eq", "ge", "gt", "le", "lt", "max", "min", "mul", "ne", "pow", "rem", "sub"]
INTEGER = ["div", "rem", "mul", "shift_left", "shift_right_arithmetic", "shift_right_logical", "bitwise_xor"]


def conv(x, **options):
    groups = options.get("feature_group_count", 1)
    kernel = x.reshape(-1)[: 2 * 4 * 6 // groups].reshape(2, 6 // groups, 4)
    options = {"window_strides": (1,), "padding": "SAME", **options}
    return lax.conv_general_dilated(x, kernel, dimension_numbers=("NCW", "WIO", "NWC"), **options)


def pool(x, start, combine):
    return lax.reduce_window(
        x, start, combine, (1, 3, 2), (1, 2, 1), ((0, 0), (1, 1), (0, 1)), None, (1, 1, 2)
    )


def halvings(x):
    return lax.while_loop(lambda c: jnp.abs(c[0]).max() > 0.1, lambda c: (c[0] / 2, c[1] + 1), (x, 0))


@jax.custom_vjp
def doubled_slope(x):
    return jnp.sin(x)


doubled_slope.defvjp(lambda x: (jnp.sin(x), x), lambda x, upstream: (2 * upstream * jnp.cos(x),))

PROGRAMS = {
    "unary": lambda x: [getattr(lax, name)(x) for name in UNARY],
    "new in JAX 0.11": lambda x: [jnp.log2(x * x), jax.grad(lambda y: jnp.tanh(y).sum())(x)],
    "binary": lambda x: [getattr(lax, name)(x, x[::-1]) for name in BINARY],
    "rounding": lambda x: [
        f(jnp.floor(x * 4) / 2) for f in (jnp.round, lax.round, lambda y: lax.clamp(-1.0, y, 0.5))
    ],
    "integers": lambda x: [getattr(lax, name)(*jnp.meshgrid(N, N)) for name in INTEGER],
    "logic": lambda x: [
        (x > 0) & (x < 1) | ~(x > -1),
        (x > 0).any(1),
        (x > -1).all(0),
        jnp.bitwise_xor.reduce(N),
    ],
    "casts": lambda x: [
        (x * 1e10 / (x > -1)).astype("int32"),
        jnp.sqrt(x * 1e38).astype("int64"),
        (x * 99).astype("uint8"),
        x.astype("bool"),
        jnp.asarray(N).astype("int8"),
        lax.bitcast_convert_type(x, jnp.uint32),
    ],
    "reductions": lambda x: [x.sum((0, 2)), x.prod(1), x.max(()), x.min(0), x.argmax(1), x.argmin(2), x**-3],
    "running": lambda x: [
        f(x, 1, reverse)
        for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp)
        for reverse in (0, 1)
    ],
    "moving": lambda x: [
        lax.reshape(x, (20, 6), (2, 0, 1)),
        lax.slice(x, (0, 1, 0), (4, 6, 5), (2, 2, 3)).T,
        jnp.flip(x, (0, 2))[None].squeeze(0),
        lax.pad(x, 7.0, ((-1, 2, 1), (1, -2, 0), (0, 0, 2))),
        *jnp.split(x, [1, 4], 1),
        *jnp.unstack(x, axis=1),
        jnp.concatenate([x, -x], 2),
        jnp.stack([x, -x], 1),
        jnp.tile(x, (1, 2, 1)),
        jnp.tril(x),
        jnp.array(x, copy=True),
        jax.device_put(lax.optimization_barrier(x)),
        lax.select_n((x > 0).astype(int) + (x > 1), x, -x, x * x),
    ],
    "windows": lambda x: [
        lax.dynamic_slice(x, (9, 1, 0), (2, 2, 5)),
        lax.dynamic_update_slice(x, x[:2, :2], (9, 1, 3)),
    ],
    "order": lambda x: [
        jnp.argsort(jnp.floor(x), 1),
        *lax.top_k(jnp.floor(x), 3),
        jnp.lexsort(jnp.floor(x[0])),
    ],
    "gather": lambda x: [
        x[ROWS, :, ROWS % 2],
        x[:, ROWS[:, None], ROWS],
        jnp.take(x, ROWS, 1),
        jnp.take_along_axis(x, jnp.argsort(x, 2)[..., :2], 2),
        jax.vmap(lambda y, at: lax.dynamic_slice(y, (at, 1), (2, 3)), (2, 0))(x, ROWS),
    ],
    "scatter": lambda x: [
        *(getattr(x.at[:, ROWS], f)(x[:, 1:]) for f in ("add", "subtract", "multiply", "max", "min")),
        x.at[1:3, ROWS[:3]].set(-x[:2, :3]),
        x.at[ROWS].add(1, mode="clip"),
        jax.vmap(lambda y, at: lax.dynamic_update_slice(y, -y[:2], (at, 0)), (2, 0))(x, ROWS),
        jax.grad(lambda y: jnp.take_along_axis(y, jnp.argsort(x, 1)[:, :2], 1).sum())(x),
    ],
    "products": lambda x: [
        jnp.einsum("abc,adc->bad", x, x),
        jnp.einsum("abc,abc", x, x),
        jnp.einsum("ab,cd", x[0], x[1]),
        lax.dot((x[0] * 50).astype("int8"), (x[1].T * 50).astype("int8"), preferred_element_type=jnp.int32),
    ],
    "convolutions": lambda x: [
        conv(x),
        conv(x, window_strides=(2,), padding=[(-1, 3)], lhs_dilation=(2,), rhs_dilation=(3,)),
        conv(x, feature_group_count=2),
        conv(x, batch_group_count=2),
        jax.grad(lambda y: (conv(y, feature_group_count=2) ** 2).sum())(x),
    ],
    "pooling": lambda x: [pool(x, 0.0, lax.add), pool(x, -jnp.inf, lax.max), pool(x, jnp.inf, lax.min)],
    "complex": lambda x: [jnp.fft.rfft(x).real, jnp.conj(lax.complex(x, -x) ** 2).imag],
    "control": lambda x: [
        *lax.scan(lambda c, row: (c * 0.5 + row, c), x[0], x, reverse=True),
        *lax.scan(lambda c, row: (c, row), 1.0, x[:0]),
        *jax.vmap(halvings)(x),
        lax.switch(x.argmax() + 5, [jnp.sin, jnp.cos], x),
        jax.grad(lambda y: jax.checkpoint(doubled_slope)(y).sum() + lax.map(jax.nn.relu, y).sum())(x),
    ],
    "solving": lambda x: [jnp.linalg.solve(x[0, :5], x[1].T)],
    "random": lambda x: [x + jax.random.normal(jax.random.split(jax.random.key(1))[0], (5,))],
}


def evaluate(function, *arrays, **arithmetic):
    return adapter_for("jax").evaluate(function, arrays, Arithmetic(**arithmetic))


def test_a_key_gives_the_numbers_that_it_gives_a_float32_kernel():
    (expected,) = jax.jit(PROGRAMS["random"])(X.astype(np.float32))
    np.testing.assert_allclose(evaluate(PROGRAMS["random"], X)[0], expected, atol=1e-6)


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != "random"])
def test_the_interpreter_agrees_with_xla(name):
    with jax.enable_x64(True):
        expected = jax.jit(PROGRAMS[name])(X)
    for index, (found, wanted) in enumerate(zip(evaluate(PROGRAMS[name], X), expected, strict=True)):
        compare = np.testing.assert_allclose if found.dtype.kind == "f" else np.testing.assert_array_equal
        close = {"rtol": 1e-11, "atol": 1e-13} if found.dtype.kind == "f" else {}
        compare(found, np.asarray(wanted), strict=True, err_msg=f"result {index}", **close)


def test_every_rule_that_computes_is_compared():
    with jax.enable_x64(True):
        programs = [jax.make_jaxpr(program)(X) for program in PROGRAMS.values()]
    seen = {equation.primitive.name for program in programs for equation in equations_in(program)}
    rules = {*elementwise.EXACT, *elementwise.INEXACT, *indexing.EXACT, *indexing.INEXACT}
    assert rules - seen <= {
        "gpuemu_tangents",  # gpuemu's own identity
        "log2",
        "one_minus_square",
        "name",
        "pvary",
        "reshard",
        "sharding_constraint",
        "stage",
        "copy",
    }


WEIGHTS = jnp.asarray(X[0], jnp.float32)


@jax.custom_vjp
def halved_in_half(x):
    return x.astype(jnp.float16) * 0.3


halved_in_half.defvjp(lambda x: (halved_in_half(x), None), lambda _, upstream: (upstream * 0.3,))


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        pytest.param(jax.jit(lambda x: x.astype(jnp.bfloat16) * 0.3), X * 0.3, id="jit"),
        pytest.param(halved_in_half, X * 0.3, id="custom_vjp"),
        pytest.param(lambda x: x * (WEIGHTS * 0.3), X * (np.float64(WEIGHTS) * 0.3), id="weights"),
        pytest.param(
            lambda x: lax.scan(lambda c, row: (c + row * 0.3, None), jnp.zeros((6, 5), jnp.float32), x)[0],
            X.sum(0) * 0.3,
            id="scan with a float32 carry",
        ),
        pytest.param(
            lambda x: lax.while_loop(
                lambda c: c[0] < 2,
                lambda c: (c[0] + 1, c[1] + x.astype("float16")),
                (0, jnp.zeros(x.shape, "float16")),
            )[1],
            X * 2,
            id="while with a half carry",
        ),
        pytest.param(
            lambda x: lax.cond(
                x[0, 0, 0] > 0, lambda: x.astype("float32") * 0.3, lambda: jnp.zeros(x.shape, "float32")
            ),
            X * 0.3,
            id="cond",
        ),
        pytest.param(lambda x: np.exp(np.asarray(x)), np.exp(X), id="numpy inside"),
        pytest.param(lambda x: x[x > 0].astype("float16") * 0.3, X[X > 0] * 0.3, id="boolean mask"),
    ],
)
def test_references_are_computed_in_float64(reference, expected):
    np.testing.assert_allclose(evaluate(lambda x: [reference(x)], X)[0], expected, rtol=1e-13, strict=True)
    assert not jax.config.jax_enable_x64


def test_a_trace_made_for_a_reference_is_never_used_for_the_users_call():
    rounded = jax.jit(lambda x: x.astype(jnp.float16))
    evaluate(lambda x: [rounded(x)], X)
    with jax.enable_x64(True):
        assert rounded(X).dtype == jnp.float16


def test_a_reference_is_traced_once_and_never_compiled(monkeypatch):
    from jax._src import compiler

    traced = []

    def reference(x):
        traced.append(x)
        jax.debug.print("{}", x)
        return [jax.nn.softmax(x @ x.mT)]

    monkeypatch.setattr(compiler, "compile_or_get_cached", None)
    for jitter in (None, np.ones):
        evaluate(reference, X[:, :3], jitter=jitter)
    assert len(traced) == 1


@pytest.mark.parametrize(
    ("reference", "reason"),
    [
        (lambda x: jax.pure_callback(np.sin, x, x), "a callback"),
        (lambda x: x.at[ROWS[1:] * 0].set(x), "two values to one place"),
        (lambda x: jax.ffi.ffi_call("nowhere", x)(x), r"a custom call \(nowhere\)"),
        (lambda x: lax.while_loop(lambda c: c == c, lambda c: c, x[0, 0, 0]), "a loop"),
    ],
)
def test_what_has_no_float64_twin_is_not_judged(reference, reason, monkeypatch):
    monkeypatch.setattr("gpuemu_jax.interpreter.machine._MAX_TRIPS", 10)
    with pytest.raises(Undefined, match=reason):
        evaluate(lambda x: [reference(x)], X)
