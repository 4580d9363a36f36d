import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpuemu
from gpuemu_core.live.worker import WORKER
from tests.live.support import counts, normal, outcome, right_softmax, run_python, tailless_softmax


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_stuck_reference_delays_no_request_and_a_full_queue_drops(monkeypatch, caplog):
    monkeypatch.setenv("GPUEMU_QUEUE_SIZE", "1MB")
    release, threads = threading.Event(), set()

    def stuck(x):
        threads.add(threading.current_thread())
        assert release.wait(60)
        return x * 2

    kernel, x = gpuemu.validate(reference=stuck, sample_rate=1)(lambda x: x * 2), normal(64, 256)
    for _ in range(50):
        assert np.array_equal(kernel(x), x * 2)
    assert WORKER.held <= 1 << 20 and not gpuemu.flush(0.01)
    release.set()
    passed, failed, _, skipped = outcome()
    assert 0 < passed < 6 and not failed and skipped == {"queue full": 50 - passed}
    assert WORKER.held == 0 and threading.current_thread() not in threads and len(warnings_in(caplog)) == 1


def test_the_caller_may_reuse_its_buffers_at_once():
    kernel, x = gpuemu.validate("softmax", sample_rate=1)(right_softmax), normal(8, 32)
    for seed in range(30):
        x[...] = normal(8, 32, seed=seed)
        kernel(x)[...] = np.nan
    assert outcome() == (30, 0, 0, {})


@pytest.mark.parametrize(
    ("error", "reason"), [(KeyError, "reference failed"), (SystemExit, "error in gpuemu")]
)
def test_a_broken_reference_is_logged_once_and_is_no_pass(caplog, error, reason):
    def broken(x):
        raise error("oops")

    kernel = gpuemu.validate(reference=broken, sample_rate=1)(right_softmax)
    for _ in range(4):
        kernel(normal(2, 4))
    assert outcome() == (0, 0, 0, {reason: 4})
    (message,) = warnings_in(caplog)
    assert "oops" in message


def test_a_broken_reference_raises_in_raise_mode():
    with pytest.raises(gpuemu.UsageError, match="the reference of right_softmax failed, not the kernel"):
        gpuemu.validate(reference=lambda x: x.missing, mode="raise")(right_softmax)(normal(2, 4))


@pytest.mark.parametrize("broken", ["frameworks.NumpyLive.snapshot", "op_calls.judge"])
def test_an_error_of_our_own_never_reaches_the_request(monkeypatch, caplog, broken):
    monkeypatch.setattr(f"gpuemu_core.live.{broken}", lambda *args, **kwargs: 1 / 0)
    kernel = gpuemu.validate("softmax", sample_rate=1)(right_softmax)
    assert all(kernel(normal(2, 4)).shape == (2, 4) for _ in range(3))
    assert outcome() == (0, 0, 0, {"error in gpuemu": 3}) and len(warnings_in(caplog)) == 1
    assert WORKER.held == 0


def test_what_cannot_be_checked_is_counted_with_its_reason():
    @gpuemu.validate("rmsnorm")
    def kernel(x, w=None):
        if len(x) == 1:
            raise ValueError("the kernel's own")
        return x

    with pytest.raises(ValueError, match="own"):
        kernel(normal(1, 4))
    kernel(normal(2, 4).astype("complex64")), kernel(normal(2, 4), normal(5)), kernel([1.0, 2.0])
    assert outcome()[3] == {"the kernel raised": 1, "unsupported dtype": 1, "arguments do not fit the op": 2}


def test_a_random_reference_is_no_false_alarm():
    def noisy(x):
        return x + np.random.default_rng().standard_normal(x.shape).astype(x.dtype) * (x == x.max())

    gpuemu.validate(reference=noisy)(noisy)(normal(4, 4))
    assert counts().failed == 0


def test_a_store_that_cannot_be_written_loses_no_alarm(monkeypatch, tmp_path, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GPUEMU_DIR", str(tmp_path / "file"))
    gpuemu.validate("softmax")(tailless_softmax)(normal(2, 9))
    assert outcome() == (0, 1, 0, {}) and "cannot be stored" in caplog.text and "is wrong" in caplog.text


def test_threads_lose_no_count():
    kernel = gpuemu.validate("softmax", sample_rate=0.01)(right_softmax)

    def serve(number):
        x = normal(2, 4 + number % 3)
        return all(np.array_equal(kernel(x), right_softmax(x)) for _ in range(500))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(serve, range(8)))
    found = counts()
    assert found.calls == found.passed + found.unsampled == 4000 and found.passed > 3 and WORKER.held == 0


def test_a_reference_may_call_a_decorated_kernel():
    inner = gpuemu.validate("softmax", mode="raise")(right_softmax)
    gpuemu.validate(reference=lambda x: inner(x) * 2, name="outer", mode="raise")(lambda x: inner(x) * 2)(
        normal(2, 4)
    )
    assert outcome("outer") == outcome("right_softmax") == (1, 0, 0, {})
    assert counts("right_softmax").calls == 1


FORKING = """
    import multiprocessing, os, sys
    import numpy as np
    import gpuemu

    @gpuemu.validate("relu")
    def relu(x):
        return np.maximum(x, 0) + (x.size > 4)

    relu(np.ones(4, "float32"))
    if (child := os.fork()) == 0:
        relu(np.ones(4, "float32"))
        print("child", gpuemu.flush(60), gpuemu.stats()["relu"].calls, gpuemu.stats()["relu"].passed, flush=True)
        os._exit(0)
    os.waitpid(child, 0)
    process = multiprocessing.get_context("fork").Process(target=relu, args=[np.ones(5, "float32")])
    process.start()
    process.join()
    relu(np.ones(6, "float32"))
    sys.exit(7)
"""


def test_forked_workers_check_their_own_calls_and_exit_loses_nothing(tmp_path):
    done = run_python(tmp_path, "main.py", files={"main.py": FORKING})
    assert (done.returncode, done.stdout) == (7, "child True 1 1\n"), done.stderr
    assert "x=float32[5]" in done.stderr and "x=float32[6]" in done.stderr and "Traceback" not in done.stderr


HANGING = """
    import time
    import numpy as np
    import gpuemu
    from gpuemu_core.live import worker

    worker._EXIT_WAIT = worker._PROGRESS_WAIT = worker._CANCEL_WAIT = 0.1
    gpuemu.validate(reference=lambda x: time.sleep(1000))(abs)(np.ones(3))
"""


def test_a_reference_that_hangs_does_not_hold_up_exit(tmp_path):
    done = run_python(tmp_path, "main.py", files={"main.py": HANGING})
    assert done.returncode == 0 and "exited with 1 calls unchecked" in done.stderr


def test_an_adapter_that_imports_another_framework_loads_quietly(tmp_path):
    script = "import gpuemu, triton; gpuemu.validate('tanh')(lambda x: x)"
    done = run_python(tmp_path, "-c", script)
    assert (done.returncode, done.stderr) == (0, "")
