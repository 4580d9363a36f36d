"""Workers forked from a process that has imported gpuemu once, since that import is most of a test's time.

They are real processes that run the real worker. Tests that start `gpuemu` as a command do not come this way.
"""

import json
import os
import select
import socket
import subprocess
import sys
import traceback


class Forked:
    """As much of Popen as a Worker uses."""

    def __init__(self, server, pass_fds, **ignored):
        ours, theirs = os.pipe()
        request = json.dumps([os.getcwd(), dict(os.environ)]).encode()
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


def serve(requests):
    import gpuemu  # noqa: F401 - every kernel's file imports it
    from gpuemu_core.fuzz import worker
    from gpuemu_core.plugin.hooks import hook

    hook()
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
    serve(socket.socket(fileno=int(sys.argv[1])))
