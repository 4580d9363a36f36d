"""What is said of the kernels that are watched, and of those that never got a verdict."""

import logging
import logging.config
import signal

import numpy as np
import pytest

import gpuemu
from gpuemu_core.live import notices
from gpuemu_core.live.names import listed
from gpuemu_core.sdk.live import NOT_YET, LiveSite, Request
from tests.live.support import counts, normal, right_softmax, run_python


def found(name, kind="known layer", **options):
    site = LiveSite(right_softmax, Request(reference=right_softmax, name=name, kind=kind, **options))
    site.start()
    return site


def report(caplog):
    gpuemu.flush()
    notices.CENSUS.reset()
    caplog.clear()
    notices.report_gaps()
    return [message.removeprefix("gpuemu: ") for message in caplog.messages]


def test_what_is_watched_is_said_once_it_has_settled(caplog, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(notices, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    census = notices._Census()

    def at(second, *kinds):
        now[0] = second
        for number, kind in enumerate(kinds):
            found(f"{kind} {second} {number}", kind)
            census.note_found()
        census.tick()

    monkeypatch.setattr(notices, "CENSUS", notices._Census())
    monkeypatch.setattr(notices.CENSUS, "note_found", lambda: None)
    at(0, *["known layer"] * 4, *["Triton kernel"] * 7)
    with monkeypatch.context() as compiling:
        compiling.setattr(notices.frameworks.NUMPY, "is_compiling", lambda: True)
        at(20)
        at(23, *["compiled graph"] * 3)
    at(30)
    at(31, "compiled graph")
    at(50)
    assert caplog.messages == ["gpuemu: watching 3 compiled graphs, 7 Triton kernels and 4 known layers"]
    at(100)
    assert caplog.messages[1:] == [
        "gpuemu: now watching 4 compiled graphs, 7 Triton kernels and 4 known layers"
    ]


def test_the_report_is_short_and_gives_reasons(caplog):
    sites = [found(f"model.layers.{n}.{part}") for n in range(30) for part in ("norm", "attention", "mlp")]
    for site in sites[0::3]:
        site.checked(right_softmax)(normal(2, 4))
    for site in sites[1::3]:
        site.skip("too large")
    graph, jitted = found("graph", "compiled graph"), found("step", "jitted function")
    graph.gaps = lambda: {"layers.1": "random", "layers.2": "random", "head": NOT_YET}
    graph.checked(right_softmax)(normal(2, 4))
    jitted.submit([x := normal(2, 4)], {}, right_softmax(x), framework="numpy", generated=True)
    assert report(caplog) == [
        "never judged (too large): model.layers.0..29.attention",
        "never judged in graph (its turn had not come): head",
        "never judged in graph (random): layers.1..2",
        "passed only on generated inputs: step",
        "never called: model.layers.0..29.mlp",
    ]


def test_nothing_is_reported_where_all_was_judged(caplog):
    gpuemu.validate("softmax")(right_softmax)(normal(2, 4))
    assert report(caplog) == []


def test_a_kernel_that_only_saw_zeros_was_never_judged(caplog):
    gpuemu.validate("relu", name="relu")(lambda x: x * 0)(np.zeros(4, "float32"))
    (line,) = report(caplog)
    assert line.startswith("never judged (inconclusive: ") and line.endswith("): relu")


def test_real_and_generated_inputs_are_counted_apart():
    site, x = found("step"), normal(2, 4)
    for result, generated in [(right_softmax(x), True), (x, True), (right_softmax(x), False)]:
        site.submit([x], {}, result, framework="numpy", generated=generated)
    seen = counts()
    assert (seen.passed, seen.failed, seen.real, seen.generated, seen.generated_failed) == (2, 1, 1, 2, 1)


def test_raise_mode_is_loud_about_what_it_cannot_check(caplog):
    with pytest.warns(RuntimeWarning, match="layers.0.norm goes UNCHECKED.*: too large") as heard:
        for n in range(3):
            found(f"layers.{n}.norm", mode="raise").skip("too large")
    assert len(heard) == 1 and [record.levelname for record in caplog.records] == ["ERROR"]
    graph = found("graph", mode="raise")
    graph.gaps = lambda: {"head": "random", "tail": NOT_YET}
    with pytest.warns(RuntimeWarning, match="in graph, head goes UNCHECKED.*: random"):
        graph.checked(right_softmax)(normal(2, 4))


def test_a_logger_that_the_server_disabled_still_speaks(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("gpuemu"), "disabled", True)
    gpuemu.validate("softmax")(lambda x: x)(normal(2, 4))
    assert counts().failed == 1 and "is wrong" in caplog.text


def test_names_are_folded():
    assert listed(["a.0.x", "a.1.x", "a.5.x", "b", "c.3"]) == "a.{0..1,5}.x, b, c.3"
    assert listed(f"kernel_{n}" for n in range(500)).endswith("kernel_5 and 494 more")


KERNELS = """
    import numpy as np, gpuemu

    @gpuemu.validate("relu")
    def relu(x):
        return np.maximum(x, 0) + 1

    @gpuemu.validate("tanh")
    def unused(x):
        return np.tanh(x)

    def work(_=None):
        relu(np.ones(4, "float32"))
"""
ENDINGS = """
    import multiprocessing, os, signal, threading
    import kernels

    if __name__ == "__main__":
        with multiprocessing.get_context("fork").Pool(2) as pool:  # It ends its workers with SIGTERM.
            pool.apply(kernels.work)
        if (child := os.fork()) == 0:  # As uvicorn does, with kernels that never run in the main thread.
            (thread := threading.Thread(target=kernels.work)).start()
            thread.join()
            signal.raise_signal(signal.SIGTERM)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        kernels.work()
        os.kill(os.getpid(), signal.SIGTERM)
        signal.pause()
"""


def test_a_process_that_is_terminated_has_the_last_word(tmp_path):
    done = run_python(
        tmp_path, "main.py", files={"main.py": ENDINGS, "kernels.py": KERNELS}, GPUEMU_MODE="warn"
    )
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, f"{-signal.SIGTERM}\n"), done.stderr
    assert done.stderr.count("relu is wrong") == done.stderr.count("never called: unused") == 3
    assert done.stderr.count("watching 2 named kernels") == 1 and len(done.stderr.splitlines()) == 7


IDLE = """
    import subprocess, sys
    from gpuemu_core.live import idle

    idle.expect_kernels()
    subprocess.run([sys.executable, *sys.argv[1:]], check=True)
"""


@pytest.mark.parametrize("child", ["pass", "from gpuemu_core.live import idle; idle.note_watching()"])
def test_a_mode_with_nothing_to_watch_is_told_once(tmp_path, child, monkeypatch):
    monkeypatch.delenv("_GPUEMU_WATCHED", raising=False)
    done = run_python(tmp_path, "main.py", "-c", child, files={"main.py": IDLE}, GPUEMU_MODE="warn")
    assert done.stderr.count("GPUEMU_WATCH=auto finds them") == (child == "pass")


SLOW = """
    import time
    import numpy as np, gpuemu
    from gpuemu_core.live import worker

    worker._EXIT_WAIT = 0.0
    worker._PROGRESS_WAIT = 60.0

    def reference(x):
        time.sleep(0.05)
        return x + 1

    gpuemu.validate(reference=reference, name="slow")(lambda x: x.copy())(np.ones(3))
"""


def test_exit_waits_for_a_first_check_that_makes_progress(tmp_path):
    said = run_python(tmp_path, "main.py", files={"main.py": SLOW}).stderr
    assert "the exit waits for them" in said and "slow is wrong" in said and "unchecked" not in said
