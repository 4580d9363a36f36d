"""A real server on loopback, in a thread of the test's own process."""

import contextlib
import http.client
import json
import socket
import threading
from dataclasses import dataclass
from urllib.parse import urlencode

import numpy as np

from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.verdict import failed
from gpuemu_core.store.failures import Record, Store
from gpuemu_serve.config import Config, Limits
from gpuemu_serve.server import build_server, listen

TOKEN = "a-token-for-these-tests"


@dataclass(frozen=True)
class Client:
    port: int
    store: Store

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def ask(self, path, body=None, headers=None, **query):
        """The status, and the body as JSON if it is that."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            target = f"{path}?{urlencode(query, doseq=True)}" if query else path
            connection.request("GET" if body is None else "POST", target, body, headers or {})
            return _read(connection.getresponse())

    def begin(self, data):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(data)
        return connection


def reply_on(connection):
    with connection:
        response = http.client.HTTPResponse(connection)
        response.begin()
        return _read(response)


def head(length, path="/v1/failures"):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


def _read(response):
    content = response.read()
    return response.status, json.loads(content) if "json" in response.headers["content-type"] else content


@contextlib.contextmanager
def serving(folder, *, token=None, ops=(), certificate=None, **limits):
    config, store = (
        Config(port=0, token=token, certificate=certificate, limits=Limits(**limits)),
        Store(folder),
    )
    server = build_server(config, ops, store)
    with listen(config) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Client(listener.getsockname()[1], store)
        finally:
            server.should_exit = True
            thread.join()


def record_file(folder, kernel="norm", message="wrong", arrays=None, replay=None, **header):
    """A failure as another machine's store holds it."""
    fields = {"op": "relu", "signature": "x[N] -> [N]", "framework": "numpy", "options": {}, **header}
    case = CaseResult(7, "fail", failed("mismatch", message), "float32", {"x": (3,)}, {"N": 3}, replay=replay)
    record = Record(Header(kernel, device="cpu", device_name="x86", **fields), case, origin="live")
    return Store(folder).save(record, {"input.x": np.ones(3, np.float32)} if arrays is None else arrays)
