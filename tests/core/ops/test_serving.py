"""The inference ops against PyTorch: the same values and gradients, and no alarm on a correct kernel."""

import numpy as np
import pytest
import torch

import gpuemu
from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import Undefined
from gpuemu_core.inputs.plans import case_seed
from gpuemu_core.model.calling import fit, flatten, kernel_arguments, reference_arguments
from gpuemu_core.ops import layers, quantised, resolve_op, rotary, selection, serving_attention
from gpuemu_core.oracle.references import differentiable_inputs
from tests.core.ops import serving_twins as twins

NAMES = [op.name for module in (serving_attention, rotary, layers, quantised, selection) for op in module.OPS]


def tensors(case):
    return {
        name: torch.from_numpy(dtypes.widen(value).copy()) if isinstance(value, np.ndarray) else value
        for name, value in case.inputs.items()
    }


def drawn(name, **recipe):
    return gpuemu.Case(name, **recipe).inputs


@pytest.mark.parametrize("name", NAMES)
def test_reference_and_gradients_equal_torch_in_float64(name):
    twin = getattr(twins, name)
    op = fit(resolve_op(name), twin)
    for index in range(6):
        case = gpuemu.Case.from_seed(op, case_seed(op, 1, index))
        case = case.changed(values="uniform", dtype="float64", layouts="contiguous")
        wide = {n: dtypes.widen(v) if isinstance(v, np.ndarray) else v for n, v in case.inputs.items()}
        arguments, keywords = reference_arguments(op, wide)
        expected = flatten(op.reference(*arguments, **keywords))

        values = tensors(case)
        wrt = differentiable_inputs(op, case.inputs) if op.builtin.vjp else []
        leaves = [values[n].requires_grad_() for n in wrt]
        positional, named = kernel_arguments(op, values)
        actual = flatten(twin(*positional, **named))
        for ours, theirs in zip(expected, actual, strict=True):
            np.testing.assert_allclose(ours, theirs.detach(), rtol=1e-9, atol=1e-9, equal_nan=False)
        if wrt:
            roots = [output for output in actual if output.is_floating_point()]
            upstream = tuple(case.upstream(at, tuple(root.shape), "float64") for at, root in enumerate(roots))
            found = op.builtin.vjp(upstream, *arguments, **keywords)
            for n, theirs in zip(
                wrt, torch.autograd.grad(roots, leaves, [*map(torch.tensor, upstream)]), strict=True
            ):
                np.testing.assert_allclose(found[n], theirs, rtol=1e-8, atol=1e-8, equal_nan=False)


@pytest.mark.parametrize("name", NAMES)
def test_a_correct_kernel_passes(name):
    grad = resolve_op(name).builtin.vjp is not None
    result = gpuemu.fuzz(getattr(twins, name), name, 8, framework="torch", device="cpu", grad=grad)
    assert result.ok and not result.rejected, result


@pytest.mark.parametrize(
    ("op", "kernel", "meant"),
    [
        (
            "gqa_attention",
            lambda q, k, v, causal=True: twins.gqa_attention(q, k, v, causal=causal, align="top_left"),
            "gqa_attention(align='top_left')",
        ),
        (
            "sliding_window_attention",
            lambda q, k, v, window: twins.sliding_window_attention(q, k, v, window + 1),
            "sliding_window_attention(window_counts='earlier')",
        ),
        ("rope", lambda x, cos, sin: twins.rope(x, cos, sin, True), "rope(interleaved=True)"),
        (
            "cross_entropy",
            lambda logits, target: twins.cross_entropy(logits, target, reduction="none"),
            "cross_entropy(reduction='none')",
        ),
        ("topk", lambda x, k: [part.flip(-1) for part in x.topk(k)], "topk(sorted=False)"),
    ],
)
def test_another_librarys_convention_is_named_and_then_passes(op, kernel, meant):
    options = {"framework": "torch", "device": "cpu", "dtypes": ["float32"], "strategy": "boundary,uniform"}
    failures = gpuemu.fuzz(kernel, op, 6, **options).failures
    assert {failure.verdict.details.get("passes_as") for failure in failures} == {meant}
    assert gpuemu.fuzz(kernel, meant, 6, **options).ok


