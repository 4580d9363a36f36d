"""Follows a page of the manual as its reader would.

A block with a `title` is a file to write, or a `diff` to it. A `console` block has commands and their output.
"""

import re
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
_BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)
# Times, and the last digits of results, depend on the machine.
_FRACTION = re.compile(r"\d+\.\d+(e[-+]\d+)?")


def follow(page: str, folder: Path, environment: Mapping[str, str]) -> list[int]:
    """The exit status of each command, once its output has been compared with the page's."""
    statuses = []
    for command, shown in steps(page, folder):
        done = run(command, folder, environment)
        assert shows(shown, done.stdout), f"{page} is out of date:\n$ {command}\n{done.stdout}"
        statuses.append(done.returncode)
    return statuses


def steps(page: str, folder: Path) -> Iterator[tuple[str, str]]:
    """Each command and its output, after writing the files that come before it."""
    for language, title, text in _BLOCK.findall((DOCS / page).read_text()):
        if language == "console":
            yield from re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE)
        elif language == "diff":
            source, lines = (folder / title).read_text(), text.splitlines(keepends=True)
            old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
            assert source.count(old) == 1, f"{page} changes what {title} does not have:\n{old}"
            (folder / title).write_text(source.replace(old, new))
        elif title:
            (folder / title).write_text(text)


def run(command: str, folder: Path, environment: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(["sh", "-c", command], cwd=folder, env=environment, text=True, **streams)


def shows(shown: str, output: str) -> bool:
    """Whether the output has these lines in this order. `...` stands for anything."""
    printed = (_FRACTION.sub("0.0", line).strip() for line in output.splitlines())
    for line in shown.splitlines():
        pattern = ".*".join(map(re.escape, _FRACTION.sub("0.0", line).strip().split("...")))
        if line.strip() != "..." and not any(re.fullmatch(pattern, each) for each in printed):
            return False
    return True
