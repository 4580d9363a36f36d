"""Which of the processes that inherit the variable are the user's program."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence


def is_watched() -> bool:
    return is_users(*command())


def is_users(program: str, arguments: Sequence[str]) -> bool:
    """Not a compiler's or multiprocessing's helper, and of gpuemu's commands only the one that runs programs."""
    path = program.replace("\\", "/")
    if os.path.basename(path).removesuffix(".exe") == "gpuemu":
        return list(arguments[:1]) == ["run"]
    return not (
        program.startswith(("gpuemu_core.", "torch._inductor.", "from multiprocessing.resource_tracker "))
        or "/torch/_inductor/" in path
    )


def is_spawned() -> bool:
    """A worker that multiprocessing started afresh, or the server that it forks them from."""
    return command()[0].startswith(("from multiprocessing.spawn ", "from multiprocessing.forkserver "))


def command() -> tuple[str, Sequence[str]]:
    """The script, module or code that Python was told to run, and its arguments."""
    words = iter(sys.orig_argv[1:])
    for word in words:
        if not word.startswith("-") or word == "-":
            return word, list(words)
        if word == "--check-hash-based-pycs":
            next(words, "")
        # Single letters can be run together, as in -um, and those that take a value can have it attached.
        at = next((at for at, letter in enumerate(word) if letter in "cmWX"), 0)
        if at and not word.startswith("--"):
            value = word[at + 1 :] or next(words, "")
            if word[at] in "cm":
                return value, list(words)
    return "", []
