"""`gpuemu.compare`, and what `fuzz` shares with it."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import gpuemu
from gpuemu_core.infer.examples import infer_op


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(16))
        self.register_buffer("mean", torch.zeros(16))

    def update(self, x, momentum=0.1):
        self.mean = (1 - momentum) * self.mean + momentum * x.detach().mean(0)

    def forward(self, x):
        self.update(x)
        return x * self.w


class IgnoresItsWeight(Reference):
    def forward(self, x):
        self.update(x)
        return x * 1 + (self.w - self.w.detach()) * x.detach()


class SwapsTheMomentum(Reference):
    def forward(self, x):
        self.update(x, 0.9)
        return x * self.w


class LosesTheWeightGradient(Reference):
    def forward(self, x):
        self.update(x)
        return x * self.w.detach()


class DiffersInEvaluation(Reference):
    def forward(self, x):
        return super().forward(x) * (1 if self.training else 2)


MODULES = {
    Reference: "correct",
    IgnoresItsWeight: "fragile",
    SwapsTheMomentum: "wrong",
    LosesTheWeightGradient: "wrong",
    DiffersInEvaluation: "fragile",
}


@pytest.mark.parametrize("device", ["cpu", "emulated"])
@pytest.mark.parametrize("kind", MODULES)
def test_modules(kind, device):
    result = gpuemu.compare(kind(), Reference(), [torch.randn(8, 16)], grad=True, device=device)
    assert isinstance(result, gpuemu.Result) and result.verdict == MODULES[kind], result
    assert (result.ok, result.exit_status, result.to_json()["verdict"]) == (
        kind is Reference,
        int(kind is not Reference),
        MODULES[kind],
    )
    op = gpuemu.Op("x[B, 16] -> [B, 16]", Reference().double(), dims={"B": range(2, 9)}, dtypes=["float32"])
    assert gpuemu.fuzz(kind(), op, iterations=20, grad=True, device=device).ok == (kind is Reference)


def test_a_module_as_the_reference_is_widened():
    conv = nn.Conv1d(2, 2, 1)
    op = gpuemu.Op("x[2, 2, N] -> [2, 2, N]", reference=conv, dims={"N": range(1, 9)}, dtypes=["float32"])
    assert gpuemu.fuzz(conv, op, iterations=5, device="cpu").passed == 5
    assert gpuemu.fuzz(lambda x: conv(x), op, iterations=5, device="cpu").passed == 5


class WantsCuda(nn.Linear):
    def forward(self, x):
        assert self.weight.is_cuda and x.is_cuda
        return super().forward(x)


@pytest.mark.parametrize("reference", [nn.Linear, WantsCuda])
def test_weights_are_on_the_gpu_for_a_module_that_insists(reference):
    op = gpuemu.Op("x[B, 8] -> [B, 4]", reference(8, 4), dtypes=["float32"], dims={"B": range(1, 99)})
    assert gpuemu.fuzz(WantsCuda(8, 4), op, iterations=6, device="emulated").passed == 6
    assert gpuemu.compare(WantsCuda(8, 4), reference(8, 4), torch.randn(5, 8), device="emulated").ok


def test_the_callers_modules_are_left_as_they_were():
    modules = [nn.Sequential(nn.BatchNorm1d(16), nn.Dropout()) for _ in range(2)]
    before = copy.deepcopy(modules[0].state_dict())
    assert gpuemu.compare(*modules, [torch.randn(8, 16)]).ok
    assert gpuemu.fuzz(*modules, iterations=8, inputs=[torch.randn(8, 16)]).ok
    for module in modules:
        torch.testing.assert_close(module.state_dict(), before)
        assert module.training and module[1].p == 0.5 and isinstance(module[0].weight, nn.Parameter)


def test_a_copy_of_the_weights_is_no_fault_and_no_pass():
    class Packed(nn.Linear):
        def forward(self, x):
            return x @ self.packed / 2 + self.bias

    packed = Packed(8, 8)
    packed.packed = 2 * packed.weight.detach().t()
    reference = nn.Linear(8, 8)
    reference.load_state_dict(packed.state_dict())
    result = gpuemu.compare(packed, reference, [torch.randn(4, 8)], device="cpu")
    assert result.verdict == "unjudged" and "packed" in str(result)
    assert "not varied" in str(gpuemu.fuzz(packed, reference, 8, device="cpu", inputs=[torch.randn(4, 8)]))


def test_running_statistics_are_varied_in_evaluation():
    class Forgetful(nn.BatchNorm1d):
        def forward(self, x):
            return x / (1 + self.eps) ** 0.5 * self.weight + self.bias

    modules = Forgetful(8).eval(), nn.BatchNorm1d(8).eval()
    assert gpuemu.compare(*modules, [torch.randn(4, 8)], device="cpu").verdict == "fragile"
    assert gpuemu.fuzz(*modules, 10, device="cpu", inputs=[torch.randn(4, 8)]).failed


def test_a_permutation_stays_one():
    def scatters(x, order):
        return torch.empty_like(x).index_copy_(0, order, x)

    inputs = [torch.randn(40, 8), torch.randperm(40)]
    assert gpuemu.compare(scatters, lambda x, order: x[order.argsort()] + 0 * x, inputs, device="cpu").ok


def stable(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("candidate", "verdict"),
    [
        (stable, "correct"),
        (lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True), "fragile"),
        (lambda x: stable(x.T).T, "wrong"),
        (lambda x: x.no_such, "broken"),
    ],
)
def test_numpy_functions(candidate, verdict):
    example = np.random.default_rng(0).random((8, 32), np.float32)
    assert gpuemu.compare(candidate, stable, [example]).verdict == verdict


def test_jax_functions():
    import jax

    example = jax.random.normal(jax.random.key(0), (4, 8))
    assert gpuemu.compare(lambda x: 1.01 * jax.nn.gelu(x), jax.nn.gelu, [example]).verdict == "wrong"


@pytest.mark.parametrize(
    ("reference", "inputs", "signature", "kinds"),
    [
        (lambda a, b: a @ b, [(32, 32), (32, 32)], "a[N0, N1], b[N1, N2] -> [N0, N2]", "real real"),
        (lambda x, w: (x * w).sum(0), [(8, 24), (24,)], "x[N0, N1], w[N1] -> [N1]", "real real"),
        (lambda x: x.log(), [(8, 24)], "x[N0, N1] -> [N0, N1]", "positive"),
        (lambda x: x.logit(), [(8, 24)], "x[N0, N1] -> [N0, N1]", "unit"),
        (nn.Conv1d(6, 5, 3), [(2, 6, 24)], "input[N0, 6, N1] -> [N0, M0_1, M0_2]", "real"),
    ],
)
def test_an_op_is_inferred(reference, inputs, signature, kinds):
    op = infer_op(reference, [torch.rand(shape) for shape in inputs])
    assert (op.signature, " ".join(domain.kind for domain in op.domains.values())) == (signature, kinds)


def test_sizes_keep_to_what_the_reference_takes():
    op = infer_op(lambda x: x.unflatten(1, (-1, 4)).unfold(0, 5, 1), [torch.rand(9, 24)])
    assert (op.sizes["N0"][0], list(op.sizes["N1"][:3])) == (5, [4, 8, 12])


def test_fuzz_takes_a_reference_and_an_example():
    inputs = [torch.randn(16, 50), torch.randint(0, 50, (16,)), torch.rand(16, 50).softmax(-1), 50]

    def reference(x, labels, p, n):
        return x.gather(1, labels[:, None])[:, 0] + (p * x).sum(-1) / n

    def counts_on_them(x, labels, p, n):
        assert n == x.shape[1]
        return x[torch.arange(len(x)), labels] + (p * x).sum(-1) / n / p.sum(-1)

    def drops_a_tail(x, labels, p, n):
        return reference(x, labels, p * (torch.arange(n) < 64), n)

    result = gpuemu.fuzz(counts_on_them, reference, 30, device="cpu", inputs=inputs)
    assert result.ok and not result.rejected, result
    assert gpuemu.fuzz(drops_a_tail, reference, 30, device="cpu", inputs=inputs).failed


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((nn.ReLU, torch.relu, [torch.ones(2)]), "an instance of a module"),
        ((torch.relu, torch.relu, [3]), "has no array"),
        ((torch.relu, lambda x: x @ x, [torch.ones(2, 3)]), "the reference raises on its own inputs"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(gpuemu.UsageError, match=words):
        gpuemu.compare(*arguments)


def test_an_inferred_op_serves_the_command_line_and_replays(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "k.py").write_text(
        "import torch, gpuemu\n"
        "op = gpuemu.infer_op(lambda x: x.softmax(-1), [torch.randn(8, 32)])\n"
        "def naive(x):\n"
        "    return x.exp() / x.exp().sum(-1, keepdim=True)\n"
    )
    status, out, _ = cli("fuzz", "k.py:naive", "--op", "k.py:op", "--iterations", 30)
    assert status == 1
    status, out, _ = cli("reproduce", out.partition("gpuemu reproduce ")[2].split()[0])
    assert status == 1 and "Reproduced" in out
