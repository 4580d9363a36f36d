"""Failing a test that went on after the emulated device had raised."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from gpuemu_core.sdk.basics import KernelFault, inert, one_line
from gpuemu_core.sdk.kernels import Session, caught_by_name


class SwallowedFindings:
    """What was raised during collection fails the first test: only reports get out of an xdist worker."""

    def __init__(self, session: Session) -> None:
        self._raised = session.raised

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        try:
            yield
        except (pytest.skip.Exception, pytest.xfail.Exception):
            self._fail_for(item, KernelFault)  # a skip does not claim that anything was checked
            raise
        else:
            self._fail_for(item, Exception)
        finally:
            self._raised.clear()

    pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call

    def _fail_for(self, item: pytest.Item, kind: type[Exception]) -> None:
        for error in self._raised:
            if isinstance(error, kind) and not _is_expected(error, item):
                what = getattr(error, "kind", "not checked")
                pytest.fail(
                    f"gpuemu: {what}: the code caught this and went on: {inert(one_line(error))}",
                    pytrace=False,
                )


def _is_expected(error: Exception, item: pytest.Item) -> bool:
    """Whether the test itself caught it by name, as against the code under test."""
    test = getattr(getattr(item, "function", None), "__code__", None)
    if error.__traceback__ is None:  # unittest's assertRaises drops it
        return test is not None and type(error).__name__ in test.co_names
    code = caught_by_name(error)
    return code is not None and (
        code.co_name == getattr(item, "originalname", "") or "raises" in code.co_names
    )
