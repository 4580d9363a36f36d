"""`jax.jit` under GPUEMU_WATCH=auto, and what is compiled ahead of time."""

import contextlib
import copy
import functools
import inspect
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import pjit
from jax._src.interpreters import mlir

import gpuemu
from gpuemu_core.live.programs import judging
from gpuemu_jax import auto, plugin
from gpuemu_jax.jitted import unwatched
from tests.adapters.counting import tally, validated
from tests.jax.faults import miscompiled, two_per_cent_off
from tests.live.conftest import fresh_counts  # noqa: F401
from tests.live.support import counts, normal, outcome, run_python

X = jnp.asarray(normal(8, 16))
PASSED, FAILED = (1, 0, 0, {}), (0, 1, 0, {})


@pytest.fixture
def watching(monkeypatch):
    monkeypatch.setenv("GPUEMU_SAMPLE_RATE", "0")
    for owner, name in ((pjit, "make_jit"), (pjit.jit_p, "impl")):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    monkeypatch.setattr(auto, "_watches", {})
    monkeypatch.setattr(auto, "_by_source", {})
    plugin.watch_jit(jax)


def weights(width=16, layers=4, dtype="float32"):
    return {
        f"layer{at}": {
            "w": jnp.asarray(normal(width, width, seed=at) / width**0.5, dtype),
            "b": jnp.zeros(width, dtype),
        }
        for at in range(layers)
    }


def model(params, x, key=None):
    for at, (name, layer) in enumerate(params.items()):
        with jax.named_scope(name):
            x = (jnp.arctan if at == 2 else jnp.tanh)(x @ layer["w"] + layer["b"])
            if key is not None and at == 1:
                x = jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0)
    return x


def test_a_script_is_checked_with_no_change(tmp_path):
    script = """
        import jax, jax.numpy as jnp
        from jax import jit

        @jit
        def shifted(y):
            return jnp.tanh(y) * 2

        print(float(shifted(jnp.linspace(0, 1, 5)).sum() + jnp.linalg.norm(jnp.ones(4))))
        import gpuemu
        gpuemu.flush()
        print({name: counts.passed for name, counts in gpuemu.stats().items()})
    """
    done = run_python(tmp_path, "main.py", files={"main.py": script}, GPUEMU_WATCH="auto")
    assert done.stdout.splitlines()[-1] == "{'shifted': 1}", done.stderr
    assert "1 jitted function" in done.stderr


