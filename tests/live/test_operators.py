import importlib.metadata
import json
import socket
import textwrap
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuemu
from gpuemu_core.live import config
from gpuemu_core.plugin.hooks import manager
from gpuemu_core.store.failures import Store, read_snapshot
from tests.live.support import counts, normal, outcome, run_python, tailless_softmax

DECORATING = "import gpuemu\nfused = gpuemu.validate('softmax')(fused)\n"
KERNELS = """
    import numpy as np

    def reference(x):
        weights = np.exp(x - x.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    def fused(x):
        weights = np.exp(x - x.max(-1, keepdims=True))
        return weights / weights[..., : x.shape[-1] // 8 * 8].sum(-1, keepdims=True)

    def softmax(x):
        return reference(x)

    class Layer:
        def forward(self, x):
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.5)
"""


def test_repeats_are_folded(caplog):
    kernel = gpuemu.validate("softmax", sample_rate=1)(tailless_softmax)
    for _ in range(25):
        kernel(normal(1, 9))
    assert counts().failed == 25
    assert [(record.name, record.kernel, record.count) for record in caplog.records] == [
        ("gpuemu", "tailless_softmax", 1),
        ("gpuemu", "tailless_softmax", 10),
    ]
    assert len(Store().paths()) == 1


def test_no_value_is_stored_or_logged_by_default(caplog):
    @gpuemu.validate(reference=lambda x, prompt, gain: x * gain)
    def kernel(x, prompt, gain):
        return -x * gain

    kernel(np.full((4, 3), 1234567, "float32").T, "a secret", 1.0)
    assert outcome() == (0, 1, 0, {})
    (record,) = Store().listing().records
    assert record.origin == "live" and not read_snapshot(record)
    assert record.placements["x"].strides == (1, 3) and record.case.scalars == {"gain": 1.0}
    assert record.case.verdict.wrong == 12 and f"stored as {record.case.seed:#018x}" in caplog.text
    everything = record.path.read_bytes().decode("latin-1") + caplog.text + repr(gpuemu.stats())
    assert "123456" not in everything and "secret" not in everything


def test_snapshots_are_opt_in_and_capped(monkeypatch):
    monkeypatch.setenv("GPUEMU_SNAPSHOTS", "100 kB")
    kernel = gpuemu.validate("softmax")(tailless_softmax)
    for width in range(601, 606):
        kernel(normal(2, width))
    assert counts().failed == 5
    snapshots = [read_snapshot(record) for record in reversed(Store().listing().records)]
    assert [bool(arrays) for arrays in snapshots] == [True, True, False, False, False]
    assert np.array_equal(snapshots[0]["input.x"], normal(2, 601))


@pytest.mark.parametrize(
    ("decorator", "snapshots"),
    [('"softmax"', "0"), ("reference=reference", "0"), ("reference=reference", "1")],
)
def test_a_record_replays_in_another_process(tmp_path, monkeypatch, cli, decorator, snapshots):
    source = KERNELS.replace("def fused", f"import gpuemu\n    @gpuemu.validate({decorator})\n    def fused")
    call = "import kernels, numpy; kernels.fused(numpy.random.rand(13, 3).astype('float16').T)"
    done = run_python(tmp_path, "-c", call, files={"kernels.py": source}, GPUEMU_SNAPSHOTS=snapshots)
    seed = done.stderr.partition("replay with: gpuemu reproduce ")[2].split()[0]
    monkeypatch.chdir(tmp_path)
    status, out, err = cli("reproduce", seed, "--json")
    assert status == 1, out + err
    assert json.loads(out)["reran"] and json.loads(out)["shapes"] == {"x": [3, 13]}


@pytest.mark.parametrize(("kernel", "expected"), [("fused", 1), ("softmax", 0)])
def test_a_record_of_format_1_still_replays(tmp_path, monkeypatch, cli, kernel, expected):
    """It holds shapes and strides, and no tensor."""
    (tmp_path / "old_kernels.py").write_text(textwrap.dedent(KERNELS) + DECORATING)
    monkeypatch.chdir(tmp_path)
    record = Path(__file__).parent / "data" / "record-format-1.safetensors"
    status, out, err = cli("reproduce", str(record), "--kernel", f"old_kernels.py:{kernel}", "--json")
    assert (status, json.loads(out)["shapes"]) == (expected, {"x": [3, 13]}), out + err


def test_a_plugin_hears_of_each_stored_failure():
    paths = []

    class Collector:
        @gpuemu.hookimpl
        def gpuemu_live_failure(self, path):
            paths.append(path)

    name = manager().register(Collector())
    try:
        gpuemu.validate("softmax")(tailless_softmax)(normal(1, 9))
        gpuemu.flush()
    finally:
        manager().unregister(name=name)
    assert paths == Store().paths() != []


def test_prometheus_serves_the_counts(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("GPUEMU_METRICS_ADDRESS", str(port))
    kernel = gpuemu.validate("softmax", name="scraped", sample_rate=0)(tailless_softmax)
    kernel(normal(1, 9)), kernel(normal(1, 8)), kernel(normal(1, 8).astype("complex64"))
    gpuemu.flush()
    kernel(normal(1, 8))
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://127.0.0.1:{port}"
    ) as reply:
        text = reply.read().decode()
    assert 'gpuemu_calls_total{kernel="scraped"} 4.0' in text
    assert 'gpuemu_checks_total{kernel="scraped",status="fail"} 1.0' in text
    assert 'gpuemu_skipped_total{kernel="scraped",reason="unsupported dtype"} 1.0' in text


