"""The process in which the command line runs kernels. isolation.py starts it and sends the requests."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from gpuemu_core.base.children import serve
from gpuemu_core.fuzz import shrinking
from gpuemu_core.fuzz.campaign import Campaign
from gpuemu_core.model.options import Job
from gpuemu_core.model.verdict import Verdict
from gpuemu_core.store.failures import Store

_MALLOC_SETTINGS = {-1: 128 << 20, -3: 32 << 20}  # M_TRIM_THRESHOLD, M_MMAP_THRESHOLD
_COMPILER_POLL, _LONGEST_COMPILE = 0.25, 900.0
_COMPILERS = (
    "<frozen importlib._bootstrap>",
    "torch/_dynamo/convert_frame.py",
    "torch/_inductor/compile_fx.py",
    "torch/utils/cpp_extension.py",
    "triton/compiler/compiler.py",
    "triton/runtime/build.py",
    "gpuemu_triton/frontend.py",
    "gpuemu_device/llvm/jit.py",
    "jax/_src/compiler.py",
    "numba/core/compiler.py",
    "cupy/cuda/compiler.py",
)


class _Handler:
    _note: Callable[[bool], None]  # tells the parent whether the kernel is running

    def __init__(self) -> None:
        self._campaign: Campaign | None = None
        self._lock = threading.Lock()
        self._calling_since: float | None = None

    def handle(self, request: Mapping[str, Any], note: Callable[[bool], None]) -> Any:
        self._note = note
        action, argument = request["do"], request["argument"]
        ended = request["ended"] and Verdict.from_json(request["ended"])
        if action == "open":
            job, store = Job.from_json(argument), Store(Path(request["store"]))
            self._campaign = Campaign.load(
                job, store=store, watch=self._watch, call_first=request["call_first"], first_ended=ended
            )
            return self._campaign.header.to_json()
        assert self._campaign is not None
        if action in shrinking.ACTIONS:
            return shrinking.ACTIONS[action](self._campaign, argument, ended)
        # run, run_seed or replay
        return getattr(self._campaign, action)(argument, ended).to_json()

    @contextlib.contextmanager
    def _watch(self) -> Iterator[None]:
        self._set_calling(time.monotonic())
        try:
            yield
        finally:
            self._set_calling(None)

    def _set_calling(self, since: float | None) -> None:
        with self._lock:
            self._calling_since = since
            self._note(since is not None)

    def excuse_compiling(self) -> None:
        """Restarts the parent's clock while the kernel waits for a compiler, which is slow but no hang."""
        while True:
            time.sleep(_COMPILER_POLL)
            with self._lock:
                since = self._calling_since
                if since is not None and time.monotonic() - since < _LONGEST_COMPILE and _is_compiling():
                    self._note(True)


def _is_compiling() -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return any(each.f_code.co_filename.endswith(_COMPILERS) for each, _ in traceback.walk_stack(frame))


def main() -> None:
    # The oracle frees and takes the same few megabytes over and over; fresh pages cost more than its sums.
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        for setting, size in _MALLOC_SETTINGS.items():
            libc.mallopt(setting, size)
    # Advice on a default that emulation follows.
    warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")
    handler = _Handler()
    threading.Thread(target=handler.excuse_compiling, daemon=True).start()
    serve(handler.handle)


if __name__ == "__main__":
    main()
