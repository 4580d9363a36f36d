"""A call that is judged in parts, as a compiled graph is."""

import numpy as np
import pytest

import gpuemu
from gpuemu_core.model.verdict import Verdict, failed
from gpuemu_core.plugin.live import Form
from gpuemu_core.sdk.live import Declined, Finding, LiveSite, Request, Retry
from tests.live.support import counts, outcome


class Layers:
    def __init__(self, *wrong):
        self.wrong, self.forms, self.scalars = wrong, {"x": Form((2, 3), "float32")}, {}

    def finish(self, result, current):
        pass

    def judge(self):
        fault = Finding(failed("mismatch", "2 of 6 elements are wrong"))
        return Finding(Verdict("pass"), parts=[(name, fault, self) for name in self.wrong])


def graph(name="graph", **options):
    return LiveSite(np.copy, Request(name=name, sample_rate=0, **options))


def call(site, make, key="key"):
    if (attempt := site.sample(key, make)) is not None:
        attempt.finish(None)
    return attempt and attempt.reason


def test_a_failing_part_is_told_under_its_own_name(caplog):
    for name in ("prefill", "decode"):
        call(graph(name), lambda _: Layers("model.layers.17.mlp", "model.norm"))
    assert outcome("prefill") == outcome("decode") == (0, 1, 0, {})
    assert outcome("model.layers.17.mlp") == outcome("model.norm") == (0, 2, 0, {})
    assert [record.kernel for record in caplog.records] == ["model.layers.17.mlp", "model.norm"]
    assert caplog.messages[0].startswith("gpuemu: model.layers.17.mlp is wrong: mismatch")
    assert "stored as 0x" in caplog.messages[0]


def test_raise_mode_names_the_part():
    with pytest.raises(gpuemu.ValidationError, match=r"(?s)^layers.0 is wrong.*and 27 more parts"):
        call(graph(mode="raise"), lambda _: Layers(*(f"layers.{n}" for n in range(30))))


def test_a_sweep_has_every_call_until_it_is_done():
    site = graph()
    site.insist(True)
    assert [call(site, lambda _: Layers()) for _ in range(3)] == ["sweep"] * 3
    site.insist(False)
    assert [call(site, lambda _: Layers(), key) for key in ("key", "other")] == [None, "new"]
    assert outcome() == (4, 0, 0, {})


@pytest.mark.parametrize("error", [Declined(), Retry("queue full")])
def test_a_call_that_a_sweep_cannot_use_is_unsampled(error, caplog):
    def make(attempt):
        raise error

    site = graph()
    site.insist(True)
    assert call(site, make) is None
    assert (outcome(), counts().unsampled, counts().pending, caplog.text) == ((0, 0, 0, {}), 1, 0, "")
