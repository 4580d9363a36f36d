"""Entry point. Imports no framework and no server."""

import os
from pathlib import Path
from typing import Annotated, Any

from gpuemu_core.sdk.basics import LOG, Capability, hookimpl, probed, require_extra
from gpuemu_serve.config import DEFAULT_PORT, SERVER, Limits, destination, load_config

_NEEDED = ("starlette", "uvicorn", "prometheus_client")
_USUAL = Limits()


@hookimpl
def gpuemu_commands(app: Any) -> None:
    import typer

    @app.command()  # type: ignore[untyped-decorator]
    def serve(
        host: Annotated[str, typer.Option(help="Any but loopback needs a token and TLS.")] = "127.0.0.1",
        port: Annotated[int, typer.Option(help="0 picks a free one.")] = DEFAULT_PORT,
        op: Annotated[
            list[str] | None, typer.Option(metavar="FILE.py:OP", help="An op of your own to offer.")
        ] = None,
        token_file: Annotated[
            Path | None, typer.Option(metavar="FILE", help="Holds the token. Or set GPUEMU_TOKEN.")
        ] = None,
        tls_cert: Annotated[Path | None, typer.Option(metavar="FILE", help="Serve HTTPS.")] = None,
        tls_key: Annotated[Path | None, typer.Option(metavar="FILE", help="The certificate's key.")] = None,
        allow_http: Annotated[
            bool,
            typer.Option("--allow-http", help="Do without TLS: a proxy or the network protects the traffic."),
        ] = False,
        max_body: Annotated[float, typer.Option(metavar="MIB", help="For one request.")] = _USUAL.body >> 20,
        max_store: Annotated[float, typer.Option(metavar="MIB", help="For all failures.")] = _USUAL.store
        >> 20,
        max_elements: Annotated[int, typer.Option(metavar="N", help="For one case.")] = _USUAL.elements,
        jobs: Annotated[int, typer.Option(metavar="N", help="Requests worked on at once.")] = _USUAL.jobs,
        queue: Annotated[int, typer.Option(metavar="N", help="Requests that may wait.")] = _USUAL.queue,
        patience: Annotated[
            float, typer.Option(metavar="SECONDS", help="How long a client may fall silent.")
        ] = _USUAL.patience,
    ) -> None:
        """Hand out cases, judge outputs and collect live failures over HTTP."""
        limits = Limits.parse(max_body, max_store, max_elements, jobs, queue, patience)
        config = load_config(host, port, token_file, tls_cert, tls_key, limits, allow_http)
        require_extra("serve", *_NEEDED)
        from gpuemu_serve.server import run

        run(config, op or ())


@hookimpl
def gpuemu_live_failure(path: Path) -> None:
    if os.environ.get(SERVER, "").strip():
        from gpuemu_serve.sender import send_later

        send_later(path)


@hookimpl
def gpuemu_worker_started() -> None:
    # A mistyped address should show at start-up, not at the first failure. No import here: the program may be forking.
    if (line := _reporting()) and not line.works:
        LOG.error("failures will not be sent: %s", line.detail)


@hookimpl
def gpuemu_doctor() -> list[Capability]:
    return [probed("serve", require_extra, "serve", *_NEEDED), *filter(None, [_reporting()])]


def _reporting() -> Capability | None:
    if not os.environ.get(SERVER, "").strip():
        return None
    return probed("sending failures", lambda: f"to {destination().url}")
