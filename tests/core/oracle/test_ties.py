"""A tie may go either way where the reference does not say which, and only there."""

import numpy as np
import pytest
import torch

import gpuemu
from gpuemu_core.adapters import adapter_for
from gpuemu_core.model.observation import Observation
from gpuemu_core.ops import resolve_op
from gpuemu_core.oracle.judge import judge

X = np.random.default_rng(0).integers(-3, 4, (6, 200)).astype(np.float32)
X[:, :3] = [9, 8, 7]  # no tie among the first three
SIGNATURE = "x[B, N] -> [B, 5]: int64"
REFERENCES = {
    "topk": (torch.from_numpy, lambda x: x.topk(5).indices),
    "sort": (torch.from_numpy, lambda x: x.sort(descending=True).indices[:, :5]),
    "argsort": (torch.from_numpy, lambda x: (-x).argsort(-1)[:, :5]),
    "numpy": (np.asarray, lambda x: np.argsort(-x, axis=-1)[:, :5]),
}


def first_on_ties(x=X):
    return np.argsort(-x, kind="stable")[:, :5].copy()


def last_on_ties(x=X):
    return x.shape[1] - 1 - first_on_ties(x[:, ::-1])


def check(name, indices, x=X):
    array, reference = REFERENCES[name]
    return gpuemu.check(gpuemu.Op(SIGNATURE, reference), array(x), array(indices))


@pytest.mark.parametrize("name", REFERENCES)
def test_any_tie_break_passes_and_the_rest_is_still_judged(name):
    for indices in (first_on_ties(), last_on_ties()):
        assert check(name, indices).ok
        assert check(name, indices[:, [1, 0, 2, 3, 4]]).kind == "mismatch"
    assert check(name, last_on_ties()).judged == 6 * 3


@pytest.mark.parametrize("wrong", ["twice", -1, 200])
def test_an_index_that_no_tie_break_gives_fails(wrong):
    indices = last_on_ties()
    indices[:, 4] = indices[:, 3] if wrong == "twice" else wrong
    assert check("topk", indices).kind == "mismatch"


def test_nothing_but_ties_is_no_pass():
    x = np.ones_like(X)
    assert check("topk", last_on_ties(x), x).status == "inconclusive"


@pytest.mark.parametrize(
    ("array", "reference"),
    [
        (torch.from_numpy, lambda x: x.sort(descending=True, stable=True).indices[:, :5]),
        (np.asarray, lambda x: np.argsort(-x, kind="stable")[:, :5]),
    ],
)
def test_a_stable_reference_fixes_the_order(array, reference):
    op = gpuemu.Op(SIGNATURE, reference)
    assert gpuemu.check(op, array(X), array(first_on_ties())).ok
    assert gpuemu.check(op, array(X), array(last_on_ties())).kind == "mismatch"


def test_values_gathered_by_tied_integers():
    op = gpuemu.Op("keys[N]: int64, x[N] -> [N]", lambda keys, x: x[keys.argsort()])
    keys, x = torch.tensor([*range(50, 0, -1), *[99] * 50]), torch.linspace(1, 2, 100)
    order = 99 - keys.flip(0).argsort(stable=True)
    assert gpuemu.check(op, (keys, x), x[order]).ok
    assert gpuemu.check(op, (keys, x), x).kind == "mismatch"


@pytest.mark.parametrize("name", ["topk", "numpy"])
def test_scores_that_underflow_are_tied(name):
    array, top = REFERENCES[name]
    x = X - 200 - np.linspace(0, 0.5, 200, dtype=np.float32)
    x[:, :3] = X[:, :3]
    op = gpuemu.Op(SIGNATURE, lambda x: top(2.718**x))
    assert gpuemu.check(op, array(x), array(last_on_ties(np.exp(x)))).ok


def _in_jax(x, k):
    import jax.numpy as jnp

    return jnp.argsort(-x, stable=False)[:, :k]


# For each framework: the indices of the k largest, and a gather.
TOP = {
    "numpy": (lambda x, k: np.argsort(-x, -1)[:, :k], lambda y, at: np.take_along_axis(y, at, -1)),
    "torch": (lambda x, k: x.topk(k).indices, lambda y, at: y.gather(1, at)),
    "jax": (_in_jax, lambda y, at: y[np.arange(len(y))[:, None], at]),
}
GARBAGE = [np.nan, np.inf, -np.inf, 1e30]


