"""Backward passes of a live training loop, and dropout."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gpuemu
from gpuemu_core.live import flows, weights
from gpuemu_core.live.worker import WORKER
from tests.live.support import counts, outcome
from tests.live.test_torch import FAILED, PASSED
from tests.torch.test_compile import fresh_compiler, later  # noqa: F401

BACKWARD = "norm (backward)"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def plain(x, w):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * w


def function_with(fault=None, own_setup=False):
    def backward(ctx, dy):
        x, w = (each.float() for each in ctx.saved_tensors)
        r = torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
        h, g = x * r, dy.float() * w
        dx = r * (g - h * (g * h).mean(-1, keepdim=True) * (fault != "x"))
        rows = (dy.float() * h).flatten(0, -2)
        return dx, None if fault == "none" else rows[: -1 if fault == "w" else None].sum(0)

    def with_context(ctx, x, w):
        ctx.save_for_backward(x, w)
        return plain(x.float(), w.float()).to(x.dtype)

    parts = {"forward": with_context, "backward": backward}
    if own_setup:
        parts["forward"] = lambda x, w: plain(x, w)
        parts["setup_context"] = lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
    return type("Norm", (torch.autograd.Function,), {name: staticmethod(f) for name, f in parts.items()})


class Layer(nn.Module):
    def __init__(self, apply):
        super().__init__()
        self.weight, self.eps, self.kernel = nn.Parameter(torch.randn(32)), 1e-6, apply

    def forward(self, x):
        return self.kernel(x, self.weight)


def norm(fault=None, how="function", **options):
    against = {"op": "rmsnorm(eps=1e-6)"} if how.endswith("op") else {"reference": plain}
    validate = gpuemu.validate(**against, name="norm", **options)
    function = function_with(fault, own_setup=how == "setup")
    if how in ("class", "setup", "class op"):
        return Layer(validate(function).apply)
    if how == "module op":
        return validate(Layer(function.apply))
    if how == "module":
        return gpuemu.validate(reference=lambda self, x: plain(x, self.weight), name="norm")(
            Layer(function.apply)
        )
    return Layer(validate(lambda x, w: function.apply(x + 0, w).view_as(x)))


def inputs(rows=6):
    return torch.randn(2, rows, 32, requires_grad=True)


@pytest.mark.parametrize("how", ["function", "op", "class", "class op", "setup", "module", "module op"])
@pytest.mark.parametrize("fault", [None, "x", "w", "none"])
def test_a_wrong_backward_is_found_though_the_optimiser_steps_at_once(how, fault, later):  # noqa: F811
    model = nn.Sequential(nn.Linear(32, 32), norm(fault, how), nn.Linear(32, 3))
    (model(inputs()).square().mean() * 1e-4).backward()
    torch.optim.SGD(model.parameters(), 1e4).step()
    later()
    assert outcome("norm") == PASSED and outcome(BACKWARD) == (FAILED if fault else PASSED)
    assert not fault or counts(BACKWARD).last_failure.kind == "gradient"


def accumulated(layer, x):
    for _ in range(2):
        layer(x).sin().sum().backward()


def used_again(layer, x):
    (layer(layer(x).tanh_() + x) * x * layer.weight).sum().backward()


def retained(layer, x):
    y = layer(x)
    y.sin().sum().backward(retain_graph=True)
    y.cos().sum().backward()


def double(layer, x):
    (first,) = torch.autograd.grad(layer(x).sin().sum(), x, create_graph=True)
    first.square().sum().backward()


def checkpointed(layer, x):
    checkpoint(lambda x: layer(x * 2).sin(), x, use_reentrant=False).sum().backward()


def reentrant(layer, x):
    checkpoint(lambda x: layer(x * 2).sin(), x, use_reentrant=True).sum().backward()


def autocast(layer, x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        y = layer(F.dropout(x @ x[0].T @ x[0]))
    y.float().sin().sum().backward()


def hooked(layer, x):
    y = layer(x)
    y.register_hook(lambda gradient: gradient * 3)
    layer.weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    y.sin().sum().backward()


def after_a_trial_run(layer, x):
    with torch.no_grad():
        layer(x)
    trial = layer(x)
    (layer(x).sin() * trial.detach()).sum().backward()


LOOPS = [
    accumulated,
    used_again,
    retained,
    double,
    checkpointed,
    reentrant,
    autocast,
    hooked,
    after_a_trial_run,
]


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("how", ["function", "class op"])
@pytest.mark.parametrize("fault", [None, "x"])
def test_a_loop_is_judged_and_keeps_every_bit(loop, how, fault):
    found = []
    for layer in (Layer(function_with(fault).apply), norm(fault, how)):
        torch.manual_seed(1)
        layer.weight.data.normal_()
        loop(layer, x := inputs())
        found.append([x.grad, layer.weight.grad, torch.get_rng_state()])
    assert all(map(torch.equal, *found))
    passed, failed, *rest = outcome(BACKWARD)
    assert (bool(passed), bool(failed), *rest) == (not fault, bool(fault), 0, {})


@pytest.mark.parametrize("how", ["class", "setup"])
def test_a_decorated_autograd_function_still_compiles(how):
    layer, x = norm(how=how), inputs()
    (found,) = torch.autograd.grad(
        torch.compile(layer, backend="aot_eager", fullgraph=True)(x).sin().sum(), x
    )
    assert outcome("norm") == PASSED
    torch.testing.assert_close(found, torch.autograd.grad(plain(x, layer.weight).sin().sum(), x)[0])


@pytest.mark.parametrize("gain", [1, 1.02])
def test_two_percent_in_bfloat16(gain):
    @gpuemu.validate("rmsnorm(eps=1e-6)", name="norm")
    def kernel(x, w):
        y = plain(x.float(), w.float())
        return (y * gain - y.detach() * (gain - 1)).to(x.dtype)

    x = inputs(64).bfloat16()
    kernel(x, nn.Parameter(torch.randn(32).bfloat16())).float().sin().mean().backward()
    assert outcome(BACKWARD) == (PASSED if gain == 1 else FAILED)


def test_a_backward_that_never_comes_holds_nothing():
    layer, x = norm(), inputs()
    gc.disable()
    try:
        y = layer(h := x * 2)
        alive = [weakref.ref(h), weakref.ref(y)]
        assert outcome() == PASSED and WORKER.held > 0
        del h, y
        assert WORKER.held == 0 and not any(each() is not None for each in alive)
    finally:
        gc.enable()


def test_raise_mode_raises_from_backward():
    y = norm("w", mode="raise")(inputs())
    with pytest.raises(gpuemu.ValidationError, match=r"norm \(backward\) is wrong: gradient.*grad of w"):
        y.sin().sum().backward()


def test_under_distributed_data_parallel():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(32, 32), norm("w", "module op")))
        for _ in range(2):
            model(inputs()).sin().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert outcome(BACKWARD) == FAILED


@pytest.mark.parametrize("gain", [1, 1.01])
def test_one_tensor_as_several_arguments(gain):
    @gpuemu.validate("attention", name="norm")
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k * gain - k.detach() * (gain - 1), v)

    x = torch.randn(1, 2, 5, 8, requires_grad=True)
    attend(x, x, x).sin().sum().backward()
    assert outcome(BACKWARD) == (PASSED if gain == 1 else FAILED)


def test_a_weight_that_autocast_casts_once_for_several_calls():
    kernel = gpuemu.validate(reference=F.linear, name="norm", sample_rate=1)(lambda x, w: F.linear(x, w))
    w = nn.Parameter(torch.randn(32, 32) / 6)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        y = F.linear(kernel(kernel(inputs(), w), w), w)
    y.float().sin().sum().backward()
    assert outcome(BACKWARD) == (2, 0, 0, {})


def test_a_reference_with_weights_of_its_own():
    layer = nn.Linear(32, 4)
    kernel = gpuemu.validate(reference=copy.deepcopy(layer), name="norm")(lambda input: layer(input))
    kernel(inputs()).sin().sum().backward()
    assert outcome(BACKWARD) == PASSED


def test_a_result_that_feeds_another():
    def both(x):
        return (h := x.sin()), h.exp(), x

    sum(
        each.square().sum() for each in gpuemu.validate(reference=both, name="norm")(both)(inputs())
    ).backward()
    assert outcome(BACKWARD) == PASSED


def test_an_auxiliary_loss_is_no_false_alarm():
    kept = []

    @gpuemu.validate(reference=lambda x: x.sin().exp(), name="norm")
    def kernel(x):
        kept.append(x.sin())
        return kept[0].exp()

    (kernel(inputs()).sum() + kept[0].square().sum()).backward()
    assert outcome(BACKWARD) == (0, 0, 0, {"a gradient entered from outside the call": 1})


@pytest.mark.parametrize(
    "reference", [torch.round, lambda x: x.numpy().round(), lambda x: x.detach().round()]
)
def test_a_reference_without_a_gradient_accuses_nobody(reference):
    kernel = gpuemu.validate(reference=reference, name="norm")(
        lambda x: x.round().detach() + (x - x.detach())
    )
    kernel(inputs()).sin().sum().backward()
    assert outcome(BACKWARD) == (0, 0, 0, {"the reference has no gradient": 1})


@pytest.mark.parametrize("scale", [2.0**-22, 1.0, 2.0**14])
def test_a_loss_scale_is_no_false_alarm(scale):
    def block(x, w):
        return F.linear(F.gelu(F.linear(x, w)), w)

    with torch.autocast("cpu", dtype=torch.float16):
        y = gpuemu.validate(reference=block, name="norm")(block)(inputs(), nn.Parameter(torch.randn(32, 32)))
    y.backward(torch.randn_like(y) * scale)
    assert outcome(BACKWARD)[1] == 0 and (scale != 1 or outcome(BACKWARD) == PASSED)


@pytest.mark.parametrize("fault", [None, "x"])
def test_of_a_huge_call_some_rows_are_judged(fault, caplog):
    x = torch.randn(2**17 + 1, 32, requires_grad=True)
    norm(fault, "class op")(x).backward(x.detach().flip(0))
    assert outcome(BACKWARD) == (FAILED if fault else PASSED)
    assert "the gradient of w is too large to be judged" in caplog.text


@pytest.mark.parametrize("gain", [1, 1.01])
def test_the_large_weights_of_a_module_take_turns(gain, monkeypatch):
    monkeypatch.setattr(weights, "_COPIED_WEIGHTS", 2**14)
    monkeypatch.setattr(flows, "_LARGE", 2**15)
    monkeypatch.setattr(flows, "_EXCERPT", 2**14)

    class Block(nn.Sequential):
        def forward(self, x):
            w = self[1].weight
            return F.linear(self[0](x).tanh(), w * gain - w.detach() * (gain - 1), self[1].bias)

    block = gpuemu.validate(reference=lambda self, x: self[1](self[0](x).tanh()), name="norm")(
        Block(nn.Linear(32, 2000), nn.Linear(2000, 32))
    )
    for _ in range(2):
        block(inputs()).sin().sum().backward()
        torch.optim.SGD(block.parameters(), 0.01).step()
    assert outcome(BACKWARD) == ((2, 0, 0, {}) if gain == 1 else (1, 1, 0, {}))


@pytest.mark.parametrize("gain", [1, 1.01])
def test_the_decorator_above_a_compiled_model(gain):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    def backward(graph, _):
        return make_boxed_func(lambda *given: [x if x is None else x * gain for x in graph(*given)])

    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=backward)
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 16), nn.LayerNorm(16), nn.ReLU(), nn.Linear(16, 9))
    ids = torch.randint(9, (20,))
    F.cross_entropy(gpuemu.validate(name="norm")(torch.compile(model, backend=backend))(ids), ids).backward()
    assert outcome(BACKWARD) == (PASSED if gain == 1 else FAILED)


def dropped(x, w):
    return F.dropout(plain(F.dropout(x, 0.1), w), 0.3)


RANDOM = (0, 0, 0, {"random": 1})


@pytest.mark.parametrize(
    ("kernel", "forward", "backward"),
    [
        (dropped, PASSED, PASSED),
        (lambda x, w: F.dropout(function_with("x").apply(F.dropout(x, 0.1), w), 0.3), PASSED, FAILED),
        (lambda x, w: dropped(x, w) * 0.9, FAILED, (0, 0, 0, {"the forward result is wrong": 1})),
        (lambda x, w: F.dropout(plain(F.dropout(x, 0.1), w).flip(0), 0.3).flip(0), RANDOM, RANDOM),
        (
            lambda x, w: plain(x * (torch.rand_like(x) > 0.1), w) * (torch.rand_like(x) > 0.3) / 0.7,
            RANDOM,
            RANDOM,
        ),
    ],
    ids=["right", "wrong backward", "wrong scale", "another second mask", "its own masks"],
)
def test_a_reference_gets_the_masks_of_dropout(kernel, forward, backward):
    x, w = inputs(), torch.randn(32)
    state = torch.get_rng_state()
    expected, after = kernel(x, w), torch.get_rng_state()
    torch.set_rng_state(state)
    y = gpuemu.validate(reference=dropped, name="norm")(kernel)(x, w)
    y.sin().sum().backward()
    assert (outcome("norm"), outcome(BACKWARD)) == (forward, backward)
    assert torch.equal(y, expected) and torch.equal(torch.get_rng_state(), after)
