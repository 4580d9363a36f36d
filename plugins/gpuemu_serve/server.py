"""Listening. Every use of uvicorn's inner workings is here."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Sequence
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from gpuemu_core.sdk.basics import UsageError, os_errors, show
from gpuemu_core.sdk.campaigns import Store
from gpuemu_serve.app import build_app
from gpuemu_serve.config import Config
from gpuemu_serve.messages import refused
from gpuemu_serve.metrics import Metrics
from gpuemu_serve.service import Service, load_ops
from gpuemu_serve.vault import Vault

_MAX_CONNECTIONS = 512  # half the usual limit on open files
_SHUTDOWN_SECONDS = 30


def run(config: Config, ops: Sequence[str]) -> None:
    store = Store()
    server = build_server(config, ops, store)
    with listen(config) as listener:
        host, port = listener.getsockname()[:2]
        url = f"{'https' if config.certificate else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
        show(f"Serving on {url}, with docs at /docs; failures go to {store.folder}")
        with contextlib.suppress(KeyboardInterrupt):  # uvicorn raises it again once it has drained
            server.run([listener])


def build_server(config: Config, ops: Sequence[str], store: Store) -> uvicorn.Server:
    limits = config.limits
    with os_errors(f"cannot store failures in {store.folder}"):
        store.folder.mkdir(parents=True, exist_ok=True)
    service = Service(load_ops(ops), Vault(store, limits.store), limits, Metrics())
    settings = uvicorn.Config(
        build_app(service, config.token),
        http=type("Protocol", (_Protocol,), {"patience": limits.patience}),
        loop="asyncio",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        limit_concurrency=_MAX_CONNECTIONS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        ssl_certfile=config.certificate,
        ssl_keyfile=config.key,
    )
    try:
        settings.load()
    except (OSError, ssl.SSLError) as error:
        raise UsageError(f"cannot use the certificate {config.certificate} and its key: {error}") from None
    return uvicorn.Server(settings)


def listen(config: Config) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        return socket.create_server((config.host, config.port), family=family)
    except (OSError, TypeError) as error:
        raise UsageError(f"cannot listen on {config.host} port {config.port}: {error}") from None


class _Protocol(H11Protocol):
    """uvicorn waits for ever for a request's head, and hangs up in silence on a body that ends early."""

    patience: float

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Without this, a small reply waits 40 ms for the client to acknowledge its head.
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._watch = self.loop.call_later(self.patience, self._inspect, None, True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        super().connection_lost(exc)

    def eof_received(self) -> Any:
        if not self._is_answering():
            if self.conn.trailing_data[0]:
                self._refuse(400, "the request is truncated: it ended inside its head")
            return False
        if self.cycle.more_body and not self.cycle.response_started:
            self._refuse(400, "the body is truncated: the connection ended before it did")
            return False
        self.cycle.keep_alive = False
        return self.scheme == "http"  # A client that has said all may still be listening; TLS cannot do that.

    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _inspect(self, earlier: object, was_idle: bool) -> None:
        """Ends a connection that began no request for a whole period, whatever it sent."""
        is_idle = not self._is_answering() and not self.transport.get_write_buffer_size()
        if is_idle and was_idle and self.cycle is earlier:
            if self.conn.trailing_data[0]:
                self._refuse(408, "the request is truncated or too slow: its head never ended")
            self.transport.close()
        else:
            self._watch = self.loop.call_later(self.patience, self._inspect, self.cycle, is_idle)

    def _refuse(self, status: int, message: str) -> None:
        reply = refused(status, message)
        head = f"HTTP/1.1 {status} Truncated\r\nContent-Type: {reply.media_type}\r\n"
        head += f"Content-Length: {len(reply.body)}\r\nConnection: close\r\n\r\n"
        self.transport.write(head.encode() + reply.body)
