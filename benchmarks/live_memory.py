"""The memory that checking a whole model takes: `python -m benchmarks.live_memory`.

It runs `generate()` on a decoder with random weights, with the decorator above `torch.compile`.
"""

from __future__ import annotations

import argparse
import resource
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import gpuemu


def peak_mib() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=30)
    sizes: dict[str, Any] = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "vocab_size": 49152,
    }  # those of SmolLM2-135M
    heads: dict[str, Any] = {"num_attention_heads": 9, "num_key_value_heads": 3}
    layers = parser.parse_args().layers
    torch.manual_seed(0)
    model: Any = LlamaForCausalLM(
        LlamaConfig(**sizes, **heads, num_hidden_layers=layers, tie_word_embeddings=True)
    )
    model.eval().forward = torch.compile(model.forward, backend="eager")
    prompt = torch.randint(49152, (1, 16))

    def generate() -> None:
        model.generate(prompt, max_new_tokens=3, do_sample=False, pad_token_id=0)
        gpuemu.flush()

    generate()
    before = peak_mib()
    model.forward = gpuemu.validate(name="model")(model.forward)
    generate()
    counts, weights = gpuemu.stats()["model"], list(model.parameters())
    print(f"weights: {sum(each.nbytes for each in weights) >> 20} MiB")
    print(f"largest layer in float64: {8 * max(each.numel() for each in weights) >> 20} MiB")
    print(f"peak memory: {before} MiB unchecked, {peak_mib()} MiB checked")
    print(
        f"{counts.passed} of {counts.calls} calls passed, {counts.failed} failed; skipped: {counts.skipped}"
    )


if __name__ == "__main__":
    main()
