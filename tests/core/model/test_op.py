import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuemu
from gpuemu_core.base.dtypes import canonical
from gpuemu_core.model.calling import fit, kernel_arguments
from gpuemu_core.model.expressions import parse_expression
from gpuemu_core.model.signature import parse_signature
from gpuemu_core.ops import resolve_op


def identity(x):
    return x


def test_a_signature_with_everything():
    parsed = parse_signature(
        "x[..., 2*H], ids[N]: i32|int64, keep[N]: bool, eps: float = 1e-6, *, fast: bool "
        "-> y[..., H], [...]: FP32, x"
    )
    x, ids, keep, eps, fast = parsed.inputs
    assert x.shape({"...0": 4, "...1": 5, "H": 3}) == (4, 5, 6)
    assert (ids.dtypes, keep.dtypes) == (("int32", "int64"), ("bool",))
    assert (eps.default, eps.keyword_only, fast.keyword_only) == (1e-6, False, True)
    assert [(p.name, p.dtype("float16")) for p in parsed.outputs] == [
        ("y", "float16"),
        ("output1", "float32"),
        ("x", "float16"),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "x[B,H]->[B,H]",
        "\ufeff x [ B , H ] ,\r\n -> ( [B, H], )",
        "(x[B, H]) → [B, H]",
        "x[B,\u00a0H] -> [B, H]",
    ],
)
def test_signatures_as_people_type_them(text):
    parsed, clean = parse_signature(text), parse_signature("x[B, H] -> [B, H]")
    assert (parsed.inputs, parsed.outputs) == (clean.inputs, clean.outputs)


@pytest.mark.parametrize(
    ("signature", "options", "message"),
    [
        ("x[B, H]", {}, "needs one '->'"),
        ("x[B, H -> [B]", {}, "brackets do not match"),
        ("[B] -> [B]", {}, "needs a name"),
        ("x[B], x[B] -> [B]", {}, "appears twice"),
        ("x -> [B]", {}, "give 'x' a shape"),
        ("x[B]: flaot16 -> [B]", {}, "did you mean 'float16'"),
        ("x[B], e: flaot -> [B]", {}, "did you mean 'float'"),
        ("x[B, ...] -> [B]", {}, "may only come first"),
        ("x[B ** 2] -> [B]", {}, "cannot read 'B \\*\\* 2'"),
        ("x[B] -> ", {}, "no outputs"),
        ("x[Rows] -> [Rows]", {"dims": {"rows": [1]}}, "did you mean 'Rows'"),
        ("x[B] -> [B]", {"dims": {"B": range(5, 5)}}, "not empty"),
        ("x[B] -> [B]", {"dims": {"B": [1.5]}}, "list of sizes"),
        ("x[B] -> [B]", {"domains": {"x": "postive"}}, "did you mean 'positive'"),
        ("x[B] -> [B]", {"domains": {"x": (2, 1)}}, "not in order"),
        ("x[B] -> [B]", {"constraints": ["C > 1"]}, "unknown dimension 'C'"),
        ("x[B] -> [B]", {"constraints": ["__import__('os')"]}, "cannot read"),
        ("x[B] -> [B]", {"layouts": ["transpose"]}, "did you mean 'transposed'"),
        ("x[B] -> [B]", {"atol": -1}, "not negative"),
        ("x[B] -> [B]", {"dims": {"B": [3, 5]}, "constraints": "B % 2 == 0"}, "'B % 2 == 0' cannot be met"),
        (
            "x[A, B, C] -> [A]",
            {"constraints": ["C > 1", "A < B", "B < A"]},
            "'B < A' cannot be met together with 'A < B'",
        ),
    ],
)
def test_bad_schemas_name_their_fault(signature, options, message):
    with pytest.raises(gpuemu.UsageError, match=message):
        gpuemu.Op(signature, identity, **options)


