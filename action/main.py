"""The steps of the GitHub Action. Inputs arrive in the environment, and no shell ever sees them."""

from __future__ import annotations

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import urllib.parse
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
MAX_SNAPSHOT_BYTES = 500 << 20
_STATUSES = {0: "pass", 1: "fail", 3: "inconclusive"}
_SETS_UP_LATER_STEPS = ("GITHUB_ENV", "GITHUB_PATH", "GITHUB_OUTPUT", "GITHUB_STATE")


class BadInput(Exception):
    pass


def install() -> int:
    extras = [] if _is_merge() else _input("extras").replace(",", " ").split()
    if not all(re.fullmatch(r"\w[\w-]*", extra) for extra in extras):
        raise BadInput("extras must be names, such as triton,jax")
    wanted = [f"{CHECKOUT}[{','.join([*extras, 'report'])}]", *([] if _is_merge() else _words("install"))]
    return _run(["pip", "install", "--quiet", "--no-cache-dir", *wanted])


def check() -> int:
    temporary, name = Path(os.environ["RUNNER_TEMP"]), _input("artifact_name") or "gpuemu"
    if not re.fullmatch(r"\w[\w. -]*", name):
        raise BadInput("artifact-name may hold only letters, digits, spaces, dots, dashes and underscores")
    shards = temporary / f"{name}-shards"
    if _is_merge():
        command = ["merge", str(shards)]
    else:
        command = [
            "ci",
            *(f"--{option}={_input(option)}" for option in ("budget", "shard") if _input(option)),
        ]
        if _input("shard"):
            name += "-shard-" + "-of-".join(re.findall(r"[0-9]+", _input("shard")))

    folder = Path(tempfile.mkdtemp(prefix="gpuemu-", dir=temporary))
    started = folder.stat().st_mtime
    result = folder / "result.json"
    command += [f"--output={result}", f"--junit={folder / 'junit.xml'}", f"--report={folder / 'report.html'}"]
    command += _words("args")
    _set_outputs(folder=str(folder), artifact=name)
    status = _run_to_its_end(["gpuemu_start", *command])
    if (elsewhere := _own_output()) and elsewhere.is_file() and elsewhere.stat().st_mtime >= started:
        shutil.copyfile(elsewhere, result)
    if not result.exists():
        _set_outputs(status="error")
        return status
    _set_outputs(status=_STATUSES.get(status, "error"), ended="true")
    _keep(sorted(shards.rglob("*.safetensors")) if _is_merge() else _snapshots(result), folder / "failures")
    return status


def _own_output() -> Path | None:
    """Where `args` sends the JSON, in place of the Action's folder."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--output", "-o", type=Path, nargs="?")
    return parser.parse_known_args(_words("args"))[0].output


def sign() -> int:
    """Writes the report again from the run's JSON. It loads no plugin, since one may be the project's."""
    key_text = os.environ.pop("INPUT_SIGNING_KEY")
    from gpuemu_core.base.errors import UsageError
    from gpuemu_core.base.files import write_atomically
    from gpuemu_core.base.text import inert
    from gpuemu_core.ci.model import read_run
    from gpuemu_report.plugin import gpuemu_ci_reporter

    folder = Path(_input("folder"))
    _set_outputs(status="error")
    try:
        with tempfile.TemporaryDirectory(dir=os.environ["RUNNER_TEMP"]) as private:
            (key := Path(private, "signing-key")).write_text(key_text, encoding="utf-8")
            signed = gpuemu_ci_reporter(key)
        write_atomically(folder / "report.html", signed(read_run(folder / "result.json").to_json()))
    except UsageError as error:
        raise BadInput(f"the report is not signed: {inert(error)}".replace("%", "%25")) from None
    _set_outputs(status="")
    return 0


def _snapshots(result: Path) -> list[Path]:
    """Every kernel's plainest failure comes before any kernel's second, in case they do not all fit."""
    from gpuemu_core.base.files import project_root

    kernels = json.loads(result.read_bytes())["kernels"]
    ranked = [
        (n, case["stored"]) for each in kernels for n, case in enumerate(each["failures"]) if case["stored"]
    ]
    return [project_root() / stored for _, stored in sorted(ranked)]


def _keep(snapshots: list[Path], folder: Path) -> None:
    room = MAX_SNAPSHOT_BYTES
    for snapshot in filter(Path.is_file, snapshots):
        if (size := snapshot.stat().st_size) <= room:
            folder.mkdir(exist_ok=True)
            shutil.copyfile(snapshot, folder / snapshot.name)
            room -= size
        else:
            name = urllib.parse.quote(snapshot.name)
            print(f"{name} is not uploaded: the snapshots would exceed {MAX_SNAPSHOT_BYTES >> 20} MiB")


def _run_to_its_end(module_and_arguments: list[str]) -> int:
    """Nothing that a kernel starts may live to see the key, or set up the step that has it."""
    env = {name: value for name, value in os.environ.items() if name not in _SETS_UP_LATER_STEPS}
    if sys.platform != "linux":
        return _run(module_and_arguments, env)
    from gpuemu_core.base import supervisor

    supervisor.adopt_orphans()
    try:
        return _run(module_and_arguments, env)
    finally:
        if not supervisor.end_all(grace=0):
            raise BadInput("a kernel left a process that cannot be stopped")


def _run(module_and_arguments: list[str], env: dict[str, str] | None = None) -> int:
    # One stream, so that the runner meets `stop-commands` before whatever the kernels print.
    return subprocess.call(
        [sys.executable, "-P", "-m", *module_and_arguments], stderr=subprocess.STDOUT, env=env
    )


def _input(name: str) -> str:
    return os.environ.get(f"INPUT_{name.upper()}", "").strip()


def _is_merge() -> bool:
    if (text := _input("merge").lower()) not in ("", "true", "false"):
        raise BadInput("merge must be true or false")
    return text == "true"


def _words(name: str) -> list[str]:
    try:
        return shlex.split(_input(name))
    except ValueError as error:
        raise BadInput(f"{name} cannot be split into words: {error}") from None


def _set_outputs(**values: str) -> None:
    with open(os.environ["GITHUB_OUTPUT"], "a", encoding="utf-8") as file:
        file.writelines(f"{name}={value}\n" for name, value in values.items())


if __name__ == "__main__":
    try:
        if sys.version_info < (3, 11):  # noqa: UP036 - the workflow chooses this Python
            raise BadInput("Python 3.11 or newer is needed; set python-version")
        sys.exit({"install": install, "check": check, "sign": sign}[sys.argv[1]]())
    except BadInput as problem:
        print(f"::error title=gpuemu::{problem}")
        sys.exit(2)
