"""Decorated kernels as test items."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from gpuemu_core.sdk.basics import NO_SCHEMA, UsageError, inert, inert_lines
from gpuemu_core.sdk.campaigns import (
    OVERRIDES,
    Worker,
    drive,
    load_settings,
    not_searched,
    sources,
)
from gpuemu_core.sdk.kernels import Job

_MARK = ("gpuemu", "kernel")


@contextlib.contextmanager
def as_usage_error() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise pytest.UsageError(f"gpuemu: {inert_lines(error)}") from None


class KernelTests:
    def __init__(self) -> None:
        self._worker = Worker()
        self._outcomes: set[str] = set()

    def close(self) -> None:
        self._worker.close()

    # From reports, which under xdist reach the process that decides the exit status.
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and _MARK in report.user_properties:
            self._outcomes.add(report.outcome)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._outcomes == {"skipped"} and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._outcomes == {"skipped"}:
            message = f"gpuemu: NOT A PASS: --gpuemu-kernels checked nothing, as each kernel has {NO_SCHEMA}"
            terminalreporter.write_line(message, red=True)
        for place, why in sources(load_settings()).unsearched().items() if self._outcomes else ():
            terminalreporter.write_line(inert(f"gpuemu: {not_searched(place, why)}"))

    # First, so that -k and -m select among these too.
    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> None:
        with as_usage_error():
            settings = load_settings()
            project = sources(settings)
            found = project.kernels()
            if not found:
                left_out = "".join(f"; {not_searched(*each)}" for each in project.unsearched().items())
                raise UsageError(
                    f"--gpuemu-kernels found no @gpuemu.validate under {settings.root}{left_out}"
                )
        options = settings.campaign_options(**OVERRIDES)
        for kernel in found:
            file, _, name = kernel.target(settings.root).rpartition(":")
            job = Job(f"{kernel.path}:{name}", None, options)
            details = {"job": job, "worker": self._worker, "line": kernel.line}
            items.append(
                KernelItem.from_parent(
                    session, name=name, nodeid=inert(f"{file}::{name}"), path=kernel.path, **details
                )
            )


class KernelItem(pytest.Item):
    def __init__(self, *, job: Job, worker: Worker, line: int, **common: Any) -> None:
        super().__init__(**common)
        self._job, self._worker, self._line = job, worker, line
        self.user_properties.append(_MARK)

    def runtest(self) -> None:
        try:
            self._worker.open(self._job)
            result = drive(self._worker)
        except UsageError as error:
            if NO_SCHEMA in str(error):
                pytest.skip(inert_lines(error))
            raise pytest.fail.Exception(inert_lines(error), pytrace=False) from None
        if result.stopped:
            raise KeyboardInterrupt
        if not result.ok:
            pytest.fail(inert_lines(result), pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self._line - 1, f"gpuemu fuzz {self.name}"
