import types

import numpy as np
import pytest
import torch

import gpuemu
from tests.live.support import counts, normal, outcome

PASSED, FAILED, UNSURE = (1, 0, 0, {}), (0, 1, 0, {}), (0, 0, 1, {})
ATTENTION = (
    "attention(q=query, k=key, v=value, scale=scaling, causal=module.is_causal, "
    "result=result[0].transpose(1, 2))"
)


def attention_forward(module, query, key, value, attention_mask, scaling=None, **kwargs):
    out = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attention_mask, is_causal=module.is_causal, scale=scaling
    )
    return out.transpose(1, 2) * module.fault, None


@pytest.mark.parametrize(
    ("is_causal", "fault", "mask", "expected"),
    [
        (True, 1, None, PASSED),
        (False, 1, None, PASSED),
        (True, 1.01, None, FAILED),
        (False, 1, torch.eye(5), UNSURE),
    ],
)
def test_a_module_that_comes_first(is_causal, fault, mask, expected):
    module = types.SimpleNamespace(is_causal=is_causal, fault=fault)
    q, k, v = torch.from_numpy(normal(3, 1, 2, 5, 8))
    out, _ = gpuemu.validate(ATTENTION)(attention_forward)(module, q, k, v, mask, 0.3, position_ids=q)
    assert outcome() == expected and out.shape == (1, 5, 2, 8)


def norm(layer, gain, hidden, **options):
    return hidden / np.sqrt((hidden * hidden).mean(-1, keepdims=True) + options.get("tiny", 1e-6)) * gain


@pytest.mark.parametrize("options", [{}, {"tiny": 0.5}])
def test_names_and_order_that_differ(options):
    gpuemu.validate("rmsnorm(x=hidden, w=gain, eps=options.tiny, offset=0)")(norm)(
        object(), normal(8), normal(3, 8), **options
    )
    assert outcome() == PASSED


def test_an_object_that_is_left_out_excuses_nothing():
    gpuemu.validate("rmsnorm(x=hidden, w=gain, eps=0.5)")(norm)(object(), normal(8), normal(3, 8))
    assert outcome() == FAILED


@pytest.mark.parametrize(("power", "expected"), [(2, PASSED), (3, FAILED)])
def test_a_reference_gets_parts_and_constants(power, expected):
    def kernel(*args):
        return args[1][:, :4] ** 2 * args[0].scale

    checked = gpuemu.validate(
        reference=lambda x, by, power: x**power * by,
        arguments=f"x=args[1][:, :4], by=args[0].scale, power={power}",
    )
    checked(kernel)(types.SimpleNamespace(scale=3.0), normal(3, 8))
    assert outcome() == expected


def test_inside_compiled_code():
    @gpuemu.validate("rmsnorm(x=hidden, w=module.gain, eps=module.tiny)")
    def forward(module, hidden):
        return torch.nn.functional.rms_norm(hidden, (8,), module.gain, module.tiny)

    module = torch.nn.Module()
    module.gain, module.tiny = torch.randn(8), 0.5
    torch.compile(lambda x: forward(module, x) + 1, backend="aot_eager", fullgraph=True)(torch.randn(3, 8))
    assert outcome() == PASSED


def test_a_path_that_leads_nowhere_is_counted_and_the_call_goes_on(caplog):
    result = gpuemu.validate("rmsnorm(x=hidden, w=layer.weight)")(norm)(object(), 1, normal(3, 8))
    assert result.shape == (3, 8) and counts().skipped == {"arguments do not fit the op": 1}
    assert "layer.weight cannot be read" in caplog.text


@pytest.mark.parametrize(
    ("items", "advice"),
    [
        ("x=hiden", "did you mean 'hidden'"),
        ("xx=hidden", "did you mean 'x'"),
        ("x=hidden, x=gain", "given twice"),
        ("x=hidden + 1", "cannot be read"),
        ("x=hidden.sum()", "cannot be read"),
        ("x=hidden[print(1)]", "cannot be read"),
        ("x=hidden.__class__", "cannot be read"),
        ("x=print('ran')", "cannot be read"),
        ("hidden", "name=value"),
        ("eps=1e-5; w=gain", "cannot be read"),
    ],
)
def test_a_map_is_parsed_and_never_run(capsys, items, advice):
    with pytest.raises(gpuemu.UsageError, match=advice):
        gpuemu.validate(f"rmsnorm({items})")(norm)
    assert not capsys.readouterr().out
