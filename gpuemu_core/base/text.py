"""Other people's text, made safe to show."""

import re

# What GitHub's and Azure's runners take for a command: the first at a line's start, the others anywhere.
_COMMAND = re.compile(r"(^\s*:)(?=:)|(#)(?=#\[|#vso\[)")


def visible(text: object) -> str:
    """On one line, with control characters, direction marks and surrogates spelled out."""
    text = str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def inert(line: str) -> str:
    """A line that neither a terminal nor a runner obeys."""
    return _COMMAND.sub(r"\g<0> ", visible(line))
