"""Layers and compiled graphs that failed live, run again. To spare imports, the worker runs in this process."""

import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import gpuemu
from gpuemu_core.live.saved.building import Builder
from gpuemu_core.model import saved as data
from gpuemu_core.rerun.worker import handle
from gpuemu_core.store.failures import Store
from gpuemu_torch.graphs.sampling import Watching, sampled
from tests.live.conftest import fresh_counts  # noqa: F401
from tests.torch.test_compile import fresh_compiler  # noqa: F401
from tests.torch.test_graph_parts import Model, inputs, planted

LAYERS = """
import torch, gpuemu
from torch import nn

def activation(x):
    return x.tanh()

class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.out = nn.Embedding(11, 24), nn.Linear(24, 40)

    def native(self, ids):
        return self.out(self.table(ids)).tanh()

    @gpuemu.validate(reference=native)
    def forward(self, ids):
        return activation(self.out(self.table(ids))) * SCALE

class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 3

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2

class Gated(nn.Module):
    def native(self, x):
        return x * 3

    @gpuemu.validate(reference=native)
    def forward(self, x):
        return Gate.apply(x)
"""
IDS = torch.tensor([[10, 3, 4, 7, 7, 0, 1]] * 3)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pyproject.toml").write_text("")
    with mock.patch.dict(os.environ), torch._inductor.config.patch(fx_graph_cache=True):
        yield


def layers(scale="1"):
    """The file as a fresh process would import it."""
    Path("layers.py").write_text(LAYERS.replace("SCALE", scale))
    sys.modules.pop("layers", None)
    return gpuemu.load("layers.py:__dict__")


def stored():
    assert gpuemu.flush(120)
    (record,) = Store().listing().records
    return record


def again(record, *, shrinks=False):
    reply = handle({"path": str(record.path), "device": None, "attempts": 400 if shrinks else None}, id)
    return reply["case"]["status"], reply


def fails_as_a_test(reply):
    assert reply["beside"] is None
    Path("test_small.py").write_text(reply["source"])
    with pytest.raises(gpuemu.ValidationError):
        runpy.run_path("test_small.py", run_name="__main__")


def test_a_fix_to_a_layer_shows_against_its_trace():
    layers("1.5")["Head"]()(IDS)
    record = stored()
    layers("1")
    status, reply = again(record)
    assert status == "pass" and "its recording still fails on" in reply["note"]


def test_a_patch_that_only_the_server_had_replays_and_is_never_called_fixed():
    scope, calls = layers(), []
    scope["activation"] = lambda x: x.tanh() * 1.25
    head = scope["Head"]()
    head.register_forward_hook(lambda *_: calls.append(1))
    nn.init.constant_(head.out.bias, 0.4242)
    head(IDS)
    record = stored()
    assert "4242" not in record.call and calls == [1]
    for scale in ("1", "1.0"):  # An edit that has nothing to do with it.
        layers(scale)
        status, reply = again(record)
        assert status == "fail" and "something that only that process had" in reply["note"]
    reply = again(record, shrinks=True)[1]
    assert "addmm" not in reply["source"] and "1.25" in reply["source"]
    fails_as_a_test(reply)


def test_code_that_reads_its_values_leaves_none_in_a_trace(caplog):
    class Shifted(nn.Module):
        @gpuemu.validate(reference=lambda self, x: x)
        def forward(self, x):
            return x + self.weight.sum().item()

    module = Shifted()
    module.weight = nn.Parameter(torch.tensor([4242.0]))
    module(torch.randn(5))
    assert stored().call is None and "depends on its values" in caplog.text


@torch.no_grad()
def test_a_layer_inside_compiled_code_is_saved_with_all_its_attributes():
    class Norm(nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.weight, self.gain = nn.Parameter(torch.ones(8)), gain

        @gpuemu.validate("rmsnorm(eps=1e-5)")
        def forward(self, x):
            return nn.functional.rms_norm(x, (8,), self.weight, 1e-5) * self.gain

    layers = [Norm(1), Norm(1.5), Norm(1)]
    torch.compile(layers[1], backend="eager")(torch.randn(3, 8))
    assert again(stored())[0] == "fail"


def test_a_wrong_gradient_replays():
    layers()["Gated"]()(torch.randn(4, 8, requires_grad=True)).sum().backward()
    status, reply = again(stored(), shrinks=True)
    assert status == "fail" and reply["case"]["kind"] == "gradient"


@torch.no_grad()
def test_a_part_replays_as_the_servers_own_pass_left_it(caplog):
    with planted({"layers.1.mlp": "scaled"}):
        torch.compile(Model(depth=2).bfloat16(), backend="gpuemu")(inputs(torch.bfloat16))
    record = stored()
    assert record.header.kernel == "layers.1.mlp" and record.case.replay in caplog.text
    status, reply = again(record, shrinks=True)
    assert status == "fail" and "as Inductor's passes left it" in reply["note"]
    assert "1.02" in reply["source"]


def graph_of(op, *args):
    return data.Graph("torch", 1, [data.Node(op, list(args))], data.Use(1))


@pytest.mark.parametrize(
    "value",
    [
        *(
            graph_of(op, data.Use(0))
            for op in (
                "torch.load",
                "torch.save",
                "torch.from_file",
                "ops.aten.from_file.default",
                "ops.aten.save",
                "ops.aten._print.default",
                "custom.aten.from_file",
                "custom.debugprims.load_tensor.default",
                "custom.c10d.allreduce_",
                "Tensor.apply_",
                "Tensor.share_memory_",
                "Tensor.__class__",
                "attribute.__class__",
                "operator.attrgetter",
                "builtins.eval",
            )
        ),
        graph_of("torch.relu", "a.txt"),
        graph_of("torch.relu", data.Named("torch.nn.modules.linear:Linear")),
        graph_of("torch.relu", data.Constant("torch", "torch.relu")),
        graph_of("Tensor.relu", 1),
        data.Named("torch:load"),
        data.Constant("torch", "load"),
        data.Compiled("torch", graph_of("torch.relu", data.Use(0)), {"cpp.cxx": "other"}),
        data.Compiled("torch", graph_of("torch.relu", data.Use(0)), {"trace.enabled": True}),
    ],
)
def test_a_saved_graph_only_computes(value):
    with pytest.raises(gpuemu.UsageError):
        Builder("cpu").build(value)


def test_no_listed_operator_takes_a_path():
    from gpuemu_torch.saved.operators import is_listed

    for schema in torch._C._jit_get_all_schemas():
        texts = [each.name for each in schema.arguments if "str" in str(each.type)]
        if any(word in name for name in texts for word in ("file", "path", "dir", "url")):
            assert not is_listed(f"ops.{schema.name.replace('::', '.')}"), schema
    assert Builder("cpu").build(graph_of("Tensor.neg", data.Use(0)))(torch.ones(1)) == -1


def test_a_python_float_is_kept_and_a_tensor_that_is_read_as_one_is_not():
    def careless(graph, examples):
        return lambda *given: [each + 1 for each in graph(*given)]

    def scaled(x, secret, gain):
        return x * secret.item() * gain

    def backend(graph, examples):
        return sampled(graph, examples, careless, Watching())

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        compiled = torch.compile(scaled, backend=backend, dynamic=True)
        compiled(torch.randn(8), torch.tensor(0.7654321, dtype=torch.float64), 1.2345)
    assert gpuemu.flush(60)
    stored = b"".join(path.read_bytes() for path in Store().paths())
    assert b"1.2345" in stored and b"7654321" not in stored