@pytest.mark.parametrize(
    "constraints",
    [["A == B * C", "B > 3", "C > 5"], ["A % 128 == 0", "A > 1000", "B == A + 1"], ["A + B + C == 1000"]],
)
def test_tight_constraints_are_met(constraints):
    op = gpuemu.Op("x[A], y[B], z[C] -> [A]", identity, constraints=constraints)
    assert all(rule(op.smallest) for rule in op.constraints)


@given(st.text(alphabet="xyBH[](),:=.*->| 012floatinT'", max_size=40) | st.text(max_size=20))
def test_any_text_parses_or_is_refused(text):
    with contextlib.suppress(gpuemu.UsageError):
        assert parse_signature(f"x[B], {text} -> [B]").inputs[0].name == "x"


@given(st.integers(1, 10**4), st.integers(1, 100))
def test_expressions_agree_with_python(a, b):
    sizes = {"A": a, "B": b}
    assert (
        parse_expression("cdiv(A, B) * B - min(A, 3) + A // B % 7")(sizes)
        == -(-a // b) * b - min(a, 3) + a // b % 7
    )
    assert parse_expression("1 < B <= A or A & 1 == 1")(sizes) == (1 < b <= a or a & 1 == 1)


@pytest.mark.parametrize(
    "spelling", ["fp16", "half", "FLOAT16", " f16 ", "torch.float16", np.float16, np.dtype("e")]
)
def test_dtype_spellings(spelling):
    assert canonical(spelling) == "float16"


def called(op, kernel):
    op = fit(resolve_op(op), kernel)
    return kernel_arguments(op, {p.name: p.name if p.is_array else p.default for p in op.inputs})


def test_a_kernel_is_called_as_it_asks():
    assert called("rmsnorm", lambda a: 0) == (["x"], {})
    assert called("rmsnorm", lambda a, epsilon=1e-5: 0) == (["x"], {"epsilon": 1e-5})
    assert called("rmsnorm(eps=0.1)", lambda a, g, eps=1e-5, block=64: 0) == (["x", "w"], {"eps": 0.1})
    assert called("layernorm", lambda a, eps, gain, bias: 0) == (
        ["x"],
        {"gain": "w", "bias": "b", "eps": 1e-5},
    )
    assert called("softmax", lambda a, dim=None: 0) == (["x"], {"dim": -1})
    assert called("attention", lambda q, k, v, scale=True: 0) == (["q", "k", "v"], {})


@pytest.mark.parametrize(
    ("kernel", "message"), [(lambda a: 0, "no parameter for 'b'"), (lambda a, b, c: 0, "'c'")]
)
def test_a_kernel_that_cannot_take_the_op_is_told_at_once(kernel, message):
    with pytest.raises(gpuemu.UsageError, match=message):
        called("matmul", kernel)


@pytest.mark.parametrize(
    ("spelling", "message"),
    [
        ("sofmax", "did you mean 'softmax'"),
        ("rmsnorm(esp=1)", "did you mean 'eps'"),
        ("rmsnorm(eps=big)", "must be of type float"),
        ("rmsnorm(1e-5)", "name=value"),
    ],
)
def test_mistyped_ops(spelling, message):
    with pytest.raises(gpuemu.UsageError, match=message):
        resolve_op(spelling)


def test_check_takes_nested_lists_and_usual_synonyms():
    inputs = {"x": [[1.0, 2.0], [3.0, 5.0]], "dim": 0}
    assert gpuemu.check("cumsum", inputs, [[1.0, 2.0], [4.0, 7.0]]).ok
    assert gpuemu.check("cumsum", inputs, [[1.0, 3.0], [3.0, 8.0]]).kind == "mismatch"


def test_a_weight_goes_only_where_a_weight_is_meant():
    assert called("rmsnorm", lambda x, residual=None, weight=None: 0) == (["x"], {"weight": "w"})
    assert called("rmsnorm", lambda x, out=None: 0) == (["x"], {})
    assert called("layernorm", lambda x, w, out_dtype=None: 0) == (["x", "w"], {})
    assert called("layernorm", lambda x, bias, weight: 0) == (["x", "b"], {"weight": "w"})
    assert called("layernorm", lambda a, p, q: 0) == (["x", "w", "b"], {})
