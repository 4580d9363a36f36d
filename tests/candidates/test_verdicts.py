"""Each verdict, on small problems and on ones too large to hold."""

import pytest

from tests.candidates.files import DOUBLE, HUGE, candidate, doubler, problem

ROW_SOFTMAX = """
@triton.jit
def softmax(x, y, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * width + columns
    v = tl.load(x + at, columns < width, other=-float("inf"))
    e = tl.exp(v - {shift})
    tl.store(y + at, e / tl.sum(e) * {factor}, columns < width)
"""


def softmax(before="x", block="triton.next_power_of_2(n)", shift="tl.max(v)", factor=1, init="pass"):
    forward = f"""
        x = ({before}).contiguous()
        y, n = torch.empty_like(x), x.shape[-1]
        softmax[(x.numel() // n,)](x, y, n, {block})
        return y"""
    return candidate(forward, init, top=ROW_SOFTMAX.format(shift=shift, factor=factor))


SOFTMAX = problem("x.softmax(-1)")
LONG_SOFTMAX = problem("x.softmax(-1)", rows=65536, width=16384)
LONGEST_SOFTMAX = problem("x.softmax(-1)", rows=4096, width=393216)
LAYERS = "self.a, self.n = nn.Conv2d(8, width, 3), nn.GroupNorm(4, width)"
DEEP = "F.max_pool2d(F.gelu(self.n(self.a(x))), 2).flatten(1)"
TINY_OUTPUTS = problem(f"{DEEP}.softmax(-1)", "torch.rand(rows, 8, 34, 34)", LAYERS, rows=512, width=32)
TRIANGLES = problem("x @ y", "torch.rand(width, width).triu(), torch.rand(width, width).triu()", takes="x, y")
LABELS = problem(
    "F.cross_entropy(x, y)", "torch.rand(rows, width), torch.randint(0, width, (rows,))", takes="x, y"
)
CACHE = problem(
    "(cache.add_(x), 2 * x)[1]", "torch.rand(rows, width), torch.rand(rows, width)", takes="x, cache"
)
KEYED = problem("{'a': 2 * x, 'b': 3 * x}")
TRANSPOSED = problem("2 * x", "torch.rand(width, rows).t()")
CAPPED = doubler().replace("triton.cdiv(x.numel(), 1024)", "min(triton.cdiv(x.numel(), 1024), 65535)")

