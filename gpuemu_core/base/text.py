"""Other people's text, made safe to show. Whatever gpuemu prints or logs goes through here."""

from __future__ import annotations

import json
import logging
import re
import sys
from typing import Any

_COMMAND = re.compile(
    r"""
    ^\s*:(?=:)                                # GitHub
    | \#(?=\#(?:vso|teamcity)?\[)             # GitHub's ##[, Azure's ##vso[ and TeamCity's ##teamcity[
    | ^([-+~^])(?=\1\1\s)                     # Buildkite's groups
    | \[(?=\[(?:ATTACHMENT|PROPERTY)\|)       # GitLab and Jenkins, in a test's output
    """,
    re.VERBOSE,
)
LOG = logging.getLogger("gpuemu")


def visible(text: object) -> str:
    """On one line, with control characters, direction marks and surrogates spelled out."""
    text = str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def inert(line: object) -> str:
    """A line that neither a terminal nor a runner obeys."""
    return _COMMAND.sub(r"\g<0> ", visible(line))


def inert_lines(text: object) -> str:
    return "\n".join(map(inert, str(text).split("\n")))


def inert_json(data: Any, indent: int | None = None, *, allow_nan: bool = False) -> str:
    """It parses to the same values. No line of JSON begins with a string's own text."""
    return json.dumps(data, indent=indent, allow_nan=allow_nan).replace("##", "#\\u0023")


def show(text: object, *, on_stderr: bool = False) -> None:
    if stream := sys.stderr if on_stderr else sys.stdout:  # A closed one is None.
        encoding = stream.encoding or "utf-8"
        print(inert_lines(text).encode(encoding, "replace").decode(encoding), file=stream, flush=True)


def remark(text: object) -> None:
    show(f"gpuemu: {text}", on_stderr=True)


def _made_inert(record: logging.LogRecord) -> bool:
    if (safe := inert_lines(message := record.getMessage())) != message:
        record.msg, record.args = "%s", (safe,)
    return True


LOG.addFilter(_made_inert)
