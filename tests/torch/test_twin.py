"""The eager twin of compiled code: what it sees of the program, and what it must leave alone."""

import os
import pickle
import random
import sys
import threading
import types

import pytest
import torch
from torch.nn.attention import flex_attention as flex

import gpuemu
from gpuemu_core.live.reference_calls import ReferenceCheck
from tests.live.conftest import fresh_counts  # noqa: F401
from tests.live.support import counts, outcome
from tests.live.test_torch import FAILED, PASSED, randn
from tests.torch.test_compile import fresh_compiler, later  # noqa: F401

CHANGED, WRITES = (
    (0, 0, 0, {why: 1}) for why in ("state changed since the call", "writes to the program's state")
)
ENGINE = """
import functools, threading, torch
GAIN, UNUSED, TABLE, LOG, LOCAL = 2.0, 0, torch.ones(4), [], threading.local()
def scaled(x): return x * GAIN if x.dim() else idle()
def idle(): return UNUSED
def logged(x): LOG.append(1); return x + 1
@functools.cache
def table(size): return torch.arange(size) / 3
class Slotted: __slots__ = ("gain",)
SETTINGS = Slotted()
SETTINGS.gain = LOCAL.gain = 2.0
class Layer(torch.nn.Module):
    gain = 2.0
    def forward(self, x): return scaled(x) * self.gain
"""


@pytest.fixture
def engine(monkeypatch):
    module = types.ModuleType("engine")
    monkeypatch.setitem(sys.modules, "engine", module)
    exec(ENGINE, vars(module))
    return module


def checked(function, run=lambda graph, *inputs: graph(*inputs)):
    """`run` stands for a compiler, right or wrong."""
    backend = lambda graph, _: lambda *inputs: run(graph, *inputs)  # noqa: E731
    return gpuemu.validate(torch.compile(function, backend=backend))


def total(field):
    assert gpuemu.flush(60)
    return sum(getattr(each, field) for each in gpuemu.stats().values())


def off_by_one(graph, *inputs):
    return [output + 1 for output in graph(*inputs)]


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda e: lambda x: x * e.GAIN, lambda e: setattr(e, "GAIN", 5.0)),
        (lambda e: lambda x: x * e.TABLE, lambda e: e.TABLE.data.add_(1)),
        (lambda e: e.Layer(), lambda e: setattr(e, "GAIN", 5.0)),
        (lambda e: e.Layer(), lambda e: setattr(e.Layer, "gain", 5.0)),
        (lambda e: lambda x: x * e.SETTINGS.gain, lambda e: setattr(e.SETTINGS, "gain", 5.0)),
        (lambda e: lambda x: x * getattr(e.LOCAL, "gain", 1), lambda e: None),
        (lambda e: lambda x: x * float(os.environ["GAIN"]), lambda e: os.environ.update(GAIN="5")),
    ],
)
def test_state_that_changes_after_the_call_is_no_false_alarm(engine, later, monkeypatch, make, change):  # noqa: F811
    monkeypatch.setenv("GAIN", "2")
    checked(make(engine))(randn(3, 4))
    change(engine)
    later()
    assert outcome() == CHANGED


def test_a_flag_that_is_set_back_during_the_check_is_no_false_alarm(engine, later, monkeypatch):  # noqa: F811
    checked(engine.Layer())(randn(3, 4))
    judge = ReferenceCheck._judge

    def between_requests(*arguments):
        engine.GAIN = 5.0
        try:
            return judge(*arguments)
        finally:
            engine.GAIN = 2.0

    monkeypatch.setattr(ReferenceCheck, "_judge", between_requests)
    later()
    assert outcome() == CHANGED


def test_a_change_that_the_code_never_reads_hides_nothing(engine, later):  # noqa: F811
    checked(engine.Layer(), off_by_one)(randn(3, 4))
    engine.UNUSED = 1
    later()
    assert outcome() == FAILED