def test_a_nan_in_an_ignored_row_raises_no_alarm():
    logits = np.float32([[1, 2, 3], [np.nan, 0, 0]])
    inputs = {"logits": logits, "target": np.array([1, -100]), "ignore_index": -100, "reduction": "none"}
    case = gpuemu.Case("cross_entropy", sizes={"N": 2, "V": 3}, inputs=inputs)
    gpuemu.assert_valid(twins.cross_entropy, case, grad=True, device="cpu")


def test_only_a_kernel_that_knows_ignore_index_meets_it():
    def ignored(op, kernel):
        op = fit(resolve_op(op), kernel)
        cases = [gpuemu.Case(op, sizes={"N": 40, "V": 5}, seed=seed) for seed in range(12)]
        return {int(target) for case in cases for target in case.inputs["target"] if target < 0}

    assert ignored("cross_entropy", lambda logits, target: None) == set()
    assert ignored("cross_entropy", lambda logits, target, ignore_index=-7: None) == {-7, -1, -100}
    assert ignored("cross_entropy(ignore_index=-100)", lambda logits, target: None) == {-100}


def test_real_calls_may_be_wider_than_generated_ones():
    """Long rotary tables, a partial rotation, a float mask and a window that is switched off by −1."""
    x, angles = torch.randn(2, 5, 3, 16), torch.randn(9, 4)
    cos, sin = angles.cos(), angles.sin()
    turned = torch.cat([twins.rope(x[..., :8], cos[:5], sin[:5]), x[..., 8:]], -1)
    assert gpuemu.check("rope", (x, cos, sin), turned).ok

    bias = torch.randn(2, 1, 3, 3)
    assert gpuemu.check("masked_attention", (x, x, x, bias), twins.masked_attention(x, x, x, bias)).ok
    assert gpuemu.check("gqa_attention(window=-1)", (x, x, x), twins.gqa_attention(x, x, x)).ok


def test_queries_that_see_no_key_and_rows_of_no_sequence_may_hold_anything():
    q, k = torch.randn(1, 2, 5, 16), torch.randn(1, 2, 3, 16)
    output = twins.gqa_attention(q, k, k, causal=True)
    output[:, :, :2] = 7
    verdict = gpuemu.check("gqa_attention(causal=True)", (q, k, k), output)
    assert verdict.ok and verdict.judged == 2 * 3 * 16

    x, offsets = torch.randn(6, 2, 16), torch.tensor([0, 1, 1, 4], dtype=torch.int32)
    output = torch.cat([twins.varlen_attention(x, x, x, offsets[[0, 1, 3]], 3), x[4:]])
    verdict = gpuemu.check("varlen_attention(causal=True)", (x, x, x, offsets), output)
    assert verdict.ok and verdict.judged == 4 * 2 * 16


@pytest.mark.parametrize(
    ("name", "spoil", "reason"),
    [
        ("embedding", {"ids": -1}, "ids holds -1"),
        ("cross_entropy", {"target": 10**6}, "target holds 1000000"),
        ("cross_entropy", {"target": -100}, "every target is ignored"),
        ("paged_attention", {"block_table": -1}, "block_table holds -1"),
        ("decode_attention", {"seq_lens": 10**6}, "seq_lens holds 1000000"),
        ("varlen_attention", {"cu_seqlens": [4, 0]}, "must not decrease"),
        ("rope_cached", {"positions": 10**6}, "positions holds 1000000"),
        ("reshape_and_cache", {"slot_mapping": 0}, "names a slot twice"),
    ],
)
def test_inputs_with_no_right_answer_say_why(name, spoil, reason):
    op = resolve_op(name)
    inputs = drawn(name, sizes={"T": 4} if "T" in op.smallest else {})
    inputs |= {key: np.full_like(inputs[key], value) for key, value in spoil.items()}
    inputs |= {
        key: value for key, value in {"reduction": "mean", "ignore_index": None}.items() if key in inputs
    }
    arguments, keywords = reference_arguments(op, inputs)
    with pytest.raises(Undefined, match=reason):
        op.reference(*arguments, **keywords)


