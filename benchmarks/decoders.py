"""The language models of the live benchmarks."""

import torch
import transformers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# With random weights, so that nothing is downloaded.
SHAPES = {
    "135m": dict(  # noqa: C408
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        vocab_size=49152,
        tie_word_embeddings=True,
    ),
    "7b": dict(  # noqa: C408
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=32000,
    ),
}


def load(name, dtype, device):
    torch.manual_seed(0)
    with torch.device(device):
        if name in SHAPES:
            config = transformers.LlamaConfig(**SHAPES[name])
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
        else:
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    return model.to(device).eval()


def largest_layer(model):
    """Its bytes in float64: a block, or a table outside the blocks."""
    blocks = [block for each in model.modules() if isinstance(each, torch.nn.ModuleList) for block in each]
    sizes = [sum(weight.numel() for weight in block.parameters()) for block in blocks]
    return 8 * max(*sizes, *(weight.numel() for weight in model.parameters()))


class Decoder:
    """Greedy decoding. With a static cache the prefill is eager, as in `generate`. On a GPU, a step is a CUDA graph."""

    def __init__(self, model, longest, *, is_static=False):
        def step(tokens, cache):
            return model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1).logits

        # Dynamo would give two decoders one compilation.
        step.__code__ = step.__code__.replace()
        self.model, self._is_static = model, is_static or model.device.type == "cuda"
        self._cache = (
            transformers.StaticCache(model.config, max_cache_len=longest) if self._is_static else None
        )
        self._step = torch.compile(step, mode="reduce-overhead" if model.device.type == "cuda" else None)
        self._prefill = step if self._is_static else self._step

    @torch.no_grad()
    def __call__(self, prompt, count):
        cache = self._cache if self._is_static else transformers.DynamicCache(config=self.model.config)
        if self._is_static:
            cache.reset()
        tokens, made = torch.tensor([prompt], device=self.model.device), []
        for step in [self._prefill] + [self._step] * (count - 1):
            made.append(int(step(tokens, cache)[0, -1].argmax()))
            tokens = torch.tensor([made[-1:]], device=self.model.device)
        return made
