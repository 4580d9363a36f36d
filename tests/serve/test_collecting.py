import errno
import http.client
import json
import logging
import os
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpuemu_core.base.errors import UsageError
from gpuemu_core.plugin.hooks import hook
from gpuemu_core.store import tensors
from gpuemu_core.store.failures import Store, read_snapshot
from gpuemu_serve import collecting, sender
from tests.serve.serving import TOKEN, Client, record_file, serving

PLANTED = "import pathlib\npathlib.Path('imported').touch()\ndef f(x): return x\n"
FLEET_MEMBER = """
import multiprocessing
import numpy as np
import gpuemu

@gpuemu.validate("relu")
def leaky(x):
    return np.maximum(x, x / 8)

worker = multiprocessing.get_context("fork").Process(target=lambda: leaky(np.linspace(-1, 1, 32)))
worker.start()
worker.join()
leaky(np.linspace(-1, 1, 64))
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("GPUEMU_SERVER", "GPUEMU_TOKEN"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def server():
    with serving(Store().root) as client:
        yield client


def edited(path, *keys, to):
    document = inner = json.loads(tensors.read_metadata(path)["gpuemu"])
    for key in keys[:-1]:
        inner = inner[key]
    inner[keys[-1]] = to
    return tensors.encode(tensors.read_arrays(path), {"gpuemu": json.dumps(document)})


def test_failures_with_one_seed_are_all_kept_and_a_retry_is_not_doubled(server):
    bodies = [record_file(Path("host"), message=f"wrong on host {n}").read_bytes() for n in range(3)]
    assert [server.ask("/v1/failures", body)[0] for body in bodies + bodies] == [201] * 3 + [200] * 3
    first = server.ask("/v1/failures", limit=2)[1]
    second = server.ask("/v1/failures", after=first["after"])[1]
    assert (first["total"], second["after"]) == (3, None)
    assert len({each["message"] for each in first["failures"] + second["failures"]}) == 3


@pytest.mark.parametrize("device", ["cpu", "external"])
def test_a_collected_record_makes_nothing_import_or_run(cli, server, device):
    Path("planted.py").write_text(PLANTED)
    Path("pyproject.toml").write_text("")
    code = {"target": "planted.py:f", "op_target": "planted.py:f", "options": {"calibration": "planted.py"}}
    path = record_file(
        Path("host"), kernel="planted.py:f", op="planted:f", replay="python planted.py", **code
    )
    assert server.ask("/v1/failures", edited(path, "header", "device", to=device))[0] == 201
    (record,) = server.store.listing().records
    assert (record.origin, record.header.target, record.header.op_target) == ("collected", None, None)
    assert "planted" not in f"{record.case.replay} {record.header.options}"
    for command in (["reproduce", "7"], ["reproduce", record.path], ["minimize", "7"], ["ci"]):
        assert cli(*command)[0] in (2, 3)
    assert not Path("imported").exists()


def test_names_stay_text_and_ids_are_not_paths(cli, server, tmp_path):
    name = "../../<b>\"'\n\x1b[2J\ud800$(x)"
    body = record_file(Path("host"), kernel=name, message=name).read_bytes()
    before = set(tmp_path.rglob("*"))
    identifier = server.ask("/v1/failures", body)[1]["id"]
    assert set(tmp_path.rglob("*")) - before == {server.store.folder / f"{identifier}.safetensors"}
    assert server.ask("/v1/failures")[1]["failures"][0]["kernel"] == name
    assert "\x1b" not in cli("failures")[1]
    (server.store.root / "beside.safetensors").touch()
    for other in ("..%2Fbeside", "../beside", f"{identifier}%00", "*"):
        assert server.ask(f"/v1/failures/{other}")[0] == 404


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda path: path.read_bytes()[:-1], "truncated"),
        (lambda path: path.read_bytes()[:-1] + b"\x01", "checksum"),
        (lambda path: b'{"kernel": "as JSON"}', "not a failure's file"),
        (lambda path: tensors.encode({"x": np.ones(1)}), "not a gpuemu failure"),
        (lambda path: edited(path, "format", to=2), "upgrade"),
        (lambda path: edited(path, "case", "status", to="pass"), "not of a failure"),
        (lambda path: edited(path, "case", "values", to={"x": []}), "values.x must be text"),
    ],
)
def test_a_bad_record_is_refused(spoil, problem):
    with pytest.raises(UsageError, match=problem):
        collecting.receive(spoil(record_file(Path("host"))))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow], max_examples=150)
@given(st.data(), st.sampled_from([None, 1, -1.5, "x", [], [[]], {}, {"a": []}, {"a": None}, {"a": "b"}]))
def test_whatever_is_accepted_can_be_stored_and_shown(data, value):
    path = next(Path("host").rglob("0x*"), None) or record_file(Path("host"))
    document = json.loads(tensors.read_metadata(path)["gpuemu"])
    keys = [(key,) for key in document] + [
        (part, key) for part in ("header", "case") for key in document[part]
    ]
    keys += [("case", "verdict", key) for key in document["case"]["verdict"]]
    try:
        record, _ = collecting.receive(edited(path, *data.draw(st.sampled_from(keys)), to=value))
    except UsageError:
        return
    assert str(record.case).startswith("FAIL") and json.dumps(record.case.to_json())


def test_a_full_store_or_disk_is_never_acknowledged(tmp_path, monkeypatch):
    big = {"input.x": np.ones(2000, np.float32)}
    bodies = [record_file(Path("host"), message=str(n), arrays=big).read_bytes() for n in range(2)]
    with serving(tmp_path / "small", store=12_000) as client:
        assert [client.ask("/v1/failures", body)[0] for body in bodies] == [201, 507]
        client.store.paths()[0].unlink()

        def no_space(descriptor):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", no_space)
            status, reply = client.ask("/v1/failures", bodies[1])
        assert status == 507 and "No space" in reply["error"] and not list(client.store.folder.iterdir())
        assert client.ask("/v1/failures", bodies[1])[0] == 201


def test_eight_writers_and_a_kill_lose_nothing_acknowledged():
    path = record_file(Path("host"), arrays={"input.x": np.ones(50_000, np.float32)})
    command = [sys.executable, "-m", "gpuemu", "serve", "--port", "0", "--jobs", "4"]
    acknowledged, enough = [], threading.Event()

    def write(number):
        for attempt in range(1000):
            body = edited(path, "header", "kernel", to=f"{number}-{attempt}")
            try:
                status, reply = client.ask("/v1/failures", body)
            except (OSError, http.client.HTTPException):
                return
            assert status == 201
            acknowledged.append(reply["id"])
            if len(acknowledged) >= 40:
                enough.set()

    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process,
        ThreadPoolExecutor(8) as pool,
    ):
        try:
            client = Client(int(process.stdout.readline().split(",")[0].rpartition(":")[2]), Store())
            writers = pool.map(write, range(8))
            assert enough.wait(60)
        finally:
            process.kill()
        list(writers)
    listing = Store().listing()
    assert not listing.damaged and set(acknowledged) <= {record.path.stem for record in listing.records}
    assert all(read_snapshot(record)["input.x"].size == 50_000 for record in listing.records)


def test_nothing_is_sent_unless_the_operator_says_where(monkeypatch):
    monkeypatch.setattr(sender, "_senders", {})
    hook().gpuemu_live_failure(path=record_file(Path("host")))
    assert not sender._senders


def test_live_failures_reach_the_server_before_a_process_or_its_fork_exits(tmp_path):
    Path("member.py").write_text(FLEET_MEMBER)
    with serving(tmp_path / "collector", token=TOKEN) as client:
        environment = {**os.environ, "GPUEMU_SERVER": client.url, "GPUEMU_TOKEN": TOKEN}
        subprocess.run([sys.executable, "member.py"], env=environment, check=True)
    records = client.store.listing().records
    assert {(each.header.kernel, each.case.shapes["x"]) for each in records} == {
        ("leaky", (32,)),
        ("leaky", (64,)),
    }
    assert not any(map(read_snapshot, records)) and len(Store().paths()) == 2


def test_the_sender_tries_again_and_says_so_once(server, monkeypatch, caplog):
    real, tries, delivered = sender.post, [], threading.Event()

    def flaky(to, content):
        tries.append(content)
        if len(tries) < 3:
            raise ConnectionRefusedError
        delivered.set()
        return real(to, content)

    monkeypatch.setattr(sender, "post", flaky)
    monkeypatch.setattr(sender, "_FIRST_PAUSE", 0.01)
    one = sender.Sender(sender.Destination(server.url, None))
    with caplog.at_level(logging.WARNING, "gpuemu"):
        one.add(record_file(Path("host")))
        assert delivered.wait(30) and one.finish(30)
    assert len(server.store.paths()) == 1 and caplog.text.count("cannot be reached") == 1


def test_a_wrong_token_is_reported_and_the_record_stays(tmp_path, caplog):
    path = record_file(Path("host"))
    with serving(tmp_path / "collector", token=TOKEN) as client:
        one = sender.Sender(sender.Destination(client.url, "not-the-servers-token"))
        one.add(path)
        assert not one.finish(30)
    assert "401" in caplog.text and "not-the-servers" not in caplog.text and path.exists()


@pytest.mark.parametrize("value", ["collector:8377", "file:///x", "http://", "http://h:port", "http://u:p@h"])
def test_a_bad_address_names_the_variable(monkeypatch, value):
    monkeypatch.setenv("GPUEMU_SERVER", value)
    with pytest.raises(UsageError, match="GPUEMU_SERVER"):
        sender.destination()


@pytest.mark.parametrize(
    "host", ["collector.invalid", "192.0.2.1", "[2001:db8::1]", "127.0.0.1.invalid", "0.0.0.0"]
)
def test_nothing_is_sent_in_clear_text_beyond_loopback_unless_asked(monkeypatch, caplog, host):
    added = []
    monkeypatch.setattr(sender, "_senders", {})
    monkeypatch.setattr(sender.Sender, "add", lambda self, path: added.append(path))
    monkeypatch.setenv("GPUEMU_SERVER", f"HTTP://{host}:8377")
    hook().gpuemu_worker_started()
    assert "will not be sent" in caplog.text and "GPUEMU_ALLOW_HTTP=1" in caplog.text
    with pytest.raises(UsageError, match="clear text"):
        hook().gpuemu_live_failure(path=(path := record_file(Path("host"))))
    assert not added and path.exists()

    monkeypatch.setenv("GPUEMU_ALLOW_HTTP", "1")
    hook().gpuemu_live_failure(path=path)
    monkeypatch.delenv("GPUEMU_ALLOW_HTTP")
    monkeypatch.setenv("GPUEMU_SERVER", f"https://{host}:8377")
    hook().gpuemu_live_failure(path=path)
    assert added == [path, path]


def test_the_servers_certificate_is_checked_whatever_the_program_has_turned_off(tmp_path, monkeypatch):
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-keyout", "key.pem", "-out", "cert.pem"], check=True)
    Path("both.pem").write_text(Path("key.pem").read_text() + Path("cert.pem").read_text())
    monkeypatch.setattr(ssl, "_create_default_https_context", ssl._create_unverified_context)
    content = record_file(Path("host")).read_bytes()
    with serving(tmp_path / "collector", token=TOKEN, certificate=Path("both.pem")) as client:
        to = sender.Destination(f"https://127.0.0.1:{client.port}", TOKEN)
        with pytest.raises(ssl.SSLCertVerificationError):
            sender.post(to, content)
        monkeypatch.setenv("SSL_CERT_FILE", "cert.pem")
        assert sender.post(to, content)[0] == 201