@pytest.mark.parametrize("as_op", [False, True])
def test_a_reference_that_reads_trained_weights_is_no_false_alarm(later, as_op):  # noqa: F811
    layer = torch.nn.Linear(4, 4, bias=False)
    signature = "x[B, 4] -> [B, 4]" if as_op else None
    kernel = gpuemu.validate(signature, reference=lambda x: x @ layer.weight.T)(lambda x: layer(x))
    kernel(randn(3, 4))
    torch.nn.init.normal_(layer.weight)
    later()
    assert outcome() == CHANGED
    kernel(randn(3, 4))
    assert counts().passed == 1


def test_side_effects_happen_once(engine):
    checked(lambda x: engine.logged(x))(randn(3))
    assert outcome() == WRITES and engine.LOG == [1]


@pytest.mark.filterwarnings("ignore:Dynamo")
def test_the_programs_random_stream_and_caches_are_left_alone(engine):
    checked(lambda x: x * random.random())(randn(3))
    state = random.getstate()
    assert outcome() == WRITES and state == random.getstate()
    checked(lambda x: x * engine.table(3))(randn(3))
    assert total("passed") == 1
    assert engine.table(3).dtype == torch.float32


def test_copied_functions_see_what_each_other_assign():
    gain = 1.0

    def double():
        nonlocal gain
        gain *= 2

    checked(lambda x: (double(), x * gain)[1])(randn(3))
    assert outcome() == PASSED and gain == 2


def test_compiled_code_inside_a_twin_still_compiles_afterwards():
    class Inner(torch.nn.Module):
        @torch.compile(backend="eager", fullgraph=True)
        def forward(self, x):
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    inner = Inner()
    checked(lambda x: inner(x) + 1)(randn(3))
    assert outcome() == PASSED
    inner(randn(2, 5))


def test_a_custom_operator_cannot_write_to_the_program_again():
    cache, thread = torch.zeros(3), threading.current_thread()

    @torch.library.custom_op("gpuemu_tests::remember", mutates_args=())
    def remember(x: torch.Tensor) -> torch.Tensor:
        cache.add_(1 + (threading.current_thread() is not thread))
        return x + 1

    remember.register_fake(torch.empty_like)
    checked(lambda x: torch.ops.gpuemu_tests.remember(x))(randn(3))
    assert not counts().checked and cache.tolist() == [1, 1, 1]


def overlapping():
    memory = randn(10)
    return memory[:6], memory[3:]


def experts(x, w):
    return torch._grouped_mm(x, w, torch.tensor([4, 8], dtype=torch.int32))


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (lambda x: x.contiguous().mul_(2), lambda: [randn(5, 6).T]),
        (lambda x: x.reshape(-1).mul_(2), lambda: [randn(5, 600)[:, :6]]),
        (lambda x: x.T.view(-1) * 2, lambda: [randn(5, 6).T]),
        (lambda a, b: a.add_(1).sum() * b, overlapping),
        (lambda x: x * 2 if torch.is_grad_enabled() else x, lambda: [randn(3)]),
        (lambda x, turn: torch.view_as_complex(x) * turn, lambda: [randn(3, 2), randn(3) * 1j]),
        (lambda size: torch.arange(size).cumsum(0), lambda: [9]),
        (lambda x: x.round().topk(5).values, lambda: [randn(50)]),
        (lambda x: x.as_strided((2, 2), (1, 2)) * 2, lambda: [randn(9)]),
        (lambda x: x.scatter(0, torch.tensor([0, 0]), torch.ones(2)), lambda: [randn(4)]),
        (lambda x: ((x * 3).view(torch.int32) & -65536).view(torch.float32), lambda: [randn(50)]),
        (lambda x: x.view(torch.int16) >> 7, lambda: [randn(50).bfloat16()]),
        (torch.nn.RReLU().eval(), lambda: [randn(9)]),
        (experts, lambda: [randn(8, 8).bfloat16(), randn(2, 8, 8).bfloat16() / 8]),
    ],
)
def test_programs_that_are_judged_both_ways(function, inputs):
    checked(function)(*inputs())
    assert outcome() == PASSED
    torch.compiler.reset()
    checked(function, off_by_one)(*inputs())
    assert total("failed") == 1