def test_a_mistyped_convention_gets_the_nearest_spelling():
    x = np.ones((2, 3), np.float32)
    with pytest.raises(gpuemu.UsageError, match="did you mean 'mean'"):
        gpuemu.check("cross_entropy(reduction=maen)", (x, np.zeros(2, np.int64)), np.float32(1))


ROW = np.array([[1, 5, 5, -np.inf, 5, 2, -np.inf]], np.float32)


@pytest.mark.parametrize("indices", [[1, 2], [4, 1], [2, 4, 1, 5], [4, 2, 1, 5, 0, 6]])
def test_any_tie_break_is_a_valid_top_k(indices):
    assert gpuemu.check("topk", (ROW, len(indices)), (ROW[:, indices], np.array([indices]))).ok


@pytest.mark.parametrize(
    ("indices", "values", "reason"),
    [
        ([1, 1], [5, 5], "chosen twice"),
        ([1, 7], [5, 5], "not from 0 to 6"),
        ([1, -3], [5, 5], "not from 0 to 6"),
        ([1, 5], [5, 2], "passes over 5"),
        ([1, 2], [5, 4], "returns 4 for index 2"),
        ([5, 1, 2, 4], [2, 5, 5, 5], "not sorted"),
    ],
)
def test_an_invalid_top_k_says_what_is_wrong(indices, values, reason):
    verdict = gpuemu.check("topk", (ROW, len(indices)), (np.float32([values]), np.array([indices])))
    assert verdict.kind == "invariant" and reason in verdict.message


def test_argmax_allows_ties_but_not_the_next_float_down():
    x = np.float16([[1, 3, 3, np.nextafter(np.float16(3), np.float16(0))], [np.nan, 0, 1, 2]])
    statuses = [gpuemu.check("argmax", x, np.array([index, 99])).status for index in range(4)]
    assert statuses == ["fail", "pass", "pass", "fail"]
    assert gpuemu.check("argmax(dim=0, keepdim=True)", x, np.array([[1, 0, 0, 0]])).ok


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("int8_scaled_matmul", lambda a, b, sa, sb: twins.int8_scaled_matmul(a, b, sa[:1], sb)),
        ("int8_scaled_matmul", lambda a, b, sa, sb: (a @ b) * sa * sb),
        (
            "fp8_scaled_matmul",
            lambda a, b, sa, sb: twins.fp8_scaled_matmul(a.float().clamp(-240, 240), b, sa, sb),
        ),
        ("fp8_block_matmul", lambda a, b, sa, sb: twins.fp8_block_matmul(a, b, sa.flip(1), sb)),
        ("rope", lambda x, cos, sin: twins.rope(x, cos, -sin)),
        ("rope_cached", lambda p, q, k, cache: twins.rope_cached(p * 0, q, k, cache, True)),
        ("fused_add_rmsnorm", lambda x, r, w: (twins.fused_add_rmsnorm(x, r, w)[0], x.clone())),
        ("reshape_and_cache", lambda k, v, kc, vc, s: twins.reshape_and_cache(k, v, kc, vc, s.abs())),
        ("varlen_attention", lambda q, k, v, cu: twins.gqa_attention_bshd(q[None], k[None], v[None])[0]),
        ("argmax", lambda x: x.abs().argmax(-1)),
    ],
)
def test_a_typical_fault_is_caught(name, kernel):
    result = gpuemu.fuzz(kernel, name, 8, framework="torch", device="cpu", layouts=["contiguous"])
    assert {failure.kind for failure in result.failures} & {"mismatch", "invariant"}, result
