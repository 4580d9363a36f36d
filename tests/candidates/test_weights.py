"""A candidate's weights, buffers, gradients and modes."""

import pytest

from tests.candidates.files import candidate, problem

LINEAR = problem("self.fc(x)", init="self.fc = nn.Linear(width, width)", width=64)
NORM = problem("self.ln(x)", init="self.ln = nn.LayerNorm(width)", width=64)
TWO_NORMS = problem(
    "self.b(self.a(x).relu())", init="self.a, self.b = nn.RMSNorm(width), nn.RMSNorm(width)", width=64
)
BATCH_NORM = problem("self.bn(x)", init="self.bn = nn.BatchNorm1d(width)", width=64)
DROPOUT = problem("self.drop(2 * x)", init="self.drop = nn.Dropout(0.3)")
BN = "self.bn = nn.BatchNorm1d(width)"
SECOND_FIRST = "self.second, self.first = nn.Parameter(torch.ones(width)), nn.Parameter(torch.ones(width))"


def batch_norm(training="self.training", momentum=0.1, stats="b.running_mean, b.running_var"):
    return candidate(
        f"b = self.bn\nreturn each(F.batch_norm(x, {stats}, b.weight, b.bias, {training}, {momentum}))", BN
    )


def linear(init, weight="self.w", bias="self.b"):
    return candidate(f"return each(x @ {weight} + {bias})", init)


