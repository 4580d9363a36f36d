"""Commands run under the supervisor."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpuemu_core.sdk.basics import Child, ending, supervisor


class Supervised(Child):
    """A command that inherits the calling thread's placement. Leaving the block ends all that it started."""

    def __init__(
        self,
        command: Sequence[str],
        directory: str,
        log: Path,
        *,
        output: Path | None = None,
        may_daemonise: bool = False,
    ) -> None:
        self._log = log
        options = [str(supervisor.GRACE_SECONDS), "daemon" if may_daemonise else "once"]
        with log.open("ab") as errors, (output or log).open("ab") as out:
            super().__init__(
                [sys.executable, "-I", "-S", supervisor.__file__, *options, *command],
                cwd=directory,
                stdin=subprocess.PIPE,
                stdout=out,
                stderr=errors,
                bufsize=0,
            )

    def start(self) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError):  # then `status` tells how it ended
            self.process.stdin.write(b"!")

    def pids(self) -> list[int]:
        return supervisor.descendants(self.pid)

    def last_words(self) -> str:
        with self._log.open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - 2000))
            lines = file.read().decode(errors="replace").strip().splitlines()
        return f" after printing {lines[-1][-200:]!r} (see {self._log})" if lines else ""

    def ending(self) -> str:
        status = self.process.returncode
        if status - 128 in list(signal.Signals):  # as the supervisor, or a shell, passes on a signal
            status = 128 - status
        hint = ", as happens when its memory runs out" * (status == -signal.SIGKILL)
        return ending(status) + hint + self.last_words()

    def close(self) -> None:
        """The supervisor ends the command, which it gives time to shut down, and then itself."""
        assert self.process.stdin
        self.process.stdin.close()
        self.process.wait()
