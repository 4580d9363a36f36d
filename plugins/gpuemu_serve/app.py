"""The way from a request to its handler. Every refusal that can be made comes before the body is read."""

from __future__ import annotations

import asyncio
import hmac
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import urlsplit

from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from gpuemu_core.sdk.basics import LOG, UsageError, unknown
from gpuemu_serve.config import is_loopback
from gpuemu_serve.messages import Ask, refused
from gpuemu_serve.openapi import PAGES
from gpuemu_serve.routes import ROUTES, Route
from gpuemu_serve.service import Service

_MAX_QUERY = 4096
_SLOWEST_UPLOAD = 64 << 10  # bytes a second; a trickle would hold its place for ever
_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
}


def build_app(service: Service, token: str | None) -> Starlette:
    door = _Door(service, token)
    routes = [routing.Route(r.path, partial(door.answer, r), methods=[r.method]) for r in (*ROUTES, *PAGES)]
    return Starlette(routes=routes, exception_handlers={HTTPException: door.no_route})


class _Door:
    """Its count is touched on the event loop only."""

    def __init__(self, service: Service, token: str | None) -> None:
        self._service, self._limits, self._token = service, service.limits, token
        self._pool = ThreadPoolExecutor(service.limits.jobs, thread_name_prefix="gpuemu-serve")
        self._admitted = 0
        service.metrics.admitted.set_function(lambda: self._admitted)

    async def answer(self, route: Route, request: Request) -> Response:
        started = time.monotonic()
        try:
            reply = await self._handle(route, request)
        except HTTPException as refusal:
            reply = refused(refusal.status_code, refusal.detail, refusal.headers)
        except UsageError as error:
            reply = refused(400, str(error))
        except MemoryError:
            reply = refused(413, "the server has too little memory for this case")
        except Exception:  # noqa: BLE001 - logged
            LOG.exception("%s %s failed", route.method, route.path)
            reply = refused(500, "the server failed, and nothing was checked; its log says why")
        self._service.metrics.seconds.labels(route.path).observe(time.monotonic() - started)
        return self._respond(route.path, reply)

    async def no_route(self, request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        reply = refused(error.status_code, f"{error.detail.lower()}; /docs lists the routes", error.headers)
        return self._respond("unknown", reply)

    def _respond(self, label: str, reply: Response) -> Response:
        self._service.metrics.requests.labels(label, str(reply.status_code)).inc()
        reply.headers.update(_HEADERS)
        return reply

    async def _handle(self, route: Route, request: Request) -> Response:
        if not route.public:
            self._authorise(request)
        if route.instant:
            return route.handler(self._service, Ask())
        query = _query(route, request)
        if int(request.headers.get("content-length", 0)) > self._limits.body:
            raise self._too_large()
        if request.headers.get("content-encoding", "identity") != "identity":
            raise HTTPException(400, "send the body without a Content-Encoding")
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise HTTPException(400, "send the file as the whole body, as `curl --data-binary @FILE` does")
        if self._admitted >= self._limits.jobs + self._limits.queue:
            raise HTTPException(
                503, f"the server is busy with {self._admitted} requests", {"Retry-After": "1"}
            )
        self._admitted += 1
        try:
            ask = Ask(query, await self._read(request) if route.body else b"")
            return await asyncio.wrap_future(self._pool.submit(route.handler, self._service, ask))
        finally:
            self._admitted -= 1

    def _authorise(self, request: Request) -> None:
        if self._token is None:
            # A web page can make its visitor's browser call loopback, directly or by rebinding its own name.
            host = request.headers.get("host", "localhost")
            origin = request.headers.get("origin", f"//{host}").partition("//")[2]
            if not _names_loopback(host) or origin != host:
                raise HTTPException(
                    403, "without a token, only programs that address this server as loopback are served"
                )
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(
            given.strip().encode(), self._token.encode()
        ):
            problem = "the token is wrong" if scheme.lower() == "bearer" else "this server needs a token"
            raise HTTPException(
                401, f"{problem}; send it as 'Authorization: Bearer TOKEN'", {"WWW-Authenticate": "Bearer"}
            )

    async def _read(self, request: Request) -> bytes:
        body, patience, started = bytearray(), self._limits.patience, time.monotonic()
        chunks = request.stream()
        try:
            while True:
                allowed = started + patience + len(body) / _SLOWEST_UPLOAD - time.monotonic()
                chunk = await asyncio.wait_for(anext(chunks, None), min(patience, allowed))
                if chunk is None:
                    return bytes(body)
                body += chunk
                if len(body) > self._limits.body:
                    raise self._too_large()
        except (TimeoutError, ClientDisconnect) as error:
            promised = request.headers.get("content-length", "its")
            message = f"the body is truncated or too slow: {len(body)} of {promised} bytes came"
            raise HTTPException(
                408 if isinstance(error, TimeoutError) else 400, message, {"Connection": "close"}
            ) from None

    def _too_large(self) -> HTTPException:
        return HTTPException(
            413, f"the body is larger than the limit of {self._limits.body:,} bytes (--max-body)"
        )


def _query(route: Route, request: Request) -> dict[str, list[str]]:
    if len(request.scope["query_string"]) > _MAX_QUERY:
        raise HTTPException(413, f"the query is longer than {_MAX_QUERY} characters")
    query = {name: request.query_params.getlist(name) for name in request.query_params}
    for name in sorted(query.keys() - route.parameters.keys()):
        raise unknown("parameter", name, route.parameters)
    return query | {name: [value] for name, value in request.path_params.items()}


def _names_loopback(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
