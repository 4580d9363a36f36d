"""The one way to isolate a process."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gpuemu_core.base.children import Ended, Server, ending
from gpuemu_core.base.errors import UsageError

OBEDIENT = """
import os, time
from gpuemu_core.base.children import serve
from gpuemu_core.base.errors import UsageError

def handle(request, note):
    if request == "refuses":
        raise UsageError("not that")
    if request.startswith("forks") and (pid := os.fork()) == 0:
        time.sleep(600)
    if request == "forks and dies":
        os._exit(7)
    if request == "hangs":
        note("working")
        time.sleep(600)
    return pid if request == "forks" else os.getpid()

serve(handle)
"""


@pytest.fixture(autouse=True)
def obedient(tmp_path, monkeypatch):
    (tmp_path / "obedient.py").write_text(OBEDIENT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


def ends(pid):
    for _ in range(1000):
        try:
            if ") Z" in Path(f"/proc/{pid}/stat").read_text():
                return True
        except (FileNotFoundError, ProcessLookupError):
            return True
        time.sleep(0.01)
    return False


def test_it_answers_and_closing_ends_all_that_it_started():
    with Server("obedient") as server:
        with pytest.raises(UsageError, match="not that"):
            server.ask("refuses")
        forked = server.ask("forks")
    assert ends(forked) and ends(server.pid)


def test_a_death_is_noticed_though_a_fork_holds_the_pipe():
    with Server("obedient") as server, pytest.raises(Ended, match="exited with status 7"):
        server.ask("forks and dies")


def test_a_deadline_ends_the_wait():
    with Server("obedient") as server, pytest.raises(Ended, match="deadline"):
        server.ask("hangs", lambda note: 0.05)


def test_it_dies_with_its_parent():
    script = (
        "import os; from gpuemu_core.base.children import Server\n"
        "server = Server('obedient'); print(server.pid, flush=True); server.ask('hangs', lambda note: os._exit(0))"
    )
    assert ends(int(subprocess.check_output([sys.executable, "-c", script])))


def test_a_signal_without_a_name_has_its_number():
    assert (ending(-11), ending(-40)) == ("was killed by SIGSEGV", "was killed by signal 40")
