"""Keeping log lines short. What is cut from a failure's line is in its record."""

from __future__ import annotations

import logging

MOST_CHARACTERS = 480  # of a line, apart from its replay command
REPLAY = "replay with: "
_SEPARATOR = "; "
_SHORTEST_PART = 40


def clipped(text: str, limit: int) -> str:
    """Both ends of a long name or message say more than its middle."""
    head = 2 * limit // 3
    return text if len(text) <= limit else f"{text[:head]}…{text[head - limit + 1 :]}"


def short(line: str) -> str:
    """The longest parts give way first, and a command is never cut."""
    text, marker, command = line.partition(REPLAY)
    if len(text) <= MOST_CHARACTERS:
        return line
    parts = text.split(_SEPARATOR)
    for limit in range(MOST_CHARACTERS, _SHORTEST_PART, -4):
        if sum(min(len(part), limit) + len(_SEPARATOR) for part in parts) <= MOST_CHARACTERS:
            break
    return (
        clipped(_SEPARATOR.join(clipped(part, limit) for part in parts), MOST_CHARACTERS) + marker + command
    )


def shorten(record: logging.LogRecord) -> bool:
    """A logger's filter."""
    if record.levelno > logging.DEBUG and len(message := record.getMessage()) > MOST_CHARACTERS:
        record.msg, record.args = "%s", ("\n".join(map(short, message.split("\n"))),)
    return True