@pytest.mark.parametrize(
    ("run", "kind"),
    [
        (lambda graph, x: [graph(x)[0].bfloat16()], "dtype"),
        (lambda graph, x: graph(x.nan_to_num(-9)), "mismatch"),
    ],
)
def test_another_dtype_and_a_lost_nan_are_faults(run, kind):
    checked(lambda x: x.amax(-1), run)(torch.tensor([[1.0, torch.nan], [2.0, 3.0]]))
    assert outcome() == FAILED and counts().last_failure.kind == kind


def test_a_size_that_rounding_decides_is_no_false_alarm():
    checked(lambda x: x[x.sigmoid() > 0.6])(randn(3000, dtype=torch.bfloat16))
    assert outcome() == (0, 0, 1, {})
    checked(lambda x: x * 2, lambda graph, x: graph(x[1:]))(randn(9))
    assert total("failed") == 1


def test_a_module_compiled_in_place_and_a_lazy_one():
    layer = torch.nn.LazyLinear(4)
    layer.compile(backend="eager")
    assert gpuemu.validate(layer) is layer
    layer(randn(2, 3)), layer(randn(2, 3))
    assert outcome() == (1, 0, 0, {"not initialised": 1})


@pytest.mark.parametrize("mode", ["warn", "off"])
def test_a_decorated_module_can_still_be_saved(mode):
    compiled = gpuemu.validate(mode=mode)(torch.compile(torch.nn.Linear(3, 3), backend="eager"))
    assert torch.equal(pickle.loads(pickle.dumps(compiled))(randn(3)), compiled(randn(3)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_decorated_method_can_still_be_scripted():
    class Squash(torch.nn.Module):
        @gpuemu.validate("tanh")
        def forward(self, x):
            return torch.tanh(x)

    assert torch.equal(torch.jit.script(Squash())(randn(3)), randn(3).tanh())


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_judged_unless_its_blocks_say_more_than_its_mask():
    causal = flex.create_block_mask(lambda b, h, row, column: row >= column, 1, 1, 8, 8, "cpu", BLOCK_SIZE=4)
    diagonal = flex.BlockMask.from_kv_blocks(
        torch.ones(1, 1, 2, dtype=torch.int32), torch.tensor([[[[0, 1], [1, 0]]]]).int(), BLOCK_SIZE=4
    )
    attend = checked(lambda q, blocks: flex.flex_attention(q, q, q, block_mask=blocks), off_by_one)
    attend(randn(1, 2, 8, 16), diagonal)
    assert outcome() == (0, 0, 0, {"a block mask differs from its mask_mod": 1})
    attend(randn(1, 1, 8, 16), causal)
    assert counts().failed == 1


def test_a_collective_is_never_run_again():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        checked(lambda x: (torch.distributed.all_reduce(x), x * 2)[1])(randn(3))
        assert outcome() == (0, 0, 0, {"talks to other processes": 1})
    finally:
        torch.distributed.destroy_process_group()


def test_a_traced_modules_buffers_are_copied():
    layer = torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.BatchNorm1d(4)))
    checked(layer)(randn(3, 4))
    assert outcome() == PASSED and layer.get_buffer("0.num_batches_tracked") == 1


def test_a_transform_errs_by_its_typical_size():
    def by_matrix(graph, x):
        turns = torch.fft.fft(torch.eye(len(x)))
        return [x.to(turns.dtype) @ turns]

    checked(lambda x: torch.fft.fft(x), by_matrix)(randn(200))
    assert outcome() == PASSED
