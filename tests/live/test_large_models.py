"""Weights that a reference borrows, and calls of which the oracle sees an excerpt."""

import functools
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpuemu
from gpuemu_core.infer import calls
from gpuemu_core.live import reference_calls, weights
from gpuemu_core.live.worker import WORKER
from gpuemu_core.plugin.adapter import Arithmetic
from gpuemu_torch import lent
from gpuemu_torch.widening import computing
from tests.live.support import counts, outcome
from tests.live.test_torch import FAILED, PASSED, randn
from tests.torch.test_compile import fresh_compiler  # noqa: F401

IDS = torch.tensor([[3, 199, 0], [7, 7, 50]])


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(weights, "_COPIED_WEIGHTS", 2**14)
    monkeypatch.setattr(lent, "_CPU_SLICE", 2**10)
    monkeypatch.setattr(lent, "_GPU_SLICE", 2**10)


def twin(function, spoil=lambda result: result):
    backend = lambda graph, _: lambda *inputs: [spoil(each) for each in graph(*inputs)]  # noqa: E731
    return gpuemu.validate(torch.compile(function, backend=backend))


USES = {
    "linear": lambda x, w: F.linear(x, w, w[:, 0]),
    "left": lambda x, w: torch.addmm(x[0, :, 0], w, x[0].T, beta=0.5, alpha=2),
    "vector": lambda x, w: w @ x[0, 0],
    "batches": lambda x, w: torch.baddbmm(x[..., :1], x, w.view(2, 100, 96).mT),
    "broadcast": lambda x, w: torch.bmm(x, w.T.expand(2, -1, -1)),
    "both": lambda x, w: w.T @ w,
    "einsum": lambda x, w: torch.einsum("bth,vh->btv", x, w),
    "embedding": lambda x, w: F.embedding(IDS, w).sum(1),
    "index": lambda x, w: w[IDS - 100] + w.index_select(1, IDS[1]).sum(),
    "cast": lambda x, w: x.float() @ w.T.float().T.view(-1).view(200, 96).T,
    "other": lambda x, w: torch.cat([w.sum(0), w.chunk(2)[1].softmax(0)[3]]),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_lent_weight_gives_what_a_copy_would(use, dtype):
    x, w = randn(2, 3, 96).double(), randn(200, 96).to(dtype)
    with computing(Arithmetic()):
        found = USES[use](x, lent.TorchLoan(w).borrow(shaken=False))
        expected = USES[use](x, w.double())
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("use", ["linear", "both", "embedding", "other"])
@pytest.mark.parametrize("gain", [1, 1.001])
def test_a_verdict_with_lent_weights(use, gain):
    kernel = gpuemu.validate(reference=USES[use])(lambda x, w: USES[use](x, w) * gain)
    kernel(randn(2, 3, 96), nn.Parameter(randn(200, 96)))
    assert outcome() == (PASSED if gain == 1 else FAILED)


def test_a_model_is_never_widened_whole(monkeypatch):
    model = nn.Sequential(nn.Embedding(400, 96), nn.Linear(96, 400), nn.ReLU(), nn.Linear(400, 96)).bfloat16()
    monkeypatch.setattr(lent, "_FEWEST_COLUMNS", 1)
    monkeypatch.setattr(lent, "_copy", None)
    monkeypatch.setenv("GPUEMU_QUEUE_SIZE", "60KB")  # less than one of its layers
    twin(model)(IDS)
    assert outcome() == PASSED


def test_a_reference_cannot_write_to_a_lent_weight():
    w = nn.Parameter(randn(200, 96))
    before = w.detach().clone()
    gpuemu.validate(reference=lambda x, w: x @ w[:].T.mul_(2))(lambda x, w: 2 * x @ w.T)(randn(3, 96), w)
    assert outcome() == (0, 0, 0, {"writes to the program's state": 1}) and torch.equal(w, before)


def test_a_reference_may_take_a_lent_weight_to_numpy():
    kernel = gpuemu.validate(reference=lambda x, w: x.numpy() @ w.detach().numpy().T)(lambda x, w: x @ w.T)
    kernel(randn(3, 96), nn.Parameter(randn(200, 96)))
    assert outcome() == PASSED


@pytest.mark.parametrize(
    "change",
    [lambda w: w[17].add_(1), lambda w: w.data.mul_(2), lambda w: w.untyped_storage().resize_(0)],
    ids=["one row", "uncounted", "freed"],
)
def test_weights_that_change_are_noticed_and_then_copied(change):
    kernel = gpuemu.validate(reference=F.linear)(lambda x, w: x @ w.T)
    for _ in range(2):
        w, release = nn.Parameter(torch.randn(200, 96)), threading.Event()
        WORKER.add(functools.partial(release.wait, 60))
        with torch.no_grad():
            kernel(randn(3, 96), w)
            change(w)
        release.set()
        gpuemu.flush()
    assert outcome() == (1, 0, 0, {"weights changed": 1})


def one_wrong(result):
    result = result.clone()
    result.view(-1)[123_457] += 0.1
    return result


@pytest.mark.parametrize("spoil", [torch.clone, one_wrong])
@pytest.mark.parametrize(
    "function",
    [lambda x: x.view(300, 500, 2).softmax(1).view(600, 500), lambda x: x - x.mean(0), lambda x: x.T * 3 - 1],
    ids=["baked sizes", "rows depend", "transposed"],
)
def test_an_excerpt_holds_the_worst_element(function, spoil, monkeypatch):
    monkeypatch.setattr(calls, "_SEEN_WHOLE", 2**16)
    monkeypatch.setattr(calls, "_EXCERPT", 2**14)
    twin(lambda x: function(x).contiguous(), spoil)(randn(600, 500))
    assert outcome() == (FAILED if spoil is one_wrong else PASSED)
    if spoil is one_wrong:
        assert str(list(divmod(123_457, function(randn(600, 500)).shape[1]))) in counts().last_failure.message


@pytest.mark.parametrize("wrong", [False, True])
def test_of_a_result_too_large_to_copy_some_rows_are_judged(wrong, monkeypatch):
    monkeypatch.setattr(reference_calls, "_MOST_RESULTS", 2**18)
    monkeypatch.setattr(reference_calls, "MOST_ELEMENTS", 2**18)
    monkeypatch.setattr(calls, "_EXCERPT", 2**14)

    def spoil(result):
        result[-1, 5] += wrong
        return result

    twin(lambda x, y: x @ y, spoil)(randn(700, 8), randn(8, 600))
    assert outcome() == (FAILED if wrong else PASSED)
    assert not wrong or "[699, 5]" in counts().last_failure.message


def test_long_attention_is_disturbed_a_head_at_a_time(monkeypatch):
    q, k, mask = randn(2, 4, 5, 8).double(), randn(2, 2, 5, 8).double(), randn(2, 1, 5, 5) > -1
    monkeypatch.setattr("gpuemu_torch.widening._MOST_SCORES", 1)
    with computing(Arithmetic(jitter=lambda shape: np.ones(shape))):
        found = F.scaled_dot_product_attention(q, k, k, mask, enable_gqa=True)
    torch.testing.assert_close(found, F.scaled_dot_product_attention(q, k, k, mask, enable_gqa=True))


def test_probes_run_on_the_excerpt_alone_where_its_rows_are_independent(monkeypatch):
    monkeypatch.setattr(calls, "_SEEN_WHOLE", 2**16)
    monkeypatch.setattr(calls, "_EXCERPT", 2**14)
    heads = []

    def attend(q):
        heads.append(q.shape[1])
        return F.scaled_dot_product_attention(q, q.flip(-1), q, is_causal=True)

    q = randn(1, 16, 128, 64).bfloat16()
    expected = attend(q)
    gpuemu.validate(reference=attend)(lambda q: expected)(q)
    assert outcome() == PASSED and heads[:3] == [16, 16, 4] and set(heads[3:]) == {4}
