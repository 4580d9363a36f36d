"""Workers forked from a process that has imported gpuemu once, since that import is most of a test's time.

They are real processes that run the real worker. Tests that start `gpuemu` as a command do not come this way.
"""

import atexit
import functools
import importlib
import json
import os
import select
import socket
import subprocess
import sys
import traceback
import types

from gpuemu_core.base import children


class Forked:
    """As much of Popen as a Worker uses."""

    def __init__(self, server, pass_fds, env=None, **ignored):
        ours, theirs = os.pipe()
        request = json.dumps([os.getcwd(), dict(env or os.environ)]).encode()
        socket.send_fds(server, [request], [*pass_fds, 2, theirs])
        os.close(theirs)
        self._news = os.fdopen(ours, "rb", buffering=0)
        self.pid, self.returncode = int(self._news.readline()), None

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._news], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired("worker", timeout)
            with self._news:
                self.returncode = int(self._news.readline())
        return self.returncode


def popen(server, command, **options):
    is_worker = "gpuemu_core.fuzz.worker" in command
    return Forked(server, **options) if is_worker else subprocess.Popen(command, **options)


@functools.cache
def fork_server(*modules):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-P", __file__, str(theirs.fileno()), *modules]
        process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
    atexit.register(lambda: (ours.close(), process.wait()))
    return ours


def fork_workers(monkeypatch, *modules):
    """For the rest of a test. The workers will have imported `modules` too."""
    forks = {**vars(subprocess), "Popen": functools.partial(popen, fork_server(*modules))}
    monkeypatch.setattr(children, "subprocess", types.SimpleNamespace(**forks))


def serve(requests, modules):
    import gpuemu  # noqa: F401 - every kernel's file imports it
    from gpuemu_core.fuzz import worker
    from gpuemu_core.plugin.hooks import hook

    hook()
    for name in ("ml_dtypes", *modules):  # A worker loads it on demand, which takes most of a second.
        importlib.import_module(name)
    while (received := socket.recv_fds(requests, 1 << 18, 4))[0]:
        if os.fork() == 0:
            supervise(worker.main, *json.loads(received[0]), *received[1])
        for descriptor in received[1]:
            os.close(descriptor)


def supervise(main, folder, variables, requests, replies, log, news):
    if (pid := os.fork()) == 0:
        os.setsid()
        os.write(news, b"%d\n" % os.getpid())
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(variables)
        sys.path[:0] = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
        os.dup2(log, 1)
        os.dup2(log, 2)
        sys.argv[1:] = map(str, (requests, replies))
        try:
            main()
        except BaseException:  # noqa: BLE001 - a forked child must never return to the server's loop
            traceback.print_exc()
        os._exit(1)
    os.close(requests)
    os.close(replies)
    os.write(news, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