@pytest.mark.parametrize(
    ("name", "texts", "meaning"),
    [
        ("mode", ["1", "true", "TRUE", " Warn ", "on", '"warn"'], "warn"),
        ("mode", ["0", "False", "OFF", "no"], "off"),
        ("mode", ["RAISE", "raise\r"], "raise"),
        ("mode", ["", " "], None),
        ("sample_rate", ["1", "true", "100%", "1.0"], 1),
        ("sample_rate", ["0.05", "5%", "5e-2"], 0.05),
        ("snapshots", ["1", "True"], 256 << 20),
        ("queue_size", ["1.5GB", "1536 MiB", "1536m"], 1536 << 20),
        ("metrics_address", ["9400", "127.0.0.1:9400"], ("127.0.0.1", 9400)),
    ],
)
def test_variables_mean_what_people_expect(monkeypatch, caplog, name, texts, meaning):
    for text in texts:
        monkeypatch.setenv(f"GPUEMU_{name.upper()}", text)
        assert getattr(config.current(), name) == meaning
    assert not caplog.records


@pytest.mark.parametrize(
    ("variable", "text", "advice"),
    [
        ("GPUEMU_MODE", "wran", "did you mean 'warn'"),
        ("GPUEMU_SAMPLE_RATE", "1.5", "from 0 to 1"),
        ("GPUEMU_SAMPLE_RATE", "nan", "from 0 to 1"),
        ("GPUEMU_TIME_BUDGET", "0,5", "from 0 to 1"),
        ("GPUEMU_QUEUE_SIZE", "lots", "500MB"),
        ("GPUEMU_QUEUE_SIZE", "0", "500MB"),
        ("GPUEMU_METRICS_ADDRESS", "99999", "port"),
        ("GPUEMU_SAMPLERATE", "1", "did you mean GPUEMU_SAMPLE_RATE"),
    ],
)
def test_a_bad_variable_gives_one_message_and_checks_go_on(monkeypatch, caplog, variable, text, advice):
    monkeypatch.setenv(variable, text)
    for _ in range(2):
        gpuemu.validate("softmax")(tailless_softmax)(normal(1, 8))
    assert counts().passed == 2
    (message,) = caplog.messages
    assert variable in message and advice in message


@given(
    st.text(st.characters(exclude_categories=["Cs"]), max_size=12)
    | st.from_regex(r"[\d.:%e\[\]gb-]{1,400}", fullmatch=True)
)
def test_no_text_makes_a_variable_raise(text):
    parsed = config._parse(tuple((f"GPUEMU_{name.upper()}", text) for name in vars(config.Config())))
    assert 0 <= parsed.time_budget <= 1 and parsed.queue_size > 0


SERVER = """
    import multiprocessing, sys

    def work():
        assert "numpy" not in sys.modules and "gpuemu" not in sys.modules
        import numpy as np
        from kernels import Layer, fused, softmax
        x = np.random.rand(2, 13).astype("float32")
        fused(x), softmax(x), Layer().forward(x)
        import gpuemu
        gpuemu.flush()
        print({name: (found.passed, found.failed) for name, found in gpuemu.stats().items()})

    if __name__ == "__main__":
        process = multiprocessing.get_context("spawn").Process(target=work)
        process.start()
        process.join()
"""


def test_watch_checks_undecorated_code_in_worker_processes(tmp_path):
    assert any(file.name == "gpuemu_watch.pth" for file in importlib.metadata.files("gpuemu"))
    watch = (
        "kernels:fused=kernels:reference, kernels:softmax, kernels:Layer.forward=rmsnorm(eps=0.5, offset=0)"
    )
    done = run_python(
        tmp_path, "server.py", files={"server.py": SERVER, "kernels.py": KERNELS}, GPUEMU_WATCH=watch
    )
    assert done.stdout == "{'fused': (0, 1), 'softmax': (1, 0), 'Layer.forward': (1, 0)}\n", done.stderr
    assert len(done.stderr.splitlines()) == 2 and "fused is wrong" in done.stderr
    assert "watching 3 named kernels" in done.stderr


def test_watch_reaches_the_main_script_and_reports_each_slip_once(tmp_path):
    script = KERNELS + "\n    fused(np.random.rand(2, 13))\n    import sys\n    print(sys.gettrace())\n"
    watch = "main:fused=softmax,main:fuzed=softmax,main:softmax=sofmax,nowhere:f=relu,softmax"
    done = run_python(tmp_path, "main.py", files={"main.py": script}, GPUEMU_WATCH=watch)
    assert done.returncode == 0 and "fused is wrong" in done.stderr, done.stderr
    slips = [line for line in done.stderr.splitlines() if "GPUEMU_WATCH" in line]
    assert len(slips) == 4 and "Traceback" not in done.stderr
    for advice in (
        "did you mean 'fused'",
        "did you mean 'softmax'",
        "no module 'nowhere'",
        "module:function=op",
    ):
        assert advice in "".join(slips)


def test_nothing_is_imported_without_the_variable(tmp_path):
    done = run_python(tmp_path, "-c", "import sys; print([name for name in sys.modules if 'gpuemu' in name])")
    assert done.stdout == "[]\n"


WORKERS = """
    import multiprocessing
    import numpy as np
    import gpuemu

    relu = gpuemu.validate("relu", name="relu")(abs)

    from prometheus_client import CollectorRegistry, generate_latest, multiprocess

    for _ in range(2):
        process = multiprocessing.get_context("fork").Process(target=relu, args=[-np.ones(3)])
        process.start()
        process.join()
    print(generate_latest(multiprocess.MultiProcessCollector(CollectorRegistry())).decode())
"""


def test_prometheus_adds_up_worker_processes(tmp_path):
    done = run_python(tmp_path, "main.py", files={"main.py": WORKERS}, PROMETHEUS_MULTIPROC_DIR=str(tmp_path))
    assert 'gpuemu_checks_total{kernel="relu",status="fail"} 2.0' in done.stdout, done.stderr