CASES = {
    "the same names": (
        LINEAR,
        candidate("return each(self.fc(x))", "self.fc = nn.Linear(width, width)"),
        "correct",
        None,
    ),
    "other names": (
        LINEAR,
        candidate("return each(self.g(x))", "self.g = nn.Linear(width, width)"),
        "correct",
        None,
    ),
    "a transposed copy": (
        LINEAR,
        linear(
            "fc = nn.Linear(width, width)\nself.w, self.b = nn.Parameter(fc.weight.t().contiguous()), fc.bias"
        ),
        "correct",
        None,
    ),
    "a packed buffer": (
        LINEAR,
        linear(
            "self.fc = nn.Linear(width, width)\nself.register_buffer('w', 2 * self.fc.weight.t())",
            "self.w / 2",
            "self.fc.bias",
        ),
        "correct",
        None,
    ),
    "packed at the first call": (
        LINEAR,
        candidate(
            "if self.w is None:\n    self.w = self.fc.weight.t().clone()\nreturn each(x @ self.w + self.fc.bias)",
            "self.fc, self.w = nn.Linear(width, width), None",
        ),
        "correct",
        None,
    ),
    "scaled in place": (
        LINEAR,
        linear(
            "self.fc = nn.Linear(width, width)\nself.fc.weight.data.mul_(4)",
            "self.fc.weight.t() / 4",
            "self.fc.bias",
        ),
        "correct",
        None,
    ),
    "drawn its own way": (
        LINEAR,
        linear(
            "self.b, self.w = nn.Parameter(torch.randn(width)), nn.Parameter(torch.randn(width, width))",
            "self.w.t()",
        ),
        "correct",
        None,
    ),
    "forgets to transpose": (
        LINEAR,
        linear("self.fc = nn.Linear(width, width)", "self.fc.weight", "self.fc.bias"),
        "wrong",
        "mismatch",
    ),
    "ignores its weight": (
        NORM,
        candidate("return each(F.layer_norm(x, x.shape[1:]))", "self.ln = nn.LayerNorm(width)"),
        "fragile",
        "weights",
    ),
    "has no weight": (NORM, candidate("return each(F.layer_norm(x, x.shape[1:]))"), "fragile", "weights"),
    "wants them on the GPU": (
        NORM,
        candidate("assert self.ln.weight.is_cuda\nreturn each(self.ln(x))", "self.ln = nn.LayerNorm(width)"),
        "correct",
        None,
    ),
    "alike, in the other order": (
        TWO_NORMS,
        candidate(
            "n = x.shape[1:]\nreturn each(F.rms_norm(F.rms_norm(x, n, self.first).relu(), n, self.second))",
            SECOND_FIRST,
        ),
        "correct",
        None,
    ),
    "alike, and one unused": (
        TWO_NORMS,
        candidate(
            "n = x.shape[1:]\nreturn each(F.rms_norm(F.rms_norm(x, n, self.first).relu(), n))", SECOND_FIRST
        ),
        "fragile",
        "weights",
    ),
    "has no weight, but a scratch buffer": (
        NORM,
        candidate(
            "return each(F.layer_norm(x, x.shape[1:]))", "self.register_buffer('eps', torch.tensor(1e-5))"
        ),
        "fragile",
        "weights",
    ),
    "a wrong mask of the same name": (
        problem("x * self.mask", init="self.register_buffer('mask', (torch.arange(width) % 2).float())"),
        candidate(
            "return each(x * self.mask)", "self.register_buffer('mask', (torch.arange(width) % 3).float())"
        ),
        "wrong",
        "mismatch",
    ),
    "starts from another constant": (
        problem("x * self.w", init="self.w = nn.Parameter(torch.ones(width))"),
        candidate("return each(x * self.w)", "self.w = nn.Parameter(torch.full((width,), 2.0))"),
        "wrong",
        "mismatch",
    ),
    "counts its calls": (
        problem("x * self.n.add_(1)", init="self.register_buffer('n', torch.tensor(1))"),
        candidate("return each(x * self.n.add_(1))", "self.register_buffer('n', torch.tensor(1))"),
        "correct",
        None,
    ),
    "batch norm": (BATCH_NORM, batch_norm(), "correct", None),
    "swaps the momentum": (BATCH_NORM, batch_norm(momentum=0.9), "wrong", "buffer"),
    "never updates": (
        BATCH_NORM,
        batch_norm(stats="*[each.clone() for each in (b.running_mean, b.running_var)]"),
        "wrong",
        "buffer",
    ),
    "always trains": (BATCH_NORM, batch_norm(training=True), "fragile", "mode"),
    "never trains": (BATCH_NORM, batch_norm(training=False), "wrong", "mismatch"),
    "torch's dropout": (
        DROPOUT,
        candidate("return F.dropout(each(x), 0.3, self.training)", value="2 * v"),
        "correct",
        None,
    ),
    "dropout of its own": (
        DROPOUT,
        candidate(
            "y = each(x)\nreturn y * (torch.rand_like(y) > 0.3) / 0.7 if self.training else y", value="2 * v"
        ),
        "correct",
        None,
    ),
    "a fixed mask in every mode": (
        DROPOUT,
        candidate(
            "keep = torch.arange(x.shape[1], device=x.device) % 10 >= 10 * self.drop_rate\n"
            "return each(x) * keep / (1 - self.drop_rate)",
            "self.drop_rate = 0.3",
            value="2 * v",
        ),
        "fragile",
        "mode",
    ),
    "dropout at another rate": (
        DROPOUT,
        candidate("return F.dropout(each(x), 0.6, self.training)", value="2 * v"),
        "fragile",
        "dropout",
    ),
    "dropout that does not rescale": (
        DROPOUT,
        candidate(
            "y = each(x)\nreturn y * (torch.rand_like(y) > 0.3) if self.training else y", value="2 * v"
        ),
        "fragile",
        "mode",
    ),
    "no dropout": (DROPOUT, candidate("return each(x)", value="2 * v"), "fragile", "dropout"),
    "dropout, and wrong": (
        DROPOUT,
        candidate("return F.dropout(each(x), 0.3, self.training)", value="3 * v"),
        "wrong",
        "mismatch",
    ),
    "dropout in evaluation too": (
        DROPOUT,
        candidate("return F.dropout(each(x), 0.3)", value="2 * v"),
        "fragile",
        "mode",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_verdict(judged, name):
    source, answer, verdict, cause = CASES[name]
    report = judged(source, answer)
    assert (report.verdict, report.cause) == (verdict, cause), report


def test_doubtful_matches_are_stated(judged):
    assert "ambiguous" in " ".join(judged(*CASES["alike, in the other order"][:2]).feedback)
    assert "constructor draws others" in " ".join(judged(*CASES["drawn its own way"][:2]).feedback)


@pytest.mark.parametrize(
    ("weight", "verdict"), [("self.fc.weight", "correct"), ("self.fc.weight.detach()", "wrong")]
)
def test_gradients_of_weights(judged, weight, verdict):
    top = """
    class Copy(torch.autograd.Function):
        forward = backward = staticmethod(lambda context, x: each(x))
    """
    answer = candidate(
        f"return Copy.apply(F.linear(x, {weight}, self.fc.bias))",
        "self.fc = nn.Linear(width, width)",
        top=top,
    )
    report = judged(LINEAR, answer, grad=True)
    assert report.verdict == verdict and (verdict == "correct" or "fc.weight" in report.reason), report