def tied_rows(count, rows=3, keys=np.float32):
    """Keys in which 9 and 8 lead and `count` tie behind them, distinct payloads, and a valid choice of four."""
    x = np.tile(np.array([9, 8, *[5] * count, 1, 0], keys), (rows, 1))
    y = (np.arange(x.size).reshape(x.shape) + 1).astype(np.float32)
    rng = np.random.default_rng(count)
    return x, y, np.array([[0, 1, *(2 + rng.permutation(count)[:2])] for _ in range(rows)])


def status(signature, reference, inputs, output, framework="numpy"):
    return gpuemu.check(gpuemu.Op(signature, reference), inputs, output, framework=framework).status


def changed(values, at, value):
    values = values.copy()
    values[at] = value
    return values


@pytest.mark.parametrize("keys", [np.float32, np.int32])
@pytest.mark.parametrize("count", [3, 3000])
@pytest.mark.parametrize("framework", TOP)
def test_a_gathered_slot_holds_a_tied_candidate_and_nothing_else(framework, count, keys):
    (top, gather), (x, y, chosen) = TOP[framework], tied_rows(count, keys=keys)
    signature = f"x[B, N]: {x.dtype.name}, y[B, N] -> [B, 4]"

    def judged(output):
        return status(signature, lambda x, y: gather(y, top(x, 4)), (x, y), output, framework)

    right = np.take_along_axis(y, chosen, -1)
    assert judged(right) == "pass"
    between, untied, twice, next_row = y[0, 2] + 0.5, y[0, -2], right[0, 2], right[1, 3]
    for wrong in [*GARBAGE, between, untied, twice, next_row][:: 1 if framework == "numpy" else 4]:
        assert judged(changed(right, (0, 3), wrong)) == "fail", wrong


@pytest.mark.parametrize("count", [3, 3000])
@pytest.mark.parametrize("framework", TOP)
def test_a_tied_index_is_one_of_the_tied(framework, count):
    x, _, chosen = tied_rows(count)

    def judged(output):
        return status("x[B, N] -> [B, 4]: int64", lambda x: TOP[framework][0](2 * x, 4), x, output, framework)

    assert judged(chosen) == "pass"
    for wrong in (count + 2, 0, chosen[1, 2], -1, 2**40):
        assert judged(changed(chosen, (1, 3), wrong)) == "fail", wrong


def test_the_one_different_payload_among_thousands_may_be_chosen():
    x, y, _ = tied_rows(3000, rows=1)
    y = changed(np.ones_like(y), (0, 1234), 7)
    top, gather = TOP["numpy"]
    op = ("x[B, N], y[B, N] -> [B, 4]", lambda x, y: gather(y, top(x, 4)))
    assert status(*op, (x, y), np.float32([[1, 1, 1, 7]])) == "pass"
    assert status(*op, (x, y), np.float32([[1, 1, 1, 6]])) == "fail"


@pytest.mark.parametrize("count", [3, 3000])
def test_a_mask_may_keep_any_tied_element(count):
    x, _, chosen = tied_rows(count)

    def masked(x, at):
        kept = np.full_like(x, -1e9)
        np.put_along_axis(kept, at, np.take_along_axis(x, at, -1), -1)
        return kept

    op, right = ("x[B, N] -> [B, N]", lambda x: masked(x, TOP["numpy"][0](x, 4))), masked(x, chosen)
    assert status(*op, x, right) == "pass"
    assert status(*op, x, changed(right, (0, chosen[0, 3]), np.nan)) == "fail"
    assert status(*op, x, changed(right, (0, chosen[0, 3]), 3)) != "pass"


@pytest.mark.parametrize(
    ("count", "valid", "between"), [(4, "pass", "fail"), (300, "inconclusive", "inconclusive")]
)
def test_a_sum_over_the_chosen_is_judged_as_far_as_its_ties_can_be_tried(count, valid, between):
    (top, gather), (x, y, chosen) = TOP["numpy"], tied_rows(count, keys=np.int32)
    y = np.random.default_rng(0).normal(size=y.shape).astype(np.float32) ** 3
    op = ("x[B, N]: int32, y[B, N] -> [B]", lambda x, y: gather(y, top(x, 4)).sum(-1))
    x[2, chosen[2]] += 1  # One row has no tie.
    right, off = gather(y, chosen).sum(-1), np.float32([0.01, 0, 0])
    assert status(*op, (x, y), right) == valid
    assert status(*op, (x, y), right + off) == between
    assert {status(*op, (x, y), changed(right, 0, wrong)) for wrong in GARBAGE} == {"fail"}


