"""Run by test_known_layers.py under GPUEMU_WATCH=auto. Prints what became of each layer in each scene."""

import contextlib
import copy
import json
import pickle
import sys
import types
from collections import OrderedDict
from unittest import mock

import torch
import transformers
from torch import nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import flash_attention_mask, sdpa_mask
from transformers.models.llama import modeling_llama as llama

import gpuemu
from gpuemu_core.live.tallies import TALLIES
from gpuemu_core.model.registration import suspended

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "eos_token_id": 1,
    "bos_token_id": 2,
}


def build(family="llama", dtype=torch.float32, attention="sdpa", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=dtype)
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data += 0.2 * torch.randn_like(weight)
    return model.to(DEVICE).eval()


def serve(model, length=9, steps=2, **options):
    ids = torch.randint(3, 64, (2, length), generator=torch.Generator().manual_seed(1)).to(DEVICE)
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    return model.generate(ids, attention_mask=mask, max_new_tokens=steps, min_new_tokens=steps, **options)


def compiled(model, backend="eager"):
    """By default with a backend that is quick, and whose graphs nothing else checks."""
    torch._dynamo.reset()
    model.forward = torch.compile(model.forward, backend=backend)
    return model


def counts():
    gpuemu.flush()
    found = {
        name: {"passed": each.passed, "failed": each.failed, "skipped": list(each.skipped)}
        for name, each in gpuemu.stats().items()
        if name.startswith(("model.", "transformer.", "gpt_neox.", "blocks.")) and each.calls
    }
    TALLIES.clear()
    return found


class Scaled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) * 1.02


class FusedNorm(nn.Module):
    """Another class, as Liger's is. It forgets the last columns."""

    def __init__(self, width, eps=1e-6):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x):
        squares = x.float()[..., :-4].square()
        return (x * (squares.sum(-1, keepdim=True) / x.shape[-1] + self.eps).rsqrt() * self.weight).to(
            x.dtype
        )


class FusedMLP(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, wide = config, config.intermediate_size
        self.gate_proj, self.up_proj = (nn.Linear(config.hidden_size, wide, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(wide, config.hidden_size, bias=False)

    def forward(self, x):
        gate, up = (x @ torch.cat([self.gate_proj.weight, self.up_proj.weight]).T).chunk(2, -1)
        return self.down_proj(nn.functional.silu(gate) * up)


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base_layer = base
        self.a = nn.Parameter(torch.randn(base.in_features, 4).to(base.weight))
        self.b = nn.Parameter(torch.randn(4, base.out_features).to(base.weight) / 8)

    def forward(self, x):
        return self.base_layer(x) + x @ self.a @ self.b


class Quantised(nn.Linear):
    def forward(self, x):
        return super().forward((x * 8).round() / 8)


def swapped_gates(self, x):
    return self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))


def wrong_key_rotation(q, k, cos, sin, position_ids=None, unsqueeze_dim=1):
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    q.copy_(q * cos + llama.rotate_half(q) * sin)
    return q, k * cos - llama.rotate_half(k) * sin


def forgets_padding(module, query, key, value, mask, is_causal=False, **options):
    return sdpa_attention_forward(
        module, query, key, value, None if module.layer_idx == 2 else mask, **options
    )


def with_faults(dtype):
    """One in each way that a kernel is put in, and some changes that are meant."""
    transformers.AttentionInterface.register("forgetful", forgets_padding)
    transformers.AttentionMaskInterface.register("forgetful", sdpa_mask)
    model = copy.deepcopy(build(dtype=dtype, attention="forgetful", num_hidden_layers=5))
    layers = model.model.layers
    layers[0].mlp.forward = types.MethodType(swapped_gates, layers[0].mlp)
    layers[0].input_layernorm.register_forward_hook(lambda module, args, result: result * 1.02)
    layers[1].mlp = Scaled(layers[1].mlp)
    layers[1].post_attention_layernorm = FusedNorm(64).to(DEVICE, dtype)
    layers[2].mlp.act_fn = nn.GELU()
    attend = layers[3].self_attn.forward
    layers[3].self_attn.forward = lambda *args, **kwargs: (attend(*args, **kwargs)[0] * 1.02, None)
    layers[3].mlp.up_proj = Adapter(layers[3].mlp.up_proj)
    layers[3].mlp.forward = types.MethodType(swapped_gates, layers[3].mlp)
    # These are right.
    layers[4].mlp.up_proj = Adapter(layers[4].mlp.up_proj)
    layers[4].mlp.down_proj.__class__ = Quantised
    layers[4].self_attn.q_proj = Adapter(layers[4].self_attn.q_proj)
    direction = torch.randn(64).to(DEVICE, dtype)
    layers[4].input_layernorm.register_forward_hook(lambda module, args, result: result + direction)
    return model


def faults_eager():
    serve(with_faults(torch.bfloat16), steps=1)


def faults_compiled():
    serve(compiled(with_faults(torch.float32)), steps=1)


@contextlib.contextmanager
def patched_file():
    with (
        mock.patch.object(llama, "apply_rotary_pos_emb", wrong_key_rotation),
        mock.patch.object(llama, "LlamaRMSNorm", FusedNorm),
        mock.patch.object(llama, "LlamaMLP", FusedMLP),
    ):
        yield build(num_hidden_layers=1)


def patched_file_eager():
    with patched_file() as model:
        serve(model, length=150, steps=1)


def patched_file_compiled():
    with patched_file() as model:
        serve(compiled(model), steps=1, cache_implementation="static", max_cache_len=600)


def patched_after_first_call():
    model = build(num_hidden_layers=1)
    serve(model, steps=1)
    with mock.patch.object(llama.LlamaMLP, "forward", swapped_gates):
        serve(model, steps=1)
    model.model.norm = FusedNorm(64).to(DEVICE)
    serve(model, steps=1)
    pickle.loads(pickle.dumps(model))


def outside_a_model():
    config = transformers.LlamaConfig(**SIZES)
    parts = {"norm": llama.LlamaRMSNorm(64), "mlp": llama.LlamaMLP(config)}
    own = nn.Sequential(OrderedDict(blocks=nn.Sequential(OrderedDict(parts)))).to(DEVICE)
    parts["mlp"].forward = types.MethodType(swapped_gates, parts["mlp"])
    own(torch.randn(2, 9, 64, device=DEVICE))


def late_length():
    """Long after the warm-up, when the layers no longer look at each pass."""
    model = build(num_hidden_layers=1)
    model.model.norm.register_forward_hook(lambda module, args, y: y * 1.02 if y.shape[1] == 33 else y)
    with torch.no_grad():
        for length in [4] * 70 + [33]:
            model(torch.full((1, length), 3, device=DEVICE))
    return gpuemu.stats()["model.norm"].calls


def only_when_compiled():
    def forward(self, x):
        scale = 1.05 if torch.compiler.is_compiling() else 1
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)) * scale

    with mock.patch.object(llama.LlamaMLP, "forward", forward):
        serve(compiled(build(num_hidden_layers=1)), steps=1)


