"""How the samples of a whole process are spent. Time is simulated, except where real checks are the point."""

import random
import threading
from collections import Counter

import numpy as np
import pytest

import gpuemu
from gpuemu_core.live import worker
from gpuemu_core.live.budget import BUDGET
from gpuemu_core.sdk.live import WORKER, LiveSite, Request
from tests.live.support import counts, normal, outcome, right_softmax


class Server:
    def __init__(self):
        self.now, self.spent, self.checked = 0.0, 0.0, []

    def site(self, name, kind="known layer"):
        site = LiveSite(np.copy, Request(name=name, kind=kind))
        site.sampler._random.seed(name)
        site.sampler.insist(False)  # draws its next sample anew
        return site

    def call(self, site, shape, cost):
        sampler, key = site.sampler, ((shape, (shape[-1], 1), "float32"),)
        if next(sampler.counter) < sampler.due_at and key in sampler.seen:
            return
        if choice := sampler.decide(key):
            sampler.note_cost(cost, cost)
            sampler.settle(choice, cost, cost, is_judged=True)
            self.spent += cost
            self.checked.append((site.name, shape, choice.reason))


def use_up_the_advance():
    for _ in range(100):
        BUDGET.repay(0.0, 0.1)


@pytest.fixture
def server(monkeypatch):
    server = Server()
    clock = type("Clock", (), {"monotonic": lambda: server.now, "thread_time": lambda: 0.0})
    monkeypatch.setattr("gpuemu_core.live.sampler.time", clock)
    monkeypatch.setattr("gpuemu_core.live.budget.time", clock)
    BUDGET.reset()
    return server


def test_a_fault_at_twelve_lengths_in_a_thousand_is_found():
    @gpuemu.validate("softmax")
    def softmax(x):
        weights, length = np.exp(x - x.max(-1, keepdims=True)), x.shape[1]
        is_wrong = length > 256 and length % 64 == 33
        return weights / (weights[:, :-1] if is_wrong else weights).sum(-1, keepdims=True)

    for length in range(20, 1020):
        x = normal(9, length)
        for _ in range(30):
            softmax(x)
    assert counts().failed > 0


@pytest.mark.parametrize("kind", [None, "Triton kernel"])
@pytest.mark.parametrize("axis", [0, 1])
def test_growing_lengths_leave_room_for_each_remainder_and_tile_count(server, kind, axis):
    site = server.site("kernel", kind)
    for length in range(20, 1020):
        server.call(site, (length, 9) if axis == 0 else (9, length), cost=0.012)
    lengths = [shape[axis] for _, shape, _ in server.checked]
    assert len(lengths) < 500
    assert {n % 64 for n in lengths if n >= 512} == set(range(64))
    assert {-(-n // 16) for n in lengths} == set(range(2, 65))


def test_hundreds_of_sites_share_one_budget_and_none_starves(server):
    norms = [server.site(f"layers.{n}.norm{k}") for n in range(30) for k in range(6)]
    attentions = [server.site(f"layers.{n}.attention") for n in range(30)]
    graph, warm = server.site("graph", "compiled graph"), None
    for step in range(2000):
        server.now += 1.0
        server.call(graph, (1, step + 2), cost=2.0)
        for site in norms:
            server.call(site, (1, 576), cost=0.005)
        for site in attentions:
            server.call(site, (9, step + 2), cost=0.02)
        if step == 0:
            assert Counter(reason for *_, reason in server.checked) == {"first": 211}
        if step == 499:
            warm = server.spent
    assert warm < 3.5 + 500 * 0.005 + 8 + 8 * 2.0  # first calls, the budget, and its two advances
    assert server.spent - warm < 1500 * 0.005 + 2.0 + 211 * 0.02  # and the turns that were paid for before
    assert len({name for name, _, reason in server.checked if reason == "budget"}) == 211
    assert len({name for name, _, reason in server.checked if reason == "new" and "attention" in name}) == 30


def test_once_the_advance_is_spent_samples_still_prefer_what_is_new(server):
    site, draw = server.site("kernel"), random.Random(0)
    use_up_the_advance()
    for _ in range(40_000):
        server.now += 0.002
        server.call(site, (9, 256 if draw.random() < 0.95 else draw.randrange(257, 512)), cost=0.01)
    rare = [shape[1] for _, shape, _ in server.checked if shape[1] != 256]
    assert server.spent < 80 * 0.005 + 0.15
    assert len(set(rare)) > 0.8 * len(server.checked) and len({n % 16 for n in rare}) == 16


def test_a_found_kernel_is_checked_after_a_warm_up_that_proved_nothing():
    use_up_the_advance()
    site = LiveSite(lambda a: a.copy(), Request(reference=lambda a: -a, kind="Triton kernel"))
    kernel = site.checked(site.kernel)
    kernel(np.zeros((2, 4), "float32"))
    assert outcome() == (0, 0, 1, {})
    kernel(normal(3, 5))
    assert outcome() == (0, 1, 1, {})


def test_a_busy_program_has_later_classes_put_off_but_not_lost(monkeypatch):
    monkeypatch.setattr(worker.Worker, "_program_is_idle", lambda self: False)
    monkeypatch.setattr(BUDGET, "may_catch_up", lambda share, estimate: False)
    kernel = gpuemu.validate("softmax")(right_softmax)
    for length in range(5, 15):
        kernel(normal(2, length))
    WORKER.add((reached := threading.Event()).set)
    assert reached.wait(60)
    found = gpuemu.stats()["right_softmax"]
    assert (found.passed, found.pending) == (1, 9)
    assert outcome() == (10, 0, 0, {})


def test_checks_that_were_put_off_take_no_more_than_their_share(server):
    spent = Counter()
    BUDGET.chose(0.0)
    for step in range(60_000):
        server.now += 0.01
        if BUDGET.may_catch_up(0.005, 0.05):
            BUDGET.caught_up(0.05)
            spent[step < 6000] += 0.05
    assert 2 < spent[True] < 2.8 and spent[False] == pytest.approx(540 * 0.005, abs=0.1)


def test_turns_that_were_paid_too_cheaply_do_not_overdraw_the_budget(server):
    sites = [server.site(f"kernel{n}") for n in range(100)]
    for site in sites:
        server.call(site, (4, 4), cost=0.001)
    for _ in range(500):
        server.now += 1.0
        for site in sites:
            server.call(site, (4, 4), cost=0.2)
    assert 2 < server.spent < 0.1 + 500 * 0.005 + 0.6


def test_checks_inside_a_call_are_judged_first_and_at_its_expense(monkeypatch):
    monkeypatch.setattr(worker.Worker, "_program_is_idle", lambda self: False)
    monkeypatch.setattr(BUDGET, "may_catch_up", lambda share, estimate: False)
    order = []

    def site(name):
        return LiveSite(
            right_softmax, Request(reference=lambda x: order.append(name) or x, name=name, kind="layer")
        )

    inner, outer = site("inner"), site("outer")

    def layer(x):
        inner.submit([x], {}, x.copy(), framework="numpy")
        return x.copy()

    kernel = outer.checked(layer)
    kernel(normal(2, 4))
    gpuemu.flush()
    order.clear()
    monkeypatch.setattr(outer.sampler, "_costs", [])
    kernel(normal(2, 4, 3))
    WORKER.add((reached := threading.Event()).set)
    assert reached.wait(60) and order == []
    before = gpuemu.stats()
    assert gpuemu.flush() and list(dict.fromkeys(order)) == ["inner", "outer"]
    assert outer.sampler.cost == pytest.approx(sum(counts(n).seconds - before[n].seconds for n in before))