def test_returned_indices_show_the_tie_break_behind_a_sum():
    (top, gather), (x, y, chosen) = TOP["numpy"], tied_rows(3000)
    op = ("x[B, N], y[B, N] -> [B], [B, 4]: int64", lambda x, y: (gather(y, at := top(x, 4)).sum(-1), at))
    assert status(*op, (x, y), (gather(y, chosen).sum(-1), chosen)) == "pass"


@pytest.mark.parametrize("rival", [5, np.nextafter(np.float32(5), 0)], ids=["tie", "near tie"])
def test_an_argmax_gives_one_of_its_rivals_and_nothing_between_them(rival):
    x = np.float32([[1, 5, 0, 0, 0, rival], [0, 7, 0, 0, 0, 0]])
    y = np.float32([[10, 20, 30, 40, 50, 60], [1, 2, 3, 4, 5, 6]])
    index = ("x[B, N] -> [B]: int64", lambda x: (x * 3).argmax(-1), x)
    value = ("x[B, N], y[B, N] -> [B]", lambda x, y: y[np.arange(2), (x * 3).argmax(-1)], (x, y))
    for at, expected in enumerate(["fail", "pass", "fail", "fail", "fail", "pass"]):
        assert status(*index, np.array([at, 1])) == expected, at
        assert status(*value, np.float32([y[0, at], 2])) == expected, at
    assert status(*value, np.float32([41, 2])) == "fail"


def test_a_step_may_fall_either_way_but_no_further():
    x = np.float32([0.5, 1.5, 3 + 2e-7])
    for dtype in ("float32", "int32"):
        op = (f"x[N] -> [N]: {dtype}", lambda x: np.floor(x * 1.0), x)
        found = [status(*op, np.array([0, 1, last], dtype)) for last in (2, 3, 4)]
        assert found == ["pass", "pass", "fail"]


def test_a_slope_that_is_steeper_than_rounding_may_end_half_way():
    x = np.float32([[1e10, 1e10 + 1024], [0, 1]] * 2)
    right = np.float32([[0.5, 0.5], [0.26894143, 0.7310586]] * 2)
    assert gpuemu.check("softmax", x, right).ok


def gradient_status(op, x, gradient, upstream, outputs, **scalars):
    seen = Observation(outputs, upstream, {"x": gradient})
    return judge(op, {"x": x, **scalars}, seen, adapter_for("torch")).status


def test_a_subgradient_lies_between_the_two_sides():
    x, dy = np.float32([-1, 0, 0, 2]), np.float32([1, 1, 50, 1])
    op = gpuemu.Op("x[N] -> [N]", torch.relu)
    for value, expected in [*((v, "pass") for v in (0, 0.5, 1)), *((v, "fail") for v in (-1, 3, *GARBAGE))]:
        assert gradient_status(op, x, np.float32([0, value, 0, 1]), [dy], [x.clip(0)]) == expected, value


@pytest.mark.parametrize("count", [3, 3000])
@pytest.mark.parametrize("built_in", [False, True])
def test_the_gradient_of_a_top_k_follows_any_tie_break(count, built_in):
    x, _, chosen = tied_rows(count, rows=2)
    dy, values, right = np.float32([[1, 2, 3, 4]] * 2), np.take_along_axis(x, chosen, -1), np.zeros_like(x)
    np.put_along_axis(right, chosen, dy, -1)
    op = (
        resolve_op("topk") if built_in else gpuemu.Op("x[B, N] -> [B, 4], [B, 4]: int64", lambda x: x.topk(4))
    )
    scalars = {"k": 4, "axis": -1, "largest": True, "sorted": True} if built_in else {}

    def judged(gradient):
        return gradient_status(op, x, gradient, [dy, None], [values, chosen], **scalars)

    assert judged(right) == "pass"
    for wrong in (np.nan, 1e30):
        assert judged(changed(right, (0, chosen[0, 3]), wrong)) == "fail"
    if count == 3:
        assert judged(changed(right, (0, chosen[0, 3]), -4)) == "fail"