def graph_break():
    @torch.compiler.disable
    def attend(module, query, key, value, mask, **options):
        return sdpa_attention_forward(module, query * 1.1, key, value, mask, **options)

    transformers.AttentionInterface.register("breaking", attend)
    transformers.AttentionMaskInterface.register("breaking", sdpa_mask)
    serve(compiled(build(attention="breaking", num_hidden_layers=1)), steps=1)


def edited_file():
    """A copy of the file with a slip in it, which its own forward cannot show."""
    text = open(llama.__file__).read()  # noqa: SIM115
    slip = text.replace("variance + self.variance_epsilon", "variance * 1.01 + self.variance_epsilon")
    module = sys.modules["edited_llama"] = types.ModuleType("edited_llama")
    module.__package__, module.__file__ = llama.__package__, llama.__file__
    exec(compile(slip, llama.__file__, "exec"), vars(module))
    serve(module.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 1})).to(DEVICE))


def served():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph.forward

    model = build(num_hidden_layers=1)
    model.model.norm.register_forward_hook(lambda module, args, result: None)
    model.model.layers[0].mlp.forward = model.model.layers[0].mlp.forward
    replies = [serve(model).tolist(), serve(compiled(model, backend), steps=1).tolist()]
    return {"graphs": graphs, "replies": replies, "next random": torch.rand(()).item()}


def served_unwatched():
    """It comes first, while no activation's class has been touched."""
    translator = torch._dynamo.symbolic_convert.InstructionTranslatorBase
    with (
        mock.patch("gpuemu_torch.layers.models._note"),
        contextlib.ExitStack() as stack,
        mock.patch.object(translator, "call_function", translator.call_function.__wrapped__),
    ):
        for kind in (transformers.PreTrainedModel, *vars(llama).values()):
            if isinstance(kind, type) and "_compiled_call_impl" in vars(kind):
                stack.enter_context(mock.patch.object(kind, "_compiled_call_impl", None))
        return served()


def subtle():
    """Faults that Gaussian inputs would not show in bfloat16."""

    def norm(columns, eps):
        def forward(self, x):
            unit = x.float() * (x.float()[..., :columns].square().mean(-1, keepdim=True) + eps).rsqrt()
            return self.weight * unit.to(x.dtype)

        return forward

    def drops_a_key(module, query, key, value, mask, **options):
        return sdpa_attention_forward(module, query, key[:, :, :-1], value[:, :, :-1], None, **options)

    transformers.AttentionInterface.register("short", drops_a_key)
    model = build(dtype=torch.bfloat16, hidden_size=576, num_hidden_layers=1)
    layer = model.model.layers[0]
    with torch.no_grad(), suspended():
        cache = model(torch.full((1, 300), 3, device=DEVICE)).past_key_values
    for module, slip in (
        (layer.input_layernorm, (512, 1e-6)),
        (layer.post_attention_layernorm, (575, 1e-6)),
        (model.model.norm, (576, 1e-5)),
    ):
        module.forward = types.MethodType(norm(*slip), module)
    model.config._attn_implementation = "short"
    with torch.no_grad():
        compiled(model)(torch.full((1, 1), 3, device=DEVICE), past_key_values=cache)


