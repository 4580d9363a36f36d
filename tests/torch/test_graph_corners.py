"""Compiled graphs that hold more than layers: branches, other people's operators, subclasses, other graphs."""

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import gpuemu
from gpuemu_torch.graphs import taps
from gpuemu_torch.graphs.sampling import Watching, sampled
from tests.live.conftest import fresh_counts  # noqa: F401
from tests.torch.test_compile import fresh_compiler  # noqa: F401
from tests.torch.test_graph_parts import all_passed, gaps, sites

WIDTH = 32
LIBRARY = torch.library.Library("corners", "DEF")
INNER = []


def define(schema, body, fake):
    name = LIBRARY.define(schema)
    LIBRARY.impl(name, body, "CPU")
    torch.library.register_fake(f"corners::{name}", fake, lib=LIBRARY)


def double_(x, out):
    out.copy_(2 * x)


define("double_into(Tensor x, Tensor(a!) out) -> ()", double_, lambda x, out: None)
define("by_name(Tensor x, str layer) -> Tensor", lambda x, layer: x + 1, lambda x, layer: x.clone())
define("all_reduce(Tensor x, int group) -> Tensor", lambda x, group: x + 1, lambda x, group: x.clone())
define("nested(Tensor x) -> Tensor", lambda x: (INNER and INNER.pop()(x), x + 1)[1], lambda x: x.clone())


class Pair(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.second, self.between = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), between

    def forward(self, x, *more):
        hidden = self.first(x)
        return self.second(self.between(hidden, *more)) @ hidden.T


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def rows():
    return torch.randn(6, WIDTH)


def checking(backend):
    return lambda graph, inputs: sampled(graph, inputs, backend, Watching())


def as_it_is(graph, inputs):
    return lambda *args: graph(*args)


def failures():
    assert gpuemu.flush(120)
    return sum(found.failed for found in gpuemu.stats().values())


def test_a_branch_may_let_go_of_a_buffer():
    x = rows()
    model = torch.compile(
        Pair(lambda h, flag: torch.cond(flag, lambda x: x.sin(), lambda x: x.cos(), (h @ h.T @ h,))),
        backend="gpuemu",
        fullgraph=True,
    )
    torch.testing.assert_close(model(x, torch.tensor(True)), model._orig_mod(x, torch.tensor(True)))
    assert all_passed()


def test_an_operator_that_is_called_with_no_overload_may_write():
    def doubled(x):
        out = torch.zeros_like(x)
        torch.ops.corners.double_into(x, out)
        return out

    torch.compile(Pair(doubled), backend="gpuemu")(rows())
    assert all_passed()


def test_a_graph_that_an_operator_calls_is_not_taken_for_the_one_around_it(monkeypatch):
    monkeypatch.setenv("GPUEMU_SAMPLE_RATE", "0")
    inner = torch.compile(Pair(lambda x: x), backend="gpuemu")
    outer = torch.compile(Pair(lambda x: torch.ops.corners.nested(x)), backend="gpuemu")
    INNER.append(inner)
    torch.ops.corners.nested(rows())
    INNER.append(inner)
    outer(rows())
    assert all_passed()


class Reducing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.ops.corners.by_name(x, "group")

    @staticmethod
    def backward(ctx, upstream):
        return upstream


@pytest.mark.parametrize(
    ("between", "may"),
    [
        (torch.sin, True),
        (lambda x: torch.ops.corners.by_name(x, "cache"), False),
        (Reducing.apply, False),
        (lambda x: torch.ops.corners.all_reduce(x, 0), False),
    ],
)
def test_a_graph_that_reaches_outside_is_never_run_twice(between, may):
    with torch.enable_grad():
        torch.compile(Pair(between), backend=checking(as_it_is), fullgraph=True)(rows())
    assert [site.gaps.__self__.may_run_twice for site in sites()] == [may]


def test_a_backend_that_rewrites_the_graph_and_hands_it_back_is_checked():
    def careless(graph, inputs):
        next(node for node in graph.graph.nodes if node.target is torch.sin).target = torch.tanh
        graph.recompile()
        return graph.forward

    torch.compile(Pair(torch.sin), backend=checking(lambda graph, inputs: graph.forward))(rows())
    assert not gpuemu.stats()
    torch.compile(Pair(torch.sin), backend=checking(careless))(rows())
    assert failures()


def test_a_result_that_is_a_subclass_is_named_as_unjudged():
    torch.compile(Pair(torch.mul), backend=checking(as_it_is))(rows(), TwoTensor(rows(), rows()))
    assert list(gaps().values()) == ["its result is a tensor subclass"]
    assert [found.skipped for found in gpuemu.stats().values()] == [{"its result is a tensor subclass": 1}]


def test_one_of_torchs_own_modules_is_named_after_its_class():
    torch.compile(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()), backend=checking(as_it_is))(rows())
    assert all_passed() and [name.split()[0] for name in gpuemu.stats()] == ["Sequential"]


@pytest.mark.parametrize("momentum", [0.1, 0.5])
def test_running_statistics_are_judged(momentum):
    def backend(graph, inputs):
        norm = next(node for node in graph.graph.nodes if node.target is nn.functional.batch_norm)
        norm.update_arg(6, momentum)
        graph.recompile()
        return as_it_is(graph, inputs)

    torch.compile(Pair(nn.BatchNorm1d(WIDTH)), backend=checking(backend))(rows())
    assert all_passed() if momentum == 0.1 else failures()


def test_a_pooled_buffer_is_seen_before_another_takes_its_place():
    code = """def call(args):
    buf0 = alloc_from_pool(args, 0)
    fill(buf0, 1)
    buf1 = alloc_from_pool(args, 0)
    fill(buf1, 2)
    return (buf1,)"""
    scope, seen = {"alloc_from_pool": lambda pool, at: pool, "fill": list.append}, {}
    exec(taps.with_taps(code, "graph", {"buf0": ["first"], "buf1": ["second"]}), scope)

    def tap(name, buffer):
        seen[name] = buffer[-1]

    tap.graph = "graph"
    with taps.tapping(tap):
        scope["call"]([])
    assert seen == {"first": 1, "second": 2}


@pytest.mark.parametrize("factor", [1, 1.01])
def test_a_graph_with_vmap_and_grad_inside_is_judged(factor):
    def backend(graph, inputs):
        return lambda *args: [factor * each for each in graph(*args)]

    slopes = torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))
    torch.compile(Pair(slopes), backend=checking(backend), fullgraph=True)(rows())
    assert all_passed() if factor == 1 else failures()


def test_a_write_to_an_input_that_the_source_only_reads_fails(caplog):
    x = rows()

    def careless(graph, inputs):
        return lambda *args: (graph(*args), x[0].zero_())[0]

    torch.compile(Pair(torch.sin), backend=checking(careless))(x)
    assert failures() and "it wrote to its input x_" in caplog.text


def test_sizes_at_which_a_part_was_too_large_stay_a_gap(monkeypatch):
    monkeypatch.setenv("GPUEMU_QUEUE_SIZE", "64KB")
    monkeypatch.setenv("GPUEMU_SAMPLE_RATE", "1")
    compiled = torch.compile(Pair(torch.sin), backend=checking(as_it_is), dynamic=True)
    compiled(rows())
    assert all_passed()
    compiled(torch.randn(500, WIDTH))
    assert list(gaps().values()) == ["too large in some calls"]