@pytest.mark.usefixtures("watching")
class TestAuto:
    def test_each_new_class_is_checked_and_nothing_is_traced_or_compiled_again(self):
        traces, events = [], []

        @functools.partial(jax.jit, static_argnames="power")
        def f(x, scale, power=2):
            traces.append(x.shape)
            return inner(x) ** power * scale

        inner, short = jax.jit(lambda x: jnp.sin(x)), X[:3]
        jax.monitoring.register_event_duration_secs_listener(
            listen := lambda name, *_, **__: events.append(name)
        )
        try:
            for scale in range(20):
                f(X, float(scale + 1)), f(short, 2.0), f(X, 2.0, power=3)
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)
        assert len(traces) == sum(name.endswith("backend_compile_duration") for name in events) == 3
        assert outcome("f") == (3, 0, 0, {}) and counts("f").calls == 60
        assert list(gpuemu.stats()) == ["f"]

    def test_a_warm_up_on_zeros_is_followed_by_another_check(self):
        f = jax.jit(lambda x: jnp.arctan(x))
        with two_per_cent_off():
            f(X * 0)
            gpuemu.flush()
            f(X)
        assert outcome() == (0, 1, 1, {})

    def test_the_object_keeps_its_interface(self):
        def f(x, n):
            """Its words."""
            return x * n

        watched = jax.jit(static_argnums=1, donate_argnums=0)(f)
        plain = unwatched(watched)
        assert plain is not watched
        assert isinstance(watched, type(plain)) and isinstance(watched, jax.stages.Wrapped)
        assert (watched.__wrapped__, watched.__doc__, watched.__name__) == (f, f.__doc__, "f")
        assert inspect.signature(watched) == inspect.signature(f) and repr(watched) == repr(plain)
        assert watched.lower(X, 2).as_text() == plain.lower(X, 2).as_text()
        assert (
            isinstance(watched.trace(X, 2), jax.stages.Traced) and watched.eval_shape(X, 2).shape == X.shape
        )
        assert jax.export.export(watched)(X, 2).in_avals[0].shape == X.shape
        assert watched.__reduce_ex__(4)[0] is plain.__reduce_ex__(4)[0]
        given = X + 0
        np.testing.assert_array_equal(copy.deepcopy(watched)(given, 2), X * 2)
        assert given.is_deleted() and outcome() == PASSED
        watched.clear_cache()
        assert watched._cache_size() == 0
        with pytest.raises(TypeError, match="missing 1 required"):
            watched(X)

    @pytest.mark.parametrize("stage", ["lower", "trace"])
    def test_what_is_compiled_ahead_of_time_is_checked(self, stage):
        with two_per_cent_off():
            staged = getattr(jax.jit(lambda n, x: jnp.arctan(x * n), static_argnums=0), stage)(
                2, jax.typeof(X)
            )
            compiled = (staged.lower() if stage == "trace" else staged).compile()
        compiled(X)
        assert isinstance(compiled, jax.stages.Compiled) and outcome() == FAILED

    def test_a_failure_names_its_layer(self):
        with two_per_cent_off():
            jax.jit(functools.partial(model))(weights(), X)
            assert outcome() == FAILED
        assert "in layer2, at test_auto.py" in counts().last_failure.details["operation"]

    @pytest.mark.parametrize(("dtype", "is_right"), [("float32", False), ("bfloat16", True)])
    def test_a_train_step_with_dropout_is_judged_on_its_updates(self, dtype, is_right):
        """The fault is in the backward pass alone, and moves no weight by a hundred-thousandth of itself."""

        @jax.custom_vjp
        def marked(x):
            return x

        marked.defvjp(lambda x: (x, None), lambda _, upstream: (jnp.arcsinh(upstream * 2**-20) * 2**20,))

        @functools.partial(jax.jit, donate_argnums=0)
        def step(params, x, key):
            def loss(params):
                narrow = jax.tree.map(lambda each: each.astype(dtype), (params, x))
                return jnp.square(marked(model(*narrow, key).astype("float32")) - 1).mean()

            value, gradients = jax.value_and_grad(loss)(params)
            return jax.tree.map(lambda each, gradient: each - 1e-3 * gradient, params, gradients), value

        with miscompiled(jax.lax.asinh_p, lambda right: right * (1 if is_right else 1.02)):
            step(weights(), X, jax.random.key(1))
        assert outcome() == (PASSED if is_right else FAILED)
        assert is_right or counts().last_failure.output.startswith("the change of params_layer")

    def test_grad_of_a_jitted_function_is_checked_both_ways(self):
        jax.grad(jax.jit(lambda x: jnp.sin(x @ x.T).sum()))(X)
        assert outcome() == (2, 0, 0, {})

    @pytest.mark.parametrize("is_right", [True, False])
    def test_weights_beyond_the_queue_are_borrowed_and_widened_in_turn(self, is_right, monkeypatch):
        monkeypatch.setenv("GPUEMU_QUEUE_SIZE", "1MB")
        params, x = weights(256, 24 if is_right else 10, "bfloat16"), jnp.asarray(normal(2, 256), "bfloat16")

        def parallel(params, x):
            return sum(jnp.arctan(x @ layer["w"].T) ** 2 for layer in params.values())

        with miscompiled(jax.lax.atan_p, lambda right: right if is_right else right * 1.5):
            compiled = jax.jit(parallel).lower(params, x).compile()
        validated(jax.jit(lambda x: x.sum()))[0](x)  # The oracle's own tables are made once.
        gpuemu.flush()
        tracemalloc.start()
        try:
            compiled(params, x)
            assert outcome("parallel") == (PASSED if is_right else FAILED)
            assert not is_right or tracemalloc.get_traced_memory()[1] < 24 * 256 * 256 * 8 / 3
        finally:
            tracemalloc.stop()

    def test_what_cannot_be_kept_is_a_gap_and_no_pass(self, monkeypatch):
        monkeypatch.setenv("GPUEMU_QUEUE_SIZE", "100kB")
        jax.jit(lambda params: jax.tree.map(jnp.sin, params), donate_argnums=0)(weights(128))
        assert outcome() == (0, 0, 0, {"overwrites or frees more than GPUEMU_QUEUE_SIZE holds": 1})

    def test_pmap_is_a_named_gap(self):
        jax.pmap(lambda x: x * 2)(X[:1])
        assert not counts().checked and list(counts().skipped) == ["a device mesh (pmap) has no float64 twin"]

    def test_a_named_check_takes_the_place_of_the_automatic_one(self):
        checked, stats = validated(jax.jit(lambda x: jax.nn.softmax(x)), "softmax")
        checked(X)
        assert tally(stats) == (1, 0) and len(gpuemu.stats()) == 1