def checkpointed():
    """Dynamo traces a checkpointed layer into a graph of its own."""
    model = build(num_hidden_layers=1)
    norm = model.model.norm
    mlp = model.model.layers[0].mlp = Scaled(model.model.layers[0].mlp)
    torch._dynamo.reset()

    @torch.compile(backend="eager", dynamic=True)
    def step(x):
        return torch.utils.checkpoint.checkpoint(lambda x: mlp(norm(x)), x * 2, use_reentrant=False)

    step(torch.randn(2, 9, 64, device=DEVICE))


def families():
    experts = {"num_local_experts": 2, "num_experts_per_tok": 1}
    for name, dtype, attention, options in (
        ("gemma2", torch.float32, "eager", {"sliding_window": 4, "attn_logit_softcapping": 0.5}),
        ("gemma3_text", torch.bfloat16, "sdpa", {"sliding_window": 4}),
        ("gpt_oss", torch.float32, "eager", {"sliding_window": 4, **experts}),
        ("cohere", torch.float32, "eager", {"use_qk_norm": True}),
        ("gpt_neox", torch.float32, "sdpa", {}),
    ):
        serve(build(name, dtype, attention, num_hidden_layers=1, **options))


def like_flash(module, query, key, value, padding, scaling=None, sliding_window=None, **options):
    """It is given only the padding, and counts its causal mask and its window from the last key."""
    behind = torch.arange(key.shape[2] - query.shape[2], key.shape[2])[:, None] - torch.arange(key.shape[2])
    allowed = ((behind >= 0) & (behind < (sliding_window if module.layer_idx == 0 else 99))).to(DEVICE)
    allowed = allowed if padding is None else allowed & padding[:, None, None, :].bool()
    mixed = nn.functional.scaled_dot_product_attention(
        query, key, value, allowed, scale=scaling, enable_gqa=True
    )
    return mixed.transpose(1, 2), None


def forgotten_window():
    transformers.AttentionInterface.register("varlen", like_flash)
    transformers.AttentionMaskInterface.register("varlen", flash_attention_mask)
    serve(build("mistral", attention="varlen", sliding_window=4))


def built_ins():
    """Each family that has built-ins, as if its file could not be trusted. Returns those that none used."""
    from gpuemu_torch.layers import formulas, known, originals

    unused = set(formulas.FORMULAS)
    noting = mock.Mock(get=lambda name: unused.discard(name) or formulas.FORMULAS.get(name))
    names = "llama mistral ministral mixtral qwen2 qwen2_moe qwen3 qwen3_moe smollm3 granite olmo2 phi3 gemma gemma2"
    small = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16, "mlp_only_layers": [0]}
    known.reference_for.cache_clear()
    with (
        mock.patch.object(known, "FORMULAS", noting),
        mock.patch.object(originals.Source, "is_as_installed", property(lambda self: None)),
    ):
        for name in [*names.split(), "gemma3_text", "gpt2"]:
            options = small | {"sliding_window": 4} | ({"hidden_act": "gelu"} if name == "olmo2" else {})
            serve(build(name, attention="eager", num_hidden_layers=1, **options), steps=1)
    known.reference_for.cache_clear()
    return sorted(unused)


def engine(is_compiled):
    from vllm.model_executor.layers import Model

    torch.manual_seed(0)
    model = Model().to(DEVICE, torch.bfloat16)
    model.blocks[1].norm.slip, model.blocks[0].act.slip = 1.02, 1.02
    with torch.inference_mode():
        x = torch.randn(200, 64).to(DEVICE, torch.bfloat16)
        (compiled(model) if is_compiled else model)(x, x.flip(0))


SCENES = {
    **{
        scene.__name__: scene
        for scene in (
            served_unwatched,
            served,
            families,
            built_ins,
            faults_eager,
            faults_compiled,
            patched_file_eager,
            patched_file_compiled,
            patched_after_first_call,
            outside_a_model,
            late_length,
            forgotten_window,
            only_when_compiled,
            graph_break,
            checkpointed,
            subtle,
            edited_file,
        )
    },
    "engine_eager": lambda: engine(False),
    "engine_compiled": lambda: engine(True),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or SCENES:
        print(json.dumps({"scene": name, "result": SCENES[name](), "layers": counts()}), flush=True)
