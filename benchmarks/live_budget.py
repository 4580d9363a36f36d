"""Where the time goes in a busy process with hundreds of watched layers, minute by minute.

    GPUEMU_WATCH=auto python -m benchmarks.live_budget [MINUTES]

A small Llama with 30 layers and random weights generates text without a pause, from prompts of random lengths.
"""

import random
import sys
import threading
import time

import torch
import transformers

import gpuemu


def worker_seconds():
    threads = [thread for thread in threading.enumerate() if thread.name == "gpuemu"]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in threads)


def totals():
    counts = gpuemu.stats().values()
    return sum(each.seconds for each in counts), worker_seconds(), sum(each.checked for each in counts)


def main(minutes):
    sizes = {"hidden_size": 192, "intermediate_size": 512, "num_attention_heads": 3, "vocab_size": 1000}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=30, **sizes)).eval()
    draw = random.Random(0)
    for minute in range(1, minutes + 1):
        started, before = time.monotonic(), totals()
        while time.monotonic() < started + 60:
            prompt = torch.randint(3, 1000, (1, draw.randint(4, 300)))
            model.generate(prompt, min_new_tokens=30, max_new_tokens=30, do_sample=False, pad_token_id=0)
        passed = time.monotonic() - started
        seconds, cpu, checks = (now - then for now, then in zip(totals(), before, strict=True))
        counts = gpuemu.stats().values()
        print(
            f"minute {minute}: {checks} checks of {len(counts)} kernels took {seconds / passed:.2%} of the time; "
            f"the worker used {cpu / passed:.2%} of a core; {sum(each.pending for each in counts)} wait",
            flush=True,
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3)
