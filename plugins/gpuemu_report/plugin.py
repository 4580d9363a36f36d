"""Entry point. Jinja and cryptography are imported only by what needs them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuemu_core.sdk.basics import Capability, hookimpl, probed, require_extra
from gpuemu_report.commands import keygen, verify

if TYPE_CHECKING:
    import typer


@hookimpl
def gpuemu_commands(app: typer.Typer) -> None:
    app.command()(keygen)
    app.command()(verify)


@hookimpl
def gpuemu_ci_reporter(key: Path | None) -> Callable[[Mapping[str, Any]], bytes]:
    from gpuemu_core.sdk.campaigns import Run
    from gpuemu_report.page import render

    if key is None:
        return lambda data: render(Run.from_json(data))
    require_extra("report", "cryptography")
    from gpuemu_report import keys, signatures

    private = keys.load_private(key)

    def signed(data: Mapping[str, Any]) -> bytes:
        run = Run.from_json(data)
        return signatures.sign(render(run, keys.fingerprint(private.public_key())), run, private)

    return signed


@hookimpl
def gpuemu_doctor() -> Iterator[Capability]:
    yield probed("reports", require_extra, "report", "jinja2")
    yield probed("signatures", require_extra, "report", "cryptography")
