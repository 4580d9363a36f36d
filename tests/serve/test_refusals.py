"""Each refusal here comes while the body is still unsent, so none can have waited for it."""

import socket

import pytest

from gpuemu_serve import server as server_module
from gpuemu_serve.routes import ROUTES
from tests.serve.serving import TOKEN, head, reply_on, serving


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server"), body=1000, patience=20) as client:
        yield client


@pytest.fixture
def started(monkeypatch):
    """The settings with which the server would have started. Nothing is bound."""
    configs = []
    monkeypatch.delenv("GPUEMU_TOKEN", raising=False)
    monkeypatch.setattr(server_module, "run", lambda config, ops: configs.append(config))
    return configs


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.invalid", "0"])
def test_any_address_but_loopback_needs_a_token(cli, started, host):
    status, _, err = cli("serve", "--host", host)
    assert status == 2 and "needs a token" in err and not started


def test_the_default_is_loopback_and_a_token_opens_the_rest(cli, started, tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbf" + TOKEN.encode() + b"\r\n")
    beyond = ("--host", "192.0.2.1", "--token-file", tmp_path / "token", "--tls-cert", "cert.pem")
    assert cli("serve")[0] == cli("serve", *beyond)[0] == 0
    assert [(config.host, config.token) for config in started] == [("127.0.0.1", None), ("192.0.2.1", TOKEN)]
    assert TOKEN not in repr(started)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.invalid"])
def test_clear_text_beyond_loopback_has_to_be_asked_for(cli, started, monkeypatch, host):
    monkeypatch.setenv("GPUEMU_TOKEN", TOKEN)
    for value, message in {"": "--allow-http", "0": "--allow-http", "maybe": "must be 1 or 0"}.items():
        monkeypatch.setenv("GPUEMU_ALLOW_HTTP", value)
        status, _, err = cli("serve", "--host", host)
        assert status == 2 and message in err and not started
    assert cli("serve", "--host", host, "--allow-http")[0] == 0
    monkeypatch.setenv("GPUEMU_ALLOW_HTTP", "1")
    assert cli("serve", "--host", host)[0] == 0 and len(started) == 2
    monkeypatch.delenv("GPUEMU_TOKEN")
    assert "needs a token" in cli("serve", "--host", host, "--allow-http")[2]


@pytest.mark.parametrize("token", ["", "short", "with a space in the middle"])
def test_a_weak_token_is_refused(cli, started, tmp_path, token):
    (tmp_path / "token").write_text(token)
    status, _, err = cli("serve", "--token-file", tmp_path / "token")
    assert status == 2 and "16 to 512" in err and not started


@pytest.mark.parametrize("option", ["--jobs=0", "--max-body=nan", "--queue=-1", "--port=70000"])
def test_a_bad_limit_is_named(cli, started, option):
    status, _, err = cli("serve", option)
    assert status == 2 and option.partition("=")[0] in err


def test_a_taken_port_is_named(cli, server):
    status, _, err = cli("serve", "--port", server.port)
    assert status == 2 and "cannot listen" in err


def test_every_route_but_health_needs_the_token(tmp_path):
    with serving(tmp_path, token=TOKEN, patience=20) as client:
        assert [route.path for route in ROUTES if route.public] == ["/healthz"]
        for route in ROUTES:
            body = b"x" if route.body else None
            for given in ({}, {"Authorization": f"Bearer {TOKEN}é"}, {"Authorization": TOKEN}):
                assert client.ask(route.path, body, given)[0] == (200 if route.public else 401)
        assert client.ask("/v1/ops", headers={"Authorization": f"bearer {TOKEN}"})[0] == 200
        status, reply = reply_on(client.begin(head(10**6)))
        assert status == 401 and "needs a token" in reply["error"]


@pytest.mark.parametrize(
    "headers", [{"Host": "site.invalid"}, {"Origin": "http://site.invalid"}, {"Origin": "null"}]
)
def test_web_pages_cannot_use_a_server_without_a_token(server, headers):
    assert server.ask("/v1/failures", headers=headers)[0] == 403


def test_an_oversized_body(server):
    status, reply = reply_on(server.begin(head(10**12)))
    assert status == 413 and "1,000 bytes" in reply["error"]
    chunked = b"POST /v1/failures HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
    assert reply_on(server.begin(chunked + b"7d0\r\n" + bytes(2000) + b"\r\n"))[0] == 413


def test_a_client_that_sends_everything_first_still_hears_why(server):
    assert server.ask("/v1/failures", bytes(8 << 20))[0] == 413


@pytest.mark.parametrize("sent", [head(100) + b"some", head(100)[:30]])
def test_a_request_that_ends_early(server, sent):
    connection = server.begin(sent)
    connection.shutdown(socket.SHUT_WR)
    status, reply = reply_on(connection)
    assert status == 400 and "truncated" in reply["error"]


def test_a_whole_request_is_answered_after_its_client_stops_sending(server):
    connection = server.begin(b"GET /v1/ops HTTP/1.1\r\nHost: localhost\r\n\r\n")
    connection.shutdown(socket.SHUT_WR)
    assert reply_on(connection)[0] == 200


def test_a_request_that_stalls(tmp_path):
    with serving(tmp_path, patience=0.3) as client:
        body, header, nothing = (client.begin(sent) for sent in (head(100) + b"some", head(100)[:30], b""))
        status, reply = reply_on(body)
        assert status == 408 and "4 of 100 bytes" in reply["error"]
        assert reply_on(header)[0] == 408
        with nothing:
            assert nothing.recv(1) == b""


def test_a_busy_server_refuses_at_once_and_stays_healthy(tmp_path):
    with serving(tmp_path, jobs=1, queue=1, patience=20) as client:
        waiting = [client.begin(head(2)[:-2] + b"Expect: 100-continue\r\n\r\n") for _ in range(2)]
        assert all(b" 100 " in connection.recv(100) for connection in waiting)
        status, reply = client.ask("/v1/ops")
        assert status == 503 and "busy" in reply["error"]
        assert client.ask("/healthz")[0] == 200 and b"in_flight 2.0" in client.ask("/metrics")[1]
        for connection in waiting:
            connection.sendall(b"xx")
            assert reply_on(connection)[0] == 400
        assert client.ask("/v1/ops")[0] == 200
