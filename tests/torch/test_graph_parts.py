"""Compiled models, judged part by part. The faults are planted by passes of Inductor's."""

import contextlib
import itertools
import re

import pytest
import torch
from torch import nn
from torch._inductor import config as inductor_config
from torch._inductor.utils import run_and_get_code

import gpuemu
from benchmarks.planted import planting
from gpuemu_core.live.site import SITES
from gpuemu_core.live.tallies import TALLIES
from gpuemu_torch.graphs import cuda_graphs
from gpuemu_torch.graphs.sampling import Watching, sampled
from tests.live.conftest import fresh_counts  # noqa: F401
from tests.live.support import run_python
from tests.torch.test_compile import fresh_compiler  # noqa: F401

WIDTH = 256


class Block(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH, eps=1e-6)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 384, False), nn.Dropout(rate), nn.Linear(384, WIDTH, False))

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Model(nn.Module):
    def __init__(self, depth=4, rate=0.0):
        super().__init__()
        self.layers = nn.ModuleList(Block(rate) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def inputs(dtype=torch.float32):
    torch.manual_seed(0)
    return torch.randn(2, 3, WIDTH).to(dtype)


def wrong():
    assert gpuemu.flush(120)
    return {name for name, found in gpuemu.stats().items() if found.failed and "[" not in name}


def sites():
    assert gpuemu.flush(120)
    return [site for site in SITES.values() if site.tally in TALLIES.values()]


def gaps():
    return {name: gap for site in sites() for name, gap in site.gaps().items()}


def all_passed():
    return not gaps() and all(found.passed and not found.failed for found in gpuemu.stats().values())


def planted(faults, **options):
    return inductor_config.patch(post_grad_custom_post_pass=planting(faults, **options))


@torch.no_grad()
def test_the_kernels_and_results_are_those_of_plain_inductor_and_the_cache_keeps_its_taps():
    x, model = inputs(torch.bfloat16), Model().bfloat16()
    plain, (plain_code,) = run_and_get_code(torch.compile(model), x)
    checked, (code,) = run_and_get_code(torch.compile(model, backend="gpuemu"), x)
    assert torch.equal(plain, checked) and all_passed()

    def lines(text):
        return [line for line in text.splitlines() if not re.search(r"gpuemu_tap|^\s*(#|$)", line)]

    assert lines(code) == lines(plain_code) and "gpuemu_tap" in code
    torch.compiler.reset()
    hits = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]
    torch.compile(model, backend="gpuemu")(x)
    assert torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"] == hits + 1
    assert all_passed() and {len(site.gaps.__self__.sweep.parts) for site in sites()} == {13}


@torch.no_grad()
def test_each_of_three_faults_is_named_though_two_are_of_two_percent_in_bfloat16(caplog):
    with planted({"layers.0.mlp": "scaled", "layers.1.norm": "scaled", "layers.2.mlp": "reversed"}):
        torch.compile(Model().bfloat16(), backend="gpuemu")(inputs(torch.bfloat16))
    assert wrong() == {"layers.0.mlp", "layers.1.norm", "layers.2.mlp"}
    assert "2.0% too large" in caplog.text


@torch.no_grad()
def test_a_model_that_the_queue_cannot_hold_is_judged_over_several_calls(monkeypatch):
    monkeypatch.setenv("GPUEMU_QUEUE_SIZE", "64KB")
    compiled, x = torch.compile(Model().bfloat16(), backend="gpuemu"), inputs(torch.bfloat16)
    compiled(x)
    assert "layers.3" in gaps()
    for _ in range(6):
        compiled(x)
        gpuemu.flush()
    assert all_passed()


@torch.no_grad()
def test_weights_that_change_before_their_turn_raise_no_alarm():
    from gpuemu_core.live.worker import WORKER

    model = Model().bfloat16()
    compiled, x = torch.compile(model, backend="gpuemu"), inputs(torch.bfloat16)
    with WORKER._working:
        compiled(x)
        model.layers[2].mlp[0].weight.data.mul_(2)
    assert not wrong() and gaps() == {"layers.2.mlp.0": "weights changed"}
    compiled(x)
    assert all_passed()


def train(model):
    compiled, optimiser = torch.compile(model, backend="gpuemu"), torch.optim.SGD(model.parameters(), 0.1)
    compiled(inputs()).square().mean().backward()
    optimiser.step()


def test_a_training_step_with_dropout_is_judged_forward_and_backward():
    train(Model(1, rate=0.3))
    assert all_passed() and len(gpuemu.stats()) == 2


def test_a_fault_behind_dropout_and_one_in_the_backward_graph_are_found():
    forward, backward = (
        planting({"layers.0.mlp.1": "scaled"}),
        planting({"layers.0.mlp.1": "scaled"}, backward=True),
    )
    with inductor_config.patch(post_grad_custom_post_pass=lambda graph: (forward(graph), backward(graph))):
        train(Model(1, rate=0.3))
    assert {(name.startswith("layers.0.mlp"), name.endswith("(backward)")) for name in wrong()} == {
        (True, False),
        (True, True),
    }


@torch.no_grad()
def test_a_buffer_that_a_right_pass_has_rescaled_raises_no_alarm():
    def doubling_then_halving(graph):
        first, second = graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)[:2]
        for product, factor in ((first, 2.0), (second, 0.5)):
            with graph.inserting_before(product):
                scaled = graph.call_function(torch.ops.aten.mul.Tensor, (product.args[1], factor))
            scaled.meta["val"] = product.args[1].meta["val"]
            product.update_arg(1, scaled)

    with inductor_config.patch(post_grad_custom_post_pass=doubling_then_halving):
        compiled = torch.compile(Model(1), backend="gpuemu")
        compiled(inputs())
    assert not wrong()
    compiled(inputs())
    assert all_passed()


