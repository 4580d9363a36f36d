"""Where the server listens, who may use it, and how much they may ask."""

from __future__ import annotations

import ipaddress
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta

from gpuemu_core.sdk.basics import Count, UsageError, parse_value, read_text

SERVER, TOKEN = "GPUEMU_SERVER", "GPUEMU_TOKEN"
DEFAULT_PORT = 8377
_TOKEN = re.compile(r"[!-~]{16,512}")
_Positive = Annotated[float, Meta(gt=0, le=2**60, description="a positive number")]


@dataclass(frozen=True)
class Limits:
    body: int = 64 << 20
    store: int = 4096 << 20
    elements: int = 1 << 24  # in one case, counting what its reference builds on the way
    jobs: int = 2
    queue: int = 14
    patience: float = 3.0

    @classmethod
    def parse(
        cls, body_mib: float, store_mib: float, elements: int, jobs: int, queue: int, patience: float
    ) -> Limits:
        given = {"max-body": body_mib, "max-store": store_mib, "max-elements": elements, "jobs": jobs}
        for name, value in {**given, "patience": patience}.items():
            parse_value(value, _Positive, f"--{name}")
        parse_value(queue, Count, "--queue")
        return cls(int(body_mib * 2**20), int(store_mib * 2**20), elements, jobs, queue, patience)


@dataclass(frozen=True)
class Config:
    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    token: str | None = field(default=None, repr=False)
    certificate: Path | None = None
    key: Path | None = None
    limits: Limits = Limits()


def load_config(
    host: str, port: int, token_file: Path | None, certificate: Path | None, key: Path | None, limits: Limits
) -> Config:
    """Refuses an open server before any name is looked up or any socket is made."""
    host = host.strip().strip("[]").lower()
    token = checked_token(read_text(token_file), str(token_file)) if token_file else token_from_environment()
    if token is None and not is_loopback(host):
        raise UsageError(
            f"listening on {host or 'every address'!r} needs a token: set {TOKEN} or pass --token-file"
        )
    if not 0 <= port < 1 << 16:
        raise UsageError(f"--port must be from 0 to 65535, not {port}")
    if key and not certificate:
        raise UsageError("--tls-key needs --tls-cert")
    # What "localhost" resolves to is the resolver's choice, and this must be ours.
    return Config("127.0.0.1" if host == "localhost" else host, port, token, certificate, key, limits)


@dataclass(frozen=True)
class Destination:
    url: str
    token: str | None = field(repr=False)


def destination() -> Destination:
    text = os.environ.get(SERVER, "").strip()
    try:
        parts = urlsplit(text)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.username or parts.password or parts.query or parts.fragment or " " in text:
        raise UsageError(f"{SERVER} must be a plain address such as http://collector:8377")
    return Destination(text.rstrip("/"), token_from_environment())


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def token_from_environment() -> str | None:
    text = os.environ.get(TOKEN, "")
    return checked_token(text, TOKEN) if text.strip() else None


def checked_token(text: str, source: str) -> str:
    if not _TOKEN.fullmatch(token := text.strip()):
        raise UsageError(
            f"the token in {source} must be 16 to 512 ASCII characters without spaces; "
            "`openssl rand -hex 32` makes one"
        )
    return token
