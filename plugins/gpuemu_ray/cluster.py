"""Joining a Ray cluster, or starting a private one that talks to nothing but this machine."""

from __future__ import annotations

import contextlib
import ipaddress
import logging
import os
import secrets
import socket
import sys
import urllib.parse
from collections.abc import Iterator
from typing import Any
from unittest import mock

from gpuemu_core.sdk.basics import UsageError, one_line

_CONNECT_SECONDS = 10
_OBJECT_STORE_BYTES = 256 << 20  # Snapshots pass through one at a time.
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Or `uv run` makes Ray install the project again.
}
# Despite its name this holds on Linux too. Without it, Ray swaps 127.0.0.1 for the address of the interface
# that routes to a public DNS server. Ray reads it as it is imported.
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_DRIVER = {"log_to_driver": False, "logging_level": logging.ERROR}


@contextlib.contextmanager
def private(cpus: int, gpus: int | None) -> Iterator[Any]:
    """`gpus=None` leaves Ray to count them, which it does through the local driver."""
    # Loopback is open to every user of the machine, and Ray runs what it is sent.
    token = (
        {}
        if "RAY_AUTH_MODE" in os.environ
        else {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    )
    with _imported({**_LOOPBACK_ONLY, **token}) as ray:
        try:
            from ray._private import accelerators, node, ray_constants

            if ray_constants.ENABLE_RAY_CLUSTER:
                raise UsageError("Ray was imported before it could be kept to loopback; give --address")
            # Told how many it has, Ray looks for none. On finding a TPU it would ask a metadata server.
            others = dict.fromkeys(accelerators.get_all_accelerator_resource_names() - {"GPU"}, 0)
            # With the dashboard and usage reporting both off, Ray still starts the dashboard's process, which
            # asks three clouds' metadata servers where it is. No setting stops that, so it is not started.
            no_dashboard = mock.patch.object(node.Node, "start_api_server", _no_api_server)
            with no_dashboard:
                context = ray.init(
                    address="local",
                    num_cpus=cpus,
                    num_gpus=gpus,
                    resources=others,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    _node_ip_address="127.0.0.1",
                    **_DRIVER,
                )
        except (ImportError, AttributeError) as error:
            why = f"Ray {ray.__version__} cannot be kept from contacting other hosts ({one_line(error)})"
            raise UsageError(f"{why}; start it yourself and give --address") from None
        yield context


@contextlib.contextmanager
def joined(address: str) -> Iterator[Any]:
    is_loopback = address != "auto" and _reach(address)
    with _imported(_LOOPBACK_ONLY if is_loopback else {}) as ray:
        try:
            context = ray.init(address=address, **_DRIVER)
        except (OSError, ValueError, RuntimeError, ImportError, ray.exceptions.RayError) as error:
            raise UsageError(f"cannot join the Ray cluster at {address}: {one_line(error)}") from None
        yield context


@contextlib.contextmanager
def _imported(variables: dict[str, str]) -> Iterator[Any]:
    # Ray prints its notices to standard output, which may be reserved for JSON.
    with mock.patch.dict(os.environ, _QUIET | variables), contextlib.redirect_stdout(sys.stderr):
        import ray

        if ray.is_initialized():
            raise UsageError("this process already uses Ray; run gpuemu as a command of its own")
        try:
            yield ray
        finally:
            ray.shutdown()


def _no_api_server(self: Any, **ignored: object) -> None:
    self._webui_url = ""


def _reach(address: str) -> bool:
    """Whether the address is this machine's. Ray itself would try a wrong one for many minutes."""
    try:
        parts = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise UsageError(f"--address must be HOST:PORT or auto, not {address!r}")
    try:
        with socket.create_connection((host, port), _CONNECT_SECONDS) as connection:
            return ipaddress.ip_address(connection.getpeername()[0]).is_loopback
    except OSError as error:
        raise UsageError(f"no Ray cluster answers at {address}: {error.strerror or error}") from None
