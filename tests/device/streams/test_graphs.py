import copy
import json

import pytest
import torch
import triton
import triton.language as tl

import gpuemu
from gpuemu import KernelFault
from tests.device.kernels import overrun, scale, session
from tests.device.streams.captures import CASES, captured, counting
from tests.device.streams.record import RECORD

DOUBLE = gpuemu.Op("x[..., H] -> [..., H]", lambda x: 2 * x)


@pytest.fixture
def emulated():
    with gpuemu.emulate(engine="ttir") as opened:
        yield opened


def outcome(name):
    with session(engine="ttir"):
        return json.loads(json.dumps(CASES[name]()))


@pytest.mark.parametrize("name", [name for name in CASES if name != "calls_that_wait"])
def test_a_capture_does_what_it_does_on_a_gpu(name):
    if name == "unregistered generator" and torch.__version__ >= "2.12":
        pytest.skip("newer than the record's torch, this one registers a generator as it is used")
    assert outcome(name) == RECORD["captures"][name]


@pytest.mark.filterwarnings("ignore")
def test_the_host_waits_for_the_calls_that_it_waits_for_on_a_gpu():
    ours, theirs = outcome("calls_that_wait"), RECORD["captures"]["calls_that_wait"]
    # Under a dispatch mode, autograd takes other formulas for these, which read no value.
    assert [call for call in ours if ours[call] != theirs[call]] == [
        "a.clone().requires_grad_().prod().backward()",
        "p.cumprod(0).sum().backward()",
    ]


@pytest.mark.parametrize("work", [scale, torch.sin])
def test_a_replay_on_freed_memory_is_a_finding(emulated, work):
    inputs = {"x": counting()}
    graph, _ = captured(lambda: work(inputs["x"]))
    graph.replay()
    inputs["x"] = counting()
    with pytest.raises(KernelFault, match="has since been freed") as caught:
        graph.replay()
    assert caught.value.kind == "out_of_bounds"


def test_a_result_is_unwritten_until_the_first_replay():
    with session(engine="ttir") as seen:
        x = counting()
        graph, y = captured(lambda: scale(x + 1).cos())
        with pytest.raises(KernelFault, match="never written"):
            seen.check_written(y)
        graph.replay()
        seen.check_written(y)


def test_a_kernel_is_checked_at_the_replay(emulated):
    x = counting()
    graph, _ = captured(lambda: overrun(x))
    assert not emulated.launches
    with pytest.raises(KernelFault, match="outside its allocation"):
        graph.replay()


def test_ops_that_object_to_garbage_can_be_captured(emulated):
    x, at = counting() + 1, torch.tensor([3, 1], device="cuda")
    out = torch.empty(0, device="cuda")
    graph, y = captured(lambda: (torch.add(x[at - 1], 12 // (at + 1), out=out), x.multinomial(2, True))[0])
    graph.replay()
    assert y is out and y.tolist() == [6, 7]


def test_a_captured_training_loop_gives_the_weights_of_an_eager_one(emulated):
    layers = [torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6), torch.nn.Dropout(), torch.nn.Linear(6, 3)]
    models = [model := torch.nn.Sequential(*layers).cuda(), copy.deepcopy(model)]
    x, labels, batches = torch.ones(5, 4).cuda(), torch.arange(5).cuda() % 3, torch.randn(3, 5, 4).cuda()
    for model, is_graphed in zip(models, (False, True), strict=True):
        optimiser = torch.optim.Adam(model.parameters(), lr=0.1, capturable=True)

        def step(model=model, optimiser=optimiser):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(model(x), labels).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimiser.step()

        torch.manual_seed(0)
        x.copy_(batches[0])
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        torch.cuda.current_stream().wait_stream(side)
        repeat = captured(step)[0].replay if is_graphed else step
        for batch in batches:
            x.copy_(batch)
            repeat()
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)


@triton.autotune([triton.Config({"BLOCK": size}) for size in (4, 8)], key=["n"], restore_value=["x"])
@triton.jit
def increment_kernel(x, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) + 1, at < n)


def test_an_autotuner_has_to_be_warmed_up():
    with gpuemu.emulate():
        x = counting()
        increment_kernel[(1,)](x, 4)
        captured(lambda: increment_kernel[(1,)](x, 4))[0].replay()
        assert x.tolist() == [2, 3, 4, 5]
        with pytest.raises(RuntimeError, match="during capture"):
            captured(lambda: increment_kernel[(1,)](x, 3))


def test_a_recurrent_layer_can_be_captured(emulated):
    layer, x = torch.nn.LSTM(4, 3).cuda(), counting()[None]
    graph, (y, _) = captured(lambda: layer(x))
    graph.replay()
    assert torch.equal(y, layer(x)[0])


def graphed(copies_input):
    graphs = {}

    def kernel(x):
        if (key := (x.shape, x.dtype)) not in graphs:
            static = x.contiguous().clone()
            graphs[key] = static, *captured(lambda: scale(static))
        static, graph, y = graphs[key]
        if copies_input:
            static.copy_(x)
        graph.replay()
        return y.clone()

    return kernel


@pytest.mark.parametrize("copies_input", [True, False])
def test_a_campaign_replays_a_graph_from_an_earlier_case(copies_input):
    result = gpuemu.fuzz(graphed(copies_input), DOUBLE, device="emulated", engine="ttir", iterations=20)
    assert {failure.kind for failure in result.failures} == (set() if copies_input else {"mismatch"})
    assert result.passed == 20 or not copies_input


@pytest.mark.skipif(not hasattr(torch.accelerator, "Graph"), reason="torch is too old")
def test_the_device_neutral_graph(emulated):
    x, graph = counting(), torch.accelerator.Graph()
    with torch.Stream(), graph:
        x.add_(1)
    graph.replay()
    assert x.tolist() == [1, 2, 3, 4]