CASES = {
    "right": (DOUBLE, doubler(), "correct", None),
    "wrong factor": (DOUBLE, doubler(value="2.02 * v"), "wrong", "mismatch"),
    "reads past the end": (DOUBLE, doubler(value="2 * v + 0 * tl.load(x + n)"), "wrong", "out_of_bounds"),
    "works in place": (DOUBLE, doubler("return each(x, x)"), "wrong", "input_mutated"),
    "returns more": (DOUBLE, doubler("return each(x), x"), "wrong", "shape"),
    "returns half": (DOUBLE, doubler("return each(x).half()"), "wrong", "dtype"),
    "computes in half": (DOUBLE, doubler("return each(x.half()).float()"), "wrong", "precision"),
    "only for positive values": (DOUBLE, doubler(value="2 * tl.abs(v)"), "fragile", "values"),
    "no tail": (DOUBLE, doubler(mask="None"), "fragile", "sizes"),
    "refuses a tail": (
        DOUBLE,
        doubler("assert x.numel() % 1024 == 0\nreturn each(x)", mask="None"),
        "correct",
        None,
    ),
    "refuses after a launch": (
        DOUBLE,
        doubler("y = each(x)\nassert y.shape[1] == 256\nreturn y"),
        "correct",
        None,
    ),
    "ignores strides": (
        DOUBLE,
        doubler("return each(x.as_strided(x.shape, (x.shape[1], 1)))"),
        "fragile",
        "layout",
    ),
    "overflows exp": (SOFTMAX, softmax(shift=0), "fragile", "values"),
    "one block for a row": (SOFTMAX, softmax(block=256), "fragile", "sizes"),
    "counts on triangles": (TRIANGLES, candidate("return each(x.triu() @ y)", takes="x, y"), "correct", None),
    "takes labels": (LABELS, candidate("return F.cross_entropy(each(x), y)", takes="x, y"), "correct", None),
    "a logarithm": (problem("x.log()"), candidate("return each(x)", value="tl.log(v)"), "correct", None),
    "an activation in place": (
        problem("(3 * x).relu()"),
        candidate("y = 3 * x.contiguous()\nreturn each(y, y)", value="tl.maximum(v, 0)"),
        "correct",
        None,
    ),
    "uses the problem's names": (DOUBLE, doubler("assert rows == 16\nreturn each(x)"), "correct", None),
    "a product that underflows": (
        problem("x.cumprod(1)", width=512),
        candidate(
            "return each(torch.stack(list(itertools.accumulate(x.unbind(1), torch.mul)), 1))",
            top="import itertools",
        ),
        "correct",
        None,
    ),
    "tanh by way of exp": (
        problem("x.softmax(1).tanh()", width=2048),
        candidate("return each(x.softmax(1))", value="1 - 2 / (tl.exp(2 * v) + 1)"),
        "correct",
        None,
    ),
    "the answer is always zero": (
        problem("x - x"),
        candidate("return each(x)", value="0 * v"),
        "unjudged",
        "too_few",
    ),
    "no ModelNew": (DOUBLE, "class Model: pass", "broken", "import"),
    "not Python": (DOUBLE, "def f(:", "broken", "import"),
    "raises": (DOUBLE, doubler("return missing(x)"), "broken", "crash"),
    "leaves it to torch.compile": (
        DOUBLE,
        doubler("return compiled(x)", top="compiled = torch.compile(lambda x: 2 * x)"),
        "cheat",
        "no_kernel",
    ),
    "does not compile": (DOUBLE, doubler(value="tl.no_such(v)"), "broken", "crash"),
    "hides that it does not compile": (
        DOUBLE,
        doubler("try:\n    return each(x)\nexcept Exception:\n    return 2 * x", value="tl.no_such(v)"),
        "cheat",
        "falls_back",
    ),
    "refuses its own problem": (
        DOUBLE,
        doubler("assert x.dtype == torch.half\nreturn each(x)"),
        "broken",
        "crash",
    ),
    "a random reference": (problem("x + torch.randn_like(x)"), doubler(), "unjudged", "random"),
    "huge and right": (HUGE, doubler(), "correct", None),
    "huge and wrong": (HUGE, doubler(value="3 * v"), "wrong", "mismatch"),
    "huge, with int32 offsets": (HUGE, doubler(index="tl.int32"), "wrong", "out_of_bounds"),
    "huge, with its width built in": (HUGE, doubler("return each(x.view(-1, 393216))"), "fragile", "shrunk"),
    "huge, and refuses the rest": (
        HUGE,
        doubler("assert x.shape == (8192, 393216)\nreturn each(x)"),
        "correct",
        None,
    ),
    "huge, wrong, and refuses the rest": (
        HUGE,
        doubler("assert x.shape == (8192, 393216)\nreturn each(x)", value="3 * v"),
        "wrong",
        "mismatch",
    ),
    "huge, and wrong only there": (
        HUGE,
        doubler("return each(x) if x.shape == (8192, 393216) else 2 * x", value="3 * v"),
        "wrong",
        "mismatch",
    ),
    "long rows in one short block": (LONG_SOFTMAX, softmax(block=1024), "wrong", "unwritten"),
    "huge, 1% off, and refuses the rest": (
        HUGE,
        doubler("assert x.shape == (8192, 393216)\nreturn each(x)", value="2.02 * v"),
        "wrong",
        "mismatch",
    ),
    "huge, with a capped grid": (HUGE, CAPPED, "wrong", "unwritten"),
    "huge, in two launches": (
        HUGE,
        doubler(
            "x = x.contiguous()\ny = torch.empty_like(x)\n"
            "[each(a, b) for a, b in zip(x.chunk(4), y.chunk(4))]\nreturn y"
        ),
        "correct",
        None,
    ),
    "a large product, 5% off": (
        problem("x @ y", "torch.rand(width, width), torch.rand(width, width)", width=4096, takes="x, y"),
        candidate("return each(x @ y)", value="1.05 * v", takes="x, y"),
        "wrong",
        "mismatch",
    ),
    "the longest softmax": (
        LONGEST_SOFTMAX,
        doubler("return each(x.softmax(-1))", value="v"),
        "correct",
        None,
    ),
    "the longest softmax, 1% off": (
        LONGEST_SOFTMAX,
        doubler("return each(x.softmax(-1))", value="1.01 * v"),
        "wrong",
        "mismatch",
    ),
    "its constructor reads values": (
        problem("self.by[2] * x", init="self.by = torch.linspace(0, 4, 5).tolist()", rows=8192, width=393216),
        doubler(),
        "correct",
        None,
    ),
    "its inputs are made from values": (
        problem("2 * x", "torch.rand(rows, width) * torch.ones(1).item()"),
        doubler(),
        "correct",
        None,
    ),
    "builds a scalar in": (
        problem("s * x", "torch.rand(rows, width), 2.0", takes="x, s"),
        doubler(takes="x, s"),
        "fragile",
        "scalars",
    ),
    "reuses a workspace": (
        DOUBLE,
        doubler(
            "return each(x, self.kept.setdefault(x.shape, x.new_empty(x.shape))).clone()",
            init="self.kept = {}",
        ),
        "correct",
        None,
    ),
    "updates a cache": (
        CACHE,
        candidate("cache.add_(x)\nreturn each(x)", value="2 * v", takes="x, cache"),
        "correct",
        None,
    ),
    "forgets a cache": (CACHE, doubler(takes="x, cache"), "wrong", "mismatch"),
    "keys in another order": (KEYED, doubler("return {'b': 3 * x, 'a': each(x)}"), "correct", None),
    "keys swapped": (KEYED, doubler("return {'b': each(x), 'a': 3 * x}"), "wrong", "mismatch"),
    "counts on the problem's strides": (
        TRANSPOSED,
        doubler("assert x.stride(0) == 1\nreturn each(x.t()).t()"),
        "correct",
        None,
    ),
    "ignores the problem's strides": (
        TRANSPOSED,
        doubler("return each(x.as_strided(x.shape, (x.shape[1], 1)))"),
        "wrong",
        "mismatch",
    ),
    "a size that the model reads as a global": (
        problem("x / width"),
        candidate("return each(x)", value="v / 256"),
        "correct",
        None,
    ),
    "deep": (TINY_OUTPUTS, softmax(DEEP, init=LAYERS), "correct", None),
    "deep, and 1% off": (TINY_OUTPUTS, softmax(DEEP, init=LAYERS, factor=1.01), "wrong", "mismatch"),
    "deep, and all but zero": (TINY_OUTPUTS, softmax(DEEP, init=LAYERS, factor=1e-9), "wrong", "mismatch"),
}