@pytest.mark.parametrize("bare", [True, False])
def test_a_decorated_function_is_checked_ahead_of_time_too(bare):
    options = {} if bare else {"reference": lambda n, x, shift: jnp.arctan(x * n) + shift}
    for fault, expected in ((contextlib.nullcontext(), (1, 0)), (two_per_cent_off(), (0, 1))):
        kernel = jax.jit(
            lambda n, x, shift: jnp.arctan(x * n) + shift, static_argnums=0, static_argnames="shift"
        )
        checked, stats = validated(kernel, **options)
        with fault:
            compiled = checked.lower(3, jax.ShapeDtypeStruct(X.shape, X.dtype), shift=1).compile()
        compiled(X)
        assert tally(stats) == expected


def test_a_rounded_reciprocal_in_every_layer_is_no_error_of_scale():
    """XLA's GPU compiler turns a division by a constant into this."""

    def with_reciprocal(context, x, y):
        return mlir.lower_fun(lambda x, y: x * jnp.bfloat16(1.109375), multiple_results=False)(context, x, y)

    def dropped_out(x):
        return functools.reduce(lambda x, _: jax.lax.optimization_barrier(x / 0.9), range(6), x)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(mlir._lowerings, jax.lax.div_p, mlir.LoweringRuleEntry(with_reciprocal, True))
        checked, stats = validated(jax.jit(dropped_out))
        checked(jnp.asarray(normal(32, 32), "bfloat16"))
    assert tally(stats) == (1, 0)


def test_one_wrong_element_of_a_large_output_is_found(monkeypatch):
    for name in ("_WHOLE", "_KEPT"):
        monkeypatch.setattr(judging, name, 2**10)
    with miscompiled(jax.lax.atan_p, lambda right: right.at[234, 167].add(0.01)):
        checked, stats = validated(jax.jit(lambda x: jnp.arctan(x[:, None] * x)))
        checked(jnp.asarray(normal(400)))
    assert tally(stats) == (0, 1) and "output[234, 167]" in stats().last_failure.message


@pytest.mark.parametrize("spec", ["bi,ij->bj", "bi,ji->bj", "ij,bi->jb", "ji,bi->jb", "ib,ij->ibj"])
def test_a_product_in_blocks_is_the_same_product(spec, monkeypatch):
    monkeypatch.setattr("gpuemu_jax.twin.weights._BLOCK", 1000)
    state, x = (
        {at: jnp.asarray(normal(80, 80, seed=at)) for at in range(4)},
        jnp.asarray(normal(80, 80, seed=9)),
    )
    order = slice(None, None, -1 if spec.endswith("jb") else 1)
    checked, stats = validated(
        jax.jit(lambda state, x: [jnp.einsum(spec, *(x, w)[order]) for w in state.values()])
    )
    checked(state, x)
    assert tally(stats) == (1, 0)
