"""The OpenAPI description, and a page made from it that needs no script and no network."""

from __future__ import annotations

import importlib.metadata
import json
from collections.abc import Iterable, Iterator
from html import escape
from typing import Any

from starlette.responses import Response

from gpuemu_serve.messages import BYTES, JSON, Ask
from gpuemu_serve.routes import ROUTES, Parameter, Route
from gpuemu_serve.service import Service

_TITLE = "gpuemu serve"
_ABOUT = (
    "Cases for kernels in any language, a judge for their outputs, and a store for failures. "
    "If the server has a token, send it as `Authorization: Bearer TOKEN`."
)
_REFUSALS = {
    "400": "A parameter is wrong, or the body is truncated or damaged.",
    "401": "The token is missing or wrong.",
    "403": "The request came from a web page, or named another host, and the server has no token.",
    "404": "No such route, op or failure.",
    "408": "The client fell silent or sent too slowly.",
    "413": "The body or the case is over a limit.",
    "503": "The server is busy; try again after Retry-After seconds.",
    "507": "The failure could not be stored.",
}
_ERROR = {
    "type": "object",
    "required": ["format", "ok", "error"],
    "properties": {"format": {"type": "integer"}, "ok": {"const": False}, "error": {"type": "string"}},
}
_STYLE = """
:root { color-scheme: light dark }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 56rem; margin: 2rem auto; padding: 0 1rem }
h2 { font: 600 1.1rem ui-monospace, monospace; margin: 2rem 0 .3rem }
h2 { border-top: 1px solid #8885; padding-top: 1rem }
p { margin: .3rem 0 } td { padding: .15rem 1rem .15rem 0; vertical-align: top }
td:first-child { font-family: ui-monospace, monospace; min-width: 7rem } td:nth-child(2) { min-width: 9rem }
"""


def description() -> dict[str, Any]:
    paths: dict[str, dict[str, Any]] = {}
    for route in ROUTES:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route)
    error = {JSON: {"schema": {"$ref": "#/components/schemas/Error"}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": _TITLE, "version": importlib.metadata.version("gpuemu"), "description": _ABOUT},
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": {"Error": _ERROR},
            "responses": {code: {"description": text, "content": error} for code, text in _REFUSALS.items()},
        },
    }


def _operation(route: Route) -> dict[str, Any]:
    content: dict[str, Any] = {
        route.media_type: {"schema": {"type": "object"}} if route.media_type == JSON else {}
    }
    refusals = {code: {"$ref": f"#/components/responses/{code}"} for code in _REFUSALS if not route.public}
    body: dict[str, Any] = {
        "requestBody": {"required": True, "description": route.body, "content": {BYTES: {}}}
    }
    return {
        "operationId": route.handler.__name__,
        "summary": route.summary,
        "security": [] if route.public else [{"token": []}],
        "parameters": [_parameter(route, name, parameter) for name, parameter in route.parameters.items()],
        **(body if route.body else {}),
        "responses": {"2XX": {"description": route.returns, "content": content}, **refusals},
    }


def _parameter(route: Route, name: str, parameter: Parameter) -> dict[str, Any]:
    schema = {"type": parameter.type}
    return {
        "name": name,
        "in": "path" if f"{{{name}}}" in route.path else "query",
        "required": name in route.required,
        "description": parameter.meaning,
        "schema": {"type": "array", "items": schema} if parameter.repeats else schema,
    }


def _page() -> Iterator[str]:
    yield '<!doctype html><html lang="en"><meta charset="utf-8">'
    yield '<meta name="viewport" content="width=device-width">'
    yield f"<title>{_TITLE}</title><style>{_STYLE}</style><h1>{_TITLE}</h1>"
    yield f'<p>{_prose(_ABOUT)} For client generators: <a href="openapi.json">openapi.json</a>.'
    for route in ROUTES:
        yield f"<h2>{route.method} {escape(route.path)}</h2><p>{_prose(route.summary)}."
        yield _table(_row(route, name, parameter) for name, parameter in route.parameters.items())
        if route.body:
            yield f"<p><b>Body</b> {_prose(route.body)}"
        yield f"<p><b>Reply</b> {_prose(route.returns)}"
    yield "<h2>Refusals</h2><p>Each is a JSON object whose <code>error</code> names the cause."
    yield _table(_REFUSALS.items())


def _row(route: Route, name: str, parameter: Parameter) -> tuple[str, ...]:
    kind = parameter.type + ", repeatable" * parameter.repeats + ", required" * (name in route.required)
    return name, kind, parameter.meaning


def _table(rows: Iterable[tuple[str, ...]]) -> str:
    lines = "".join("<tr>" + "".join(f"<td>{_prose(cell)}" for cell in row) for row in rows)
    return f"<table>{lines}</table>" if lines else ""


def _prose(text: str) -> str:
    parts = escape(text).split("`")
    return "".join(f"<code>{part}</code>" if index % 2 else part for index, part in enumerate(parts))


def give_description(service: Service, ask: Ask) -> Response:
    return Response(json.dumps(description(), indent=2), media_type=JSON)


def give_page(service: Service, ask: Ask) -> Response:
    return Response("\n".join(_page()), media_type="text/html")


PAGES = tuple(
    Route("GET", path, handler, "", "", public=True, instant=True)
    for path, handler in (("/openapi.json", give_description), ("/docs", give_page), ("/", give_page))
)