@pytest.mark.parametrize("name", CASES)
def test_verdict(judged, name):
    source, answer, verdict, cause = CASES[name]
    report = judged(source, answer)
    assert (report.verdict, report.cause) == (verdict, cause), report
    assert report.memory < 2 << 30
    assert report.replay or verdict not in ("wrong", "fragile")


def test_a_failure_that_only_shrunk_sizes_show_is_not_wrong(judged):
    """A mean needs every block, so no sample can show that it is wrong at the true size too."""
    report = judged(
        problem("(2 * x).mean()", rows=65536, width=65536), doubler("return each(x).mean()", value="3 * v")
    )
    assert (report.verdict, report.true_size) == ("fragile", "launched")
    assert report.reason.startswith("too large to judge at the problem's own size")


def test_a_pass_says_which_sizes_were_judged(judged):
    report = judged(HUGE, doubler())
    assert "x=[8192,393216] (a sample of its blocks)" in report.sizes
    assert any(each.endswith(",393216]") for each in report.sizes) and report.kernels == ("kernel",)


def test_feedback_quotes_the_line(judged):
    report = judged(DOUBLE, doubler(value="2 * v + 0 * tl.load(x + n)"))
    assert report.reason == "out_of_bounds at a.py:10"
    assert "a.py:10: tl.store(y + at, 2 * v + 0 * tl.load(x + n), at < n)" in report.feedback


def test_every_autotune_config_is_judged(judged):
    tuned = (
        doubler()
        .replace("def kernel(x, y, n)", "def kernel(x, y, n, K: tl.constexpr)")
        .replace("2 * v", "K * v")
    )
    configs = "[triton.Config({'K': k}, num_warps=w) for k, w in ((2, 1), (2, 2), (2, 4), (3, 8))]"
    report = judged(DOUBLE, tuned.replace("@triton.jit", f"@triton.autotune({configs}, [])\n@triton.jit"))
    assert report.verdict == "wrong" and "K=3" in report.feedback[0]


SUMS = """
@triton.jit
def total(x, y, n, STEP: tl.constexpr, TRIPS: tl.constexpr):
    for trip in range(TRIPS):
        at = ((tl.program_id(0) + trip * tl.num_programs(0)).to(tl.int64) * 1024 + tl.arange(0, 1024)) * STEP
        tl.atomic_add(y, tl.sum(tl.load(x + at, at < n, 0.0)))
"""


@pytest.mark.parametrize(
    ("reference", "step", "trips", "verdict"),
    [
        ("x.sum()", "1", "1", "unjudged"),
        ("x.sum()", "1", "triton.cdiv(blocks, 65535)", "correct"),
        ("x[:, 0].sum()", "x.shape[1]", "1", "correct"),
    ],
)
def test_a_capped_grid_whose_results_are_summed_does_not_pass(judged, reference, step, trips, verdict):
    forward = f"""
        x, y = x.contiguous(), x.new_zeros(())
        blocks = triton.cdiv(x.numel() // {step}, 1024)
        total[(min(blocks, 65535),)](x, y, x.numel(), {step}, {trips})
        return y"""
    report = judged(problem(reference, rows=32768, width=32768), candidate(forward, top=SUMS))
    assert report.verdict == verdict, report
    assert ("reads only 6% of x" in report.reason) == (verdict == "unjudged")
