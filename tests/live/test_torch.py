import copy

import pytest
import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import gpuemu
from tests.live.support import counts, outcome

PASSED, FAILED = (1, 0, 0, {}), (0, 1, 0, {})


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("given", [{"op": "softmax"}, {"reference": lambda x: x.float().softmax(-1)}])
def test_right_and_wrong_kernels(given, dtype):
    x = randn(33, 6, dtype=dtype).T
    gpuemu.validate(**given, name="right")(lambda x: x.softmax(-1))(x)
    gpuemu.validate(**given, name="wrong")(lambda x: x.softmax(0))(x)
    assert (outcome("right"), outcome("wrong")) == (PASSED, FAILED)


def test_autograd_and_the_random_state_are_untouched():
    @gpuemu.validate("silu", mode="raise")
    class Silu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x.sigmoid()

        @staticmethod
        def backward(ctx, upstream):
            return torch.ops.aten.silu_backward(upstream, *ctx.saved_tensors)

    x, state = randn(3, 5).requires_grad_(), torch.get_rng_state()
    checked = gpuemu.validate(reference=torch.nn.functional.silu, name="outer", mode="raise")(Silu.apply)
    (gradient,) = torch.autograd.grad(checked(x).sum(), x)
    assert torch.equal(gradient, torch.autograd.grad(torch.nn.functional.silu(x).sum(), x)[0])
    assert outcome("Silu") == outcome("outer") == PASSED
    assert torch.equal(state, torch.get_rng_state()) and x._version == 0


@pytest.mark.parametrize("given", [{"op": "layernorm"}, {"reference": torch.nn.LayerNorm.forward}])
def test_a_module_stays_itself(given):
    layer = torch.nn.LayerNorm(8, eps=0.1)
    torch.nn.init.normal_(layer.weight), torch.nn.init.normal_(layer.bias)
    assert gpuemu.validate(**given)(layer) is layer and list(layer.state_dict()) == ["weight", "bias"]
    clone = copy.deepcopy(layer)
    torch.nn.init.ones_(clone.weight)
    with torch.inference_mode():
        assert not torch.equal(layer(randn(2, 8)), clone(randn(2, 8)))
    assert outcome("LayerNorm") == (2, 0, 0, {})


@pytest.mark.parametrize("layer", [torch.nn.RMSNorm(8), torch.nn.LayerNorm((4, 8))])
def test_an_attribute_that_the_op_cannot_take_is_no_false_alarm(layer):
    gpuemu.validate(layer)(randn(4, 8) * 1e-3)
    assert outcome() == (0, 0, 1, {})


def test_references_with_other_parameters():
    x = randn(4, 4)
    gpuemu.validate(reference=torch.matmul, name="native")(lambda a, b, BLOCK=8: a @ b)(x, x.T)
    gpuemu.validate(reference=lambda x, axis=-1: x.sum(axis), name="renamed")(lambda x, dim=-1: x.sum(dim))(
        x, 0
    )
    assert outcome("native") == outcome("renamed") == PASSED


def test_a_module_can_be_the_reference():
    layer = torch.nn.Linear(8, 4)
    gpuemu.validate(reference=layer)(lambda x: torch.addmm(layer.bias, x, layer.weight.T))(randn(2, 8))
    torch.nn.init.zeros_(layer.weight)
    assert outcome() == PASSED


def test_autocast_lowers_the_precision_asked_for():
    kernel = gpuemu.validate("matmul")(lambda a, b: a @ b)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert kernel(randn(8, 64), randn(64, 8, seed=1)).dtype == torch.bfloat16
    assert outcome() == PASSED


def test_rows_of_a_big_tensor():
    x = randn(1, 1024, dtype=torch.bfloat16).expand(2, 1500, 1024)
    y = x.softmax(-1)
    y[-1, -1] = 0
    gpuemu.validate("softmax")(lambda x: y)(x)
    assert outcome() == FAILED and "output[1, 1499, " in counts().last_failure.message


def test_a_reference_cannot_change_the_program():
    total = torch.zeros(3)
    state = torch.get_rng_state()
    gpuemu.validate(reference=lambda x: total.add_(x), name="writes")(torch.clone)(randn(3))
    gpuemu.validate(reference=lambda x: x + torch.rand(3), name="draws")(torch.clone)(randn(3))
    gpuemu.validate(reference=lambda x: x + is_in_torch_dispatch_mode(), name="flags")(torch.clone)(randn(3))
    assert outcome("writes")[3] == {"writes to the program's state": 1} and outcome("draws")[3] == {
        "random": 1
    }
    assert outcome("flags") == PASSED and not total.any() and torch.equal(state, torch.get_rng_state())


def test_a_tie_is_no_false_alarm():
    kernel = gpuemu.validate(reference=lambda x: x.topk(2).indices)(lambda x: x.topk(2).indices.flip(-1))
    kernel(torch.tensor([[1.0, 3.0, 3.0, 0.0]]))
    assert outcome() == (0, 0, 1, {})
    kernel(randn(2, 9))
    assert counts().failed == 1


@pytest.mark.filterwarnings("ignore")
def test_tracers_and_odd_tensors_pass_through():
    @gpuemu.validate("relu", mode="raise")
    def relu(x):
        return torch.relu(x)

    x = randn(2, 3)
    for transformed in (torch.vmap(relu), torch.fx.symbolic_trace(relu), torch.jit.script(relu)):
        assert torch.equal(transformed(x), x.relu())
    assert torch.equal(torch.func.grad(lambda x: relu(x).sum())(x), (x > 0).float())
    relu(x.to("meta")), relu(randn(4, 4).to_sparse())
    assert outcome() == (0, 0, 0, {"traced": 4, "not a dense tensor": 1})
    relu(x)
    assert counts().passed == 1


def test_emulated_tensors_are_checked():
    kernel = gpuemu.validate("softmax", mode="raise")(lambda x, dim=-1: x.softmax(-1))
    with gpuemu.emulate():
        assert kernel(randn(4, 5).cuda()).is_cuda
        with pytest.raises(gpuemu.ValidationError):
            kernel(randn(4, 5).cuda(), 0)
    assert outcome() == (1, 1, 0, {})


@pytest.mark.parametrize(("inplace", "passed"), [(True, 1), (False, 0)])
def test_a_module_may_say_that_it_works_in_place(inplace, passed):
    class Overwrites(torch.nn.ReLU):
        def forward(self, x):
            return x.relu_()

    gpuemu.validate("relu", name="module")(Overwrites(inplace))(torch.linspace(-1, 1, 40).reshape(4, 10))
    assert outcome() == (passed, 1 - passed, 0, {})


@pytest.mark.parametrize(("last", "passed"), [(4.0, 1), (5.0, 1), (6.0, 0), (float("nan"), 0)])
def test_a_tied_slot_of_a_live_call_holds_a_candidate(last, passed):
    op = gpuemu.Op("x[B, H], y[B, H] -> [B, 4]", lambda x, y: y.gather(1, x.topk(4).indices))
    kernel = gpuemu.validate(op, name="gathers")(lambda x, y: torch.tensor([[1.0, 2, 3, last]]))
    kernel(torch.tensor([[9.0, 8, 7, 5, 5, -100]]), torch.tensor([[1.0, 2, 3, 4, 5, 6]]))
    assert outcome() == (passed, 1 - passed, 0, {})
