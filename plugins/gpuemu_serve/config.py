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

SERVER, TOKEN, ALLOW_HTTP = "GPUEMU_SERVER", "GPUEMU_TOKEN", "GPUEMU_ALLOW_HTTP"
DEFAULT_PORT = 8377
_TOKEN = re.compile(r"[!-~]{16,512}")
_YES, _NO = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")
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
    host: str,
    port: int,
    token_file: Path | None,
    certificate: Path | None,
    key: Path | None,
    limits: Limits,
    allow_http: bool = False,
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
    if not (certificate or is_loopback(host) or allow_http or allows_http()):
        raise UsageError(
            f"listening on {host or 'every address'!r} without TLS would carry the token and tensors in clear text: "
            f"pass --tls-cert, or --allow-http if a proxy or the network protects them"
        )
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
        raise UsageError(f"{SERVER} must be a plain address such as https://collector:8377")
    if parts.scheme == "http" and not (is_loopback(parts.hostname or "") or allows_http()):
        raise UsageError(
            f"{SERVER}={text} would carry the token and failures in clear text: "
            f"use https, or set {ALLOW_HTTP}=1 if a proxy or the network protects them"
        )
    return Destination(text.rstrip("/"), token_from_environment())


def allows_http() -> bool:
    text = os.environ.get(ALLOW_HTTP, "").strip()
    if text.lower() not in (*_YES, *_NO):
        raise UsageError(f"{ALLOW_HTTP} must be 1 or 0, not {text!r}")
    return text.lower() in _YES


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
