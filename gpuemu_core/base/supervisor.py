"""A small process that runs one command and sees that nothing the command started outlives it.

It starts the command on the first byte of standard input and cleans up when that pipe closes, so it also
cleans up when gpuemu is killed outright. As a subreaper it inherits daemons that fork away from their
parents. It runs as a script under `python -I -S`, and so imports only the standard library.
"""

import ctypes
import os
import select
import signal
import sys
import time

_PR_SET_CHILD_SUBREAPER = 36
GRACE_SECONDS = 10.0  # between SIGTERM and SIGKILL, as long as Docker gives


def descendants(ancestor: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                parent = int(file.read().rpartition(b")")[2].split()[1])
        except (OSError, IndexError):
            continue
        children.setdefault(parent, []).append(int(name))
    found = children.pop(ancestor, [])
    for pid in found:
        found.extend(children.pop(pid, []))
    return found


def _reap(statuses: dict[int, int]) -> bool:
    """Collect the children that have ended; returns whether any is still running."""
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return False
        if not pid:
            return True
        statuses[pid] = os.waitstatus_to_exitcode(status)


def adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)))


def end_all(grace: float) -> bool:
    """Whether every descendant of this process has ended."""
    started = time.monotonic()
    asked: set[int] = set()
    refused: set[int] = set()
    while _reap({}):
        overdue = time.monotonic() - started > grace
        left = set(descendants(os.getpid()))
        if overdue and left and left <= refused:
            print(f"gpuemu: no permission to stop process {sorted(left)}", file=sys.stderr)
            return False
        for pid in left if overdue else left - asked:
            try:
                os.kill(pid, signal.SIGKILL if overdue else signal.SIGTERM)
            except ProcessLookupError:
                continue
            except PermissionError:
                refused.add(pid)
        asked |= left
        time.sleep(0.01)
    return True


def main(grace: float, may_daemonise: bool, command: list[str]) -> int:
    adopt_orphans()
    signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    if not os.read(0, 1):
        return 0
    try:
        child = os.posix_spawnp(
            command[0],
            command,
            os.environ,
            file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
            setsid=True,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these, and that would be inherited
        )
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    statuses: dict[int, int] = {}
    try:
        while _reap(statuses) and (child not in statuses or (may_daemonise and statuses[child] == 0)):
            if 0 in select.select([0, signals], [], [])[0] or set(os.read(signals, 4096)) != {signal.SIGCHLD}:
                break
    finally:
        end_all(grace)
    status = statuses.get(child, -signal.SIGTERM)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]), sys.argv[2] == "daemon", sys.argv[3:]))
