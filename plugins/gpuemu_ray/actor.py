"""The actors on a cluster's node. Each supervises a worker process, as the command line does at home."""

from __future__ import annotations

import hashlib
import importlib.metadata
import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from gpuemu_core.sdk.campaigns import SUFFIX, Bench, Report, Store, Task, Worker
from gpuemu_core.sdk.kernels import CaseResult, Header, Job, Step

Outcome = tuple[CaseResult, bytes | None]  # with the snapshot of a new failure


class _Actor:
    def __init__(self) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="gpuemu-ray-")
        self._folder = Path(self._scratch.name)
        self._store = Store(self._folder / "store")

    def version(self) -> str:
        return importlib.metadata.version("gpuemu")

    def close(self) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        self.close()
        self._scratch.cleanup()


class BenchActor(_Actor):
    """It needs no shared disk: sources travel in each task, and snapshots in its replies."""

    def __init__(self) -> None:
        super().__init__()
        self._bench = Bench(self._store)

    def judge(self, task: Task) -> tuple[Report, bytes | None]:
        report = self._bench.judge(task)
        return report, _taken(report.stored) if report.stored else None

    def close(self) -> None:
        self._bench.close()


class NodeActor(_Actor):
    """It needs no shared disk: snapshots travel in its replies, and the project's files in `unpack`."""

    def __init__(self) -> None:
        super().__init__()
        self._worker = Worker(self._store)

    def enter(self, root: str, sources: Mapping[str, str]) -> bool:
        """Use this node's own checkout, with its compiled extensions, if it has the driver's sources."""
        try:
            for name, digest in sources.items():
                if hashlib.sha256(Path(root, name).read_bytes()).hexdigest() != digest:
                    return False
            os.chdir(root)
        except OSError:
            return False
        return True

    def unpack(self, files: Mapping[str, bytes]) -> None:
        root = self._folder / "project"
        for name, content in {"pyproject.toml": b"", **files}.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content)
        os.chdir(root)
        # Ahead of any older checkout that is installed here.
        paths = [root / "src", root, *filter(None, [os.environ.get("PYTHONPATH")])]
        os.environ["PYTHONPATH"] = os.pathsep.join(map(str, paths))

    def open(self, job: Job) -> Header:
        return self._worker.open(job)

    def run(self, step: Step) -> Outcome:
        return _with_snapshot(self._worker.run(step))

    def replay(self, snapshot: bytes) -> Outcome:
        (path := self._folder / f"replay{SUFFIX}").write_bytes(snapshot)
        return _with_snapshot(self._worker.replay(str(path)))

    def close(self) -> None:
        self._worker.close()


def _with_snapshot(case: CaseResult) -> Outcome:
    return (replace(case, stored=None), _taken(case.stored)) if case.stored else (case, None)


def _taken(path: str) -> bytes:
    snapshot = Path(path).read_bytes()
    Path(path).unlink()
    return snapshot
