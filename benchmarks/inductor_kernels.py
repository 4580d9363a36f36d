"""Does Inductor generate the same code for the emulated GPU as for a real one?

    python -m benchmarks.inductor_kernels [--keep FOLDER] [WORKLOAD...]

Needs a GPU and transformers. Each workload is compiled for the GPU, for the emulator with the GPU hidden, and for
the emulator beside it. A kernel is the same if its text is: the code, and all that Inductor tells Triton about it.
"""

from __future__ import annotations

import argparse
import ast
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import gpuemu

SIDES = ("gpu", "hidden", "beside")
TEXT = {"vocab_size": 211, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def _tokens(*shape: int) -> Any:
    return torch.randint(3, TEXT["vocab_size"], shape).cuda()


def _trained(model: Any, *calls: dict[str, Any]) -> list[Any]:
    """The loss and gradients. In eval mode, since the GPU's random numbers are not the emulator's."""
    compiled = torch.compile(model.cuda().eval())
    losses = [compiled(**call).loss for call in calls]
    sum(losses).backward()
    return [*losses, *(each.grad for each in model.parameters() if each.grad is not None)]


def gpt2() -> list[Any]:
    from transformers import GPT2Config, GPT2LMHeadModel

    model, ids = GPT2LMHeadModel(GPT2Config(**TEXT, use_cache=False)), _tokens(2, 24)
    return _trained(model, {"input_ids": ids, "labels": ids})


def llama_bfloat16() -> list[Any]:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(**TEXT, intermediate_size=160, num_key_value_heads=2, use_cache=False)
    model, ids = LlamaForCausalLM(config).bfloat16(), _tokens(2, 24)
    return _trained(model, {"input_ids": ids, "labels": ids})


def bert_autocast_dynamic() -> list[Any]:
    from transformers import BertConfig, BertModel

    model = BertModel(BertConfig(**TEXT, intermediate_size=160)).cuda().eval()
    compiled, ids = torch.compile(model, dynamic=True), _tokens(3, 21)
    mask = (torch.arange(21) < torch.tensor([[21], [9], [14]])).long().cuda()
    with torch.no_grad(), torch.autocast("cuda"):
        return [compiled(input_ids=ids, attention_mask=mask).last_hidden_state]


def resnet() -> list[Any]:
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1], layer_type="basic")
    model = ResNetForImageClassification(config)
    return _trained(model, {"pixel_values": torch.randn(2, 3, 32, 32).cuda(), "labels": _tokens(2) % 2})


def operators() -> list[Any]:
    attend = F.scaled_dot_product_attention
    functions: list[tuple[Callable[..., Any], tuple[int, ...], Any]] = [
        (lambda x: x.sum() + x.var(0).sum(), (300, 500), torch.float32),
        (lambda x: F.rms_norm(x, (5000,)).softmax(-1), (8, 5000), torch.bfloat16),
        (lambda x: x.cumsum(1) + x.sort(1)[0], (9, 100), torch.float32),
        (
            lambda x: x * torch.tensor([1.0, 2, 3] * 4, device="cuda") + x.new_tensor(2),
            (5, 12),
            torch.float32,
        ),
        (lambda x: attend(x, x, x, is_causal=True) * 2, (2, 2, 10, 12), torch.float16),
        (
            lambda x: attend(x, x, x, torch.ones(10, 10, device="cuda").tril() > 0) * 2,
            (2, 2, 10, 8),
            torch.float32,
        ),
    ]
    results = []
    for function, shape, dtype in functions:
        x = torch.randn(shape).to("cuda", dtype).requires_grad_()
        y = torch.compile(function)(x)
        results += [y, *torch.autograd.grad(y, x, torch.randn(y.shape).to(y))]
    return results


WORKLOADS = {each.__name__: each for each in (gpt2, llama_bfloat16, bert_autocast_dynamic, resnet, operators)}


def record(workload: str, arch: str | None) -> dict[str, Any]:
    """The modules that Inductor wrote, and the size of each result."""
    from torch._inductor.graph import GraphLowering

    modules: list[str] = []
    GraphLowering.save_output_code = modules.append
    torch.manual_seed(0)
    with gpuemu.emulate(arch=arch, engine="ttir") if arch else nullcontext():
        norms = [each.double().norm().item() for each in WORKLOADS[workload]()]
    return {"modules": modules, "norms": norms}


def kernels(modules: list[str]) -> Counter[str]:
    calls = [node for text in modules for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)]
    return Counter(
        ast.literal_eval(call.args[1]) for call in calls if ast.unparse(call.func) == "async_compile.triton"
    )


def host_code(modules: list[str]) -> Counter[str]:
    """Each graph's allocations, launches and library calls."""
    nodes = [node for text in modules for node in ast.walk(ast.parse(text))]
    return Counter(
        ast.unparse(each) for each in nodes if isinstance(each, ast.FunctionDef) and each.name == "call"
    )


def _start(workload: str, side: str, arch: str, folder: Path) -> subprocess.Popen[bytes]:
    # One cache folder for all three, as a user has.
    settings = {"TORCHINDUCTOR_CACHE_DIR": str(folder / workload), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    settings |= {"CUDA_VISIBLE_DEVICES": ""} if side == "hidden" else {}
    command = [
        sys.executable,
        "-m",
        __spec__.name,
        workload,
        "--record",
        str(folder / f"{workload}.{side}.json"),
    ]
    return subprocess.Popen(command + ["--arch", arch] * (side != "gpu"), env=os.environ | settings)


def compare(workloads: list[str], folder: Path) -> None:
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for process in [_start(workload, side, arch, folder) for workload in workloads for side in SIDES]:
        process.wait()
    print("workload | GPU | kernels the same | graphs' host code the same | largest difference of a norm")
    for workload in workloads:
        paths = {side: folder / f"{workload}.{side}.json" for side in SIDES}
        seen = {side: json.loads(path.read_text()) for side, path in paths.items() if path.exists()}
        for side in SIDES[1:]:
            if not {"gpu", side} <= seen.keys():
                print(f"{workload} | {side} | did not run")
                continue
            cells = []
            for parts in (kernels, host_code):
                real, emulated = parts(seen["gpu"]["modules"]), parts(seen[side]["modules"])
                cells.append(f"{(real & emulated).total()} of {real.total()} (emulated: {emulated.total()})")
            pairs = list(zip(seen["gpu"]["norms"], seen[side]["norms"], strict=True))
            apart = max(abs(a - b) for a, b in pairs) / max(a for a, _ in pairs)
            print(f"{workload} | {side} | {' | '.join(cells)} | {apart:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=re.sub(r"\n.*", "", __doc__ or "", flags=re.DOTALL))
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--keep", type=Path, help="a folder for the generated code")
    parser.add_argument("--record", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--arch", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.record:
        given.record.write_text(json.dumps(record(given.workloads[0], given.arch)))
        return
    with nullcontext(given.keep) if given.keep else tempfile.TemporaryDirectory() as folder:
        Path(folder).mkdir(exist_ok=True)
        compare(given.workloads, Path(folder))


if __name__ == "__main__":
    main()
