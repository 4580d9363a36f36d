"""The counts of all processes that share a metrics address, in a folder of one file each."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import stat
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

Series = Mapping[tuple[str, ...], float]


class SharedCounts:
    """The system frees a lock when its holder dies, however that happens. A dead worker's file stays in the sum."""

    def __init__(self, host: str, port: int) -> None:
        """Raises OSError if there is no folder to share."""
        if os.name != "posix":
            raise OSError(errno.ENOTSUP, "this system has no file locks")
        self._folder = _private_folder(f"{host}:{port}")
        self._member = self._open("members")
        if _try_lock(self._member):  # Nobody else is alive, so these are an earlier run's.
            for path in self._folder.glob("*.json*"):
                path.unlink(missing_ok=True)
        _share_lock(self._member)
        self._server: int | None = None
        self._written: Series = {}
        self._name_file()

    def after_fork(self) -> None:
        self.resign()
        self._name_file()

    def elect(self) -> bool:
        """Whether this process is the one to serve."""
        if self._server is None:
            self._server = self._open("server")
            if not _try_lock(self._server):
                self.resign()
        return self._server is not None

    def resign(self) -> None:
        if self._server is not None:
            os.close(self._server)
            self._server = None

    def write(self, series: Series) -> None:
        if series != self._written:
            draft = self._file.with_suffix(".json-draft")
            draft.write_text(json.dumps(list(series.items())), encoding="utf-8")
            draft.replace(self._file)
            self._written = series

    def added_to(self, own: Series) -> Series:
        total = defaultdict(float, own)
        for path in self._folder.glob("*.json"):
            with contextlib.suppress(OSError, ValueError, TypeError):
                for labels, value in json.loads(path.read_bytes()) if path != self._file else ():
                    total[tuple(labels)] += value
        return total

    def _name_file(self) -> None:
        self._file = self._folder / f"{os.getpid()}-{os.urandom(4).hex()}.json"  # Process ids come again.
        self._written = {}

    def _open(self, name: str) -> int:
        return os.open(self._folder / name, os.O_CREAT | os.O_RDWR, 0o600)


def _private_folder(address: str) -> Path:
    # Containers can share a temporary folder, and yet each have its own ports.
    with contextlib.suppress(OSError):
        address += os.readlink("/proc/self/ns/net")
    folder = Path(tempfile.gettempdir(), f"gpuemu-metrics-{os.getuid()}-{zlib.crc32(address.encode()):08x}")
    folder.mkdir(0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise OSError(errno.EACCES, f"{folder} is not this user's alone")
    return folder


def _try_lock(descriptor: int) -> bool:
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _share_lock(descriptor: int) -> None:
    import fcntl

    fcntl.flock(descriptor, fcntl.LOCK_SH)