class Cached(nn.Module):
    """It writes to a cache, through views and in place."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, cache):
        hidden = self.first(x)
        half = hidden[..., : WIDTH // 2]
        hidden += x
        half.relu_()
        cache[:, 1:4] = hidden
        return self.second(cache).mul_(2), half


@pytest.mark.parametrize("faults", [{}, {"first": "scaled"}])
@torch.no_grad()
def test_writes_in_place_are_followed(faults):
    with planted(faults):
        torch.compile(Cached(), backend="gpuemu")(inputs(), torch.ones(2, 5, WIDTH))
    assert wrong() if faults else all_passed()


def llama(**more):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "vocab_size": 500}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, initializer_range=0.05, **more)
    return transformers.LlamaForCausalLM(config).bfloat16().cuda()


@pytest.mark.gpu
@pytest.mark.parametrize("faults", [{}, {"layers.1.mlp": "scaled"}])
@torch.no_grad()
def test_a_replayed_cuda_graph_is_judged_and_its_cache_written_once(faults, monkeypatch):
    import transformers

    monkeypatch.setenv("GPUEMU_SAMPLE_RATE", "1")
    model = llama().eval()

    def decoded(backend):
        cache, token = transformers.StaticCache(model.config, max_cache_len=32), torch.tensor([[5]]).cuda()
        model(torch.arange(9).cuda()[None], past_key_values=cache)
        step = torch.compile(model, backend=backend, mode="reduce-overhead")
        return [step(token + at, past_key_values=cache).logits.clone() for at in range(6)]

    with planted(faults):
        assert all(map(torch.equal, decoded("inductor"), decoded("gpuemu")))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert wrong() == {f"model.{layer}" for layer in faults} and not gaps()
    assert [found.checked for name, found in gpuemu.stats().items() if "[" in name] == [6]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
@pytest.mark.parametrize("make", [llama, lambda: Model(2, rate=0.3).cuda()])
def test_training_on_a_gpu_is_judged_and_unchanged(make, mode, monkeypatch):
    monkeypatch.setenv("GPUEMU_SAMPLE_RATE", "1")

    def trained(backend):
        torch.manual_seed(0)
        model = make()
        compiled = torch.compile(model, backend=backend, mode=mode)
        optimiser, tokens = torch.optim.SGD(model.parameters(), 0.01), torch.arange(16).cuda()[None]
        for _ in range(4):
            is_plain = isinstance(model, Model)
            result = compiled(inputs().cuda()) if is_plain else compiled(tokens, use_cache=False).logits
            result.float().square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()
            gpuemu.flush()
        return list(model.parameters())

    assert all(map(torch.equal, trained("inductor"), trained("gpuemu")))
    assert gaps() == {} and all_passed() and len(gpuemu.stats()) == 2


@pytest.mark.parametrize("faults", [{}, {"layers.0.mlp.1": "scaled"}])
@torch.no_grad()
def test_the_decorator_judges_compiled_code_that_draws_random_numbers(faults):
    with planted(faults):
        gpuemu.validate(torch.compile(Model(1, rate=0.3)))(inputs())
    assert wrong() == ({"Model", *faults} if faults else set())
    found = gpuemu.stats()["Model"]
    assert (found.calls, found.checked, found.skipped) == (1, 1, {})


def test_auto_finds_a_graph_of_any_backend_and_says_so(tmp_path):
    program = """
        import torch
        from torch._dynamo.backends.debugging import aot_eager

        def careless(graph, inputs):
            next(node for node in graph.graph.nodes if node.target is torch.sin).target = torch.tanh
            graph.recompile()
            return aot_eager(graph, inputs)

        def wave(x):
            return torch.sin(x)

        def ahead(x):
            return x + 1

        torch._dynamo.config.enable_aot_compile = True
        if __name__ == "__main__":
            torch.compile(wave, backend=careless)(torch.randn(8))
            torch.compile(ahead, backend="eager", fullgraph=True).aot_compile(((torch.ones(8),), {}))
    """
    said = run_python(tmp_path, "main.py", files={"main.py": program}, GPUEMU_WATCH="auto").stderr
    assert "never judged (it is compiled ahead of time): ahead" in said
    assert re.search(r"watching \d compiled graph", said) and "wave [0/0] is wrong" in said
    # It is stored once the script has ended, with the backend's name.
    again = run_python(tmp_path, "-m", "gpuemu", "reproduce", re.search(r"reproduce (0x\w+)", said)[1])
    assert again.returncode == 1 and "main.py:careless" in again.stdout


@pytest.mark.parametrize("is_stale", [False, True])
@torch.no_grad()
def test_a_replay_that_differs_from_its_kernels_is_found(is_stale, monkeypatch):
    """With no GPU, the replay is the same code, whose result is spoilt after the first call."""
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(cuda_graphs, "_same_random_numbers", lambda device: contextlib.nullcontext())
    replays = itertools.count()

    def capture(kernels):
        return lambda given: [each + (is_stale and next(replays) > 0) for each in kernels(given)]

    def graphed(graph, examples):
        compiled = torch._inductor.compile_fx.compile_fx(graph, examples)
        run = cuda_graphs.tappable(capture, None, [lambda given: compiled(*given)], {})
        return lambda *given: run(list(given))

    monkeypatch.setenv("GPUEMU_SAMPLE_RATE", "1")
    model = torch.compile(Model().bfloat16(), backend=lambda *given: sampled(*given, graphed, Watching()))
    for _ in range(3):
        model(inputs(torch.bfloat16))
        gpuemu.flush()
    (found,) = (found for name, found in gpuemu.stats().items() if "[" in name)
    assert (found.passed, found.failed) == ((1, 1) if is_stale else (3, 0))
