import numpy as np

import gpuemu
from gpuemu_core.adapters import adapter_for
from gpuemu_core.infer.calls import Call, Reference, infer_call
from gpuemu_core.infer.signatures import example, infer_op
from gpuemu_core.model.observation import Observation
from gpuemu_core.oracle.caveats import Caveats
from gpuemu_core.oracle.judge import judge

NUMPY = adapter_for("numpy")


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype("float32")


def judged(function, inputs, returned, **caveats):
    found = infer_call(Reference(function, NUMPY, "kernel"), Call(inputs, {}, returned))
    seen = Observation([returned[source] for source in found.sources.values()])
    return judge(found.op, found.inputs, seen, found.adapter, caveats=Caveats(**caveats))


def test_sizes_that_change_together_become_one_dimension():
    calls = [example({"x": normal(n, 4), "w": normal(n), "gain": 2.0}, {"y": normal(n, 4)}) for n in (2, 9)]
    op = infer_op(calls, lambda x, w, gain: x * w[:, None] * gain, "scale")
    assert op.signature == "x[N0, 4]: T, w[N0]: T, gain: float = 2.0 -> y[N0, 4]: T"
    assert op.dims == {"N0": range(2, 10)}
    assert gpuemu.fuzz(lambda x, w, gain: gain * x * w[:, None], op, iterations=4).ok


def test_more_outputs_than_a_signature_can_name_are_all_judged():
    def function(arrays):
        return {f"output of layer {n}": arrays["x"] * n for n in range(300)}

    inputs = {"x": normal(4)}
    results = function(inputs)
    assert judged(function, inputs, results).ok
    assert (
        judged(function, inputs, {**results, "output of layer 299": inputs["x"]}).output
        == "output of layer 299"
    )
    results.popitem()
    assert judged(function, inputs, results).kind == "shape"


def test_tf32_is_in_doubt_only_where_a_gpu_hides_it():
    def function(arrays):
        return {"output": arrays["a"] @ arrays["b"]}

    inputs = {"a": normal(8, 64), "b": normal(64, 9)}
    coarse = function({name: x.astype("float16").astype("float32") for name, x in inputs.items()})
    assert judged(function, inputs, coarse).kind == "mismatch"
    assert judged(function, inputs, coarse, on_gpu=True).ok
    scaled = {"output": function(inputs)["output"] * np.float32(1.0005)}
    assert judged(function, inputs, scaled, on_gpu=True).rules == ("unseen_tf32",)
    assert judged(function, inputs, {"output": coarse["output"] * 1.1}, on_gpu=True).kind == "mismatch"


def test_a_random_reference_accuses_nobody_unless_a_tolerance_covers_it():
    def noisy(x):
        return x + rng.uniform(0.01, 0.02, x.shape) * (x == x.max())

    x, rng = normal(40), np.random.default_rng(0)
    for _ in range(60):  # One draw in 14 is as good as the one before.
        assert gpuemu.check(gpuemu.Op("x[N] -> [N]", noisy), x, x + 1).rules == ("unrepeatable_reference",)
    assert gpuemu.check(gpuemu.Op("x[N] -> [N]", noisy, atol=0.1), x, x + 1).kind == "mismatch"
