"""Keeping log lines short. What is cut from a failure's line is in its record."""

from __future__ import annotations

import logging
import re

MOST_CHARACTERS = 480  # of a line, apart from its replay command
REPLAY, CALLED = "replay with: ", "called with "
_SEPARATOR = "; "
_SHORTEST_PART = 60
_FOLDERS = re.compile(r"(?<= )/\S*/(?=[^/\s]+/[^/\s]+\.py:\d)")


def clipped(text: str, limit: int) -> str:
    """Both ends of a long name or message say more than its middle."""
    head = 2 * limit // 3
    return text if len(text) <= limit else f"{text[:head]}…{text[head - limit + 1 :]}"


def short(line: str) -> str:
    """Folders give way first, then a call's later arguments, then the longest parts. A command is never cut."""
    text, marker, command = line.partition(REPLAY)
    if len(text) <= MOST_CHARACTERS:
        return line
    text = _FOLDERS.sub("…/", text)
    excess = len(text) - MOST_CHARACTERS
    parts = [_fewer(part, excess) if part.startswith(CALLED) else part for part in text.split(_SEPARATOR)]
    for limit in range(MOST_CHARACTERS, _SHORTEST_PART, -4):
        if len(text := _SEPARATOR.join(clipped(part, limit) for part in parts)) <= MOST_CHARACTERS:
            break
    return clipped(text, MOST_CHARACTERS) + marker + command


def shorten(record: logging.LogRecord) -> bool:
    """A logger's filter."""
    if record.levelno > logging.DEBUG and len(message := record.getMessage()) > MOST_CHARACTERS:
        record.msg, record.args = "%s", ("\n".join(map(short, message.split("\n"))),)
    return True


def _fewer(arguments: str, excess: int) -> str:
    ends = [found.start() for found in re.finditer(r", (?=[^\s,\]]+=)", arguments)]
    if excess <= 0 or not ends:
        return arguments
    return arguments[: max([ends[0], *(end for end in ends if end + 3 <= len(arguments) - excess)])] + ", …"
