"""What opening a session means on either device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from gpuemu_core.sdk.kernels import find_engines
from gpuemu_device.patches import PatchSet
from gpuemu_device.recording import NOT_THE_USER, Recording, inside
from gpuemu_device.torch_cuda import dynamo

_PATCHES = PatchSet([], may_linger=True)
_PATCHES.on_import("torch._dynamo.eval_frame", dynamo.patches)


@contextmanager
def opened(session: Recording) -> Iterator[None]:
    with _PATCHES, inside(session), ExitStack() as attached:
        for engine in find_engines(session.request.device):
            NOT_THE_USER.update(engine.packages)
            attached.enter_context(engine.attach(session))
        yield
