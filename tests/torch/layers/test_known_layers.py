"""Known layers under GPUEMU_WATCH=auto. One process plays every scene: the presets patch it for good."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# vLLM's layers in outline: a dispatched forward beside a native one, which calls an operator that dispatches again.
ENGINE = {
    "ir.py": """
import types
import torch

def add_norm(x, residual, weight):
    total = x.float() + residual.float()
    return (total * (total.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight).to(x.dtype), total.to(x.dtype)

def only_on_a_gpu(*args):
    raise NotImplementedError

ops = types.SimpleNamespace(add_norm=types.SimpleNamespace(
    maybe_inplace=only_on_a_gpu, impls={"native": types.SimpleNamespace(impl_fn=add_norm)}
))
""",
    "model_executor/custom_op.py": """
import torch

class CustomOp(torch.nn.Module):
    slip = 1

    def __init__(self):
        super().__init__()
        self._forward_method = self.forward_cuda

    def forward(self, *args, **kwargs):
        return self._forward_method(*args, **kwargs)
""",
    "model_executor/layers.py": """
import torch
from vllm import ir
from vllm.model_executor.custom_op import CustomOp

class RMSNorm(CustomOp):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(1 + torch.randn(64) / 4)

    def forward_native(self, x, residual):
        return ir.ops.add_norm.maybe_inplace(x, residual, self.weight)

    def forward_cuda(self, x, residual):
        normed, total = ir.add_norm(x, residual, self.weight * self.slip)
        return x.copy_(normed), residual.copy_(total)

class SiluAndMul(CustomOp):
    @staticmethod
    def forward_native(x):
        return torch.nn.functional.silu(x[..., :64]) * x[..., 64:]

    def forward_cuda(self, x):
        gate, up = x.float().chunk(2, -1)
        return (gate * gate.sigmoid() * up * self.slip).to(x.dtype)

class Router(CustomOp):
    def forward_native(self, x):
        return -x

    def forward_cuda(self, x):
        return x

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        parts = [{"norm": RMSNorm(), "act": SiluAndMul(), "router": Router()} for _ in range(2)]
        self.blocks = torch.nn.ModuleList(map(torch.nn.ModuleDict, parts))

    def forward(self, x, residual):
        for block in self.blocks:
            x, residual = block.norm(x, residual)
            x = block.router(block.act(torch.cat([x, residual], -1)))
        return x
""",
}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layers")
    for name, text in {"__init__.py": "", "model_executor/__init__.py": "", **ENGINE}.items():
        (folder / "vllm" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "vllm" / name).write_text(text)
    path = os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])
    variables = {"GPUEMU_WATCH": "auto", "GPUEMU_DIR": str(folder / "store"), "PYTHONPATH": path}
    script = Path(__file__).with_name("scenes.py")
    done = subprocess.run(
        [sys.executable, script], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"scene"')]
    return {line["scene"]: line for line in lines} | {"log": done.stderr}


def outcome(scene):
    """The layers that are wrong, and those that have no verdict with the reasons."""
    layers = {
        name.removeprefix("model.").removeprefix("layers."): each for name, each in scene["layers"].items()
    }
    assert layers
    unjudged = {name: each["skipped"] for name, each in layers.items() if not each["passed"] + each["failed"]}
    return {name for name, each in layers.items() if each["failed"]}, unjudged


HOLDS = ["holds a wrong layer"]
NORMS = {"0.input_layernorm", "0.post_attention_layernorm", "norm"}


@pytest.mark.parametrize("name", ["served", "families", "built_ins"])
def test_right_layers_all_pass(scenes, name):
    assert outcome(scenes[name]) == (set(), {})
    assert not any(each["skipped"] for each in scenes[name]["layers"].values())


def test_every_built_in_was_held_against_its_family(scenes):
    assert scenes["built_ins"]["result"] == []


def test_every_call_is_counted(scenes):
    assert scenes["late_length"]["result"] == 71


def test_the_program_runs_as_it_would_unwatched(scenes):
    assert not scenes["served_unwatched"]["layers"]
    assert len(scenes["served"]["result"]["graphs"]) == 1
    assert scenes["served"]["result"] == scenes["served_unwatched"]["result"]


@pytest.mark.parametrize("name", ["faults_eager", "faults_compiled"])
def test_each_fault_is_named_by_its_innermost_layer_and_no_meant_change_is(scenes, name):
    wrong, unjudged = outcome(scenes[name])
    assert wrong == {
        "0.input_layernorm",
        "0.mlp",
        "1.post_attention_layernorm",
        "1.mlp",
        "2.mlp.act_fn",
        "2.self_attn.attention_interface",
        "3.self_attn",
        "3.mlp",
    }
    steered = {"4.input_layernorm": ["a hook brings tensors of its own"]}
    assert unjudged == {"2.mlp": HOLDS, "2.self_attn": HOLDS, **steered}
    assert "model.layers.3.self_attn is wrong" in scenes["log"]


@pytest.mark.parametrize("name", ["patched_file_eager", "patched_file_compiled"])
def test_classes_and_functions_that_were_replaced_in_the_file(scenes, name):
    assert outcome(scenes[name]) == (NORMS | {"0.self_attn.apply_rotary_pos_emb"}, {"0.self_attn": HOLDS})


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("patched_after_first_call", {"0.mlp", "norm"}),
        ("outside_a_model", {"blocks.mlp"}),
        ("forgotten_window", {"1.self_attn.attention_interface"}),
        ("subtle", NORMS | {"0.self_attn.attention_interface"}),
        ("late_length", {"norm"}),
        ("only_when_compiled", {"0.mlp"}),
        ("graph_break", {"0.self_attn.attention_interface"}),
        ("checkpointed", {"0.mlp"}),
        ("edited_file", NORMS),
    ],
)
def test_other_ways_for_a_fault_to_get_in(scenes, name, wrong):
    assert outcome(scenes[name])[0] == wrong


@pytest.mark.parametrize("name", ["engine_eager", "engine_compiled"])
def test_an_engine_s_kernels_against_its_native_forward(scenes, name):
    assert outcome(scenes[name]) == ({"blocks.1.norm", "blocks.0.act"}, {})
    assert len(scenes[name]["layers"]) == 4  # and no router
