"""Attaching torch extensions to an emulated session."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from gpuemu_core.sdk.basics import when_imported
from gpuemu_cuda.extensions import failures, prebuilt
from gpuemu_cuda.extensions.builder import take_over
from gpuemu_device.patches import PatchSet
from gpuemu_device.recording import Recording

_PATCHES = PatchSet(prebuilt.patches(), may_linger=True)
when_imported("torch.utils.cpp_extension", take_over)


@contextmanager
def attached(session: Recording) -> Iterator[None]:
    prebuilt.notice_imports()
    with _PATCHES, failures.reported(session):
        yield
