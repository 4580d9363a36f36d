"""The Python in a model's answer. Every other line is left blank, so that line numbers hold."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from markdown_it import MarkdownIt

from gpuemu_core.candidates.names import Names, names_in

_THOUGHTS = re.compile(r"\A.*</think(?:ing)?>[ \t]*", re.DOTALL)
# Markdown wants a fence on a line of its own. Models also write "Here: ```python" and "```</answer>".
_BEFORE_FENCE = re.compile(r"^[^`\n]*[>:.!][ \t]*(?=```(?:python3?|py)[ \t]*$)", re.MULTILINE | re.IGNORECASE)
_AFTER_FENCE = re.compile(r"(?<=^```)[ \t]*(?:</\w+>|<\|\w+\|>)+[ \t]*$", re.MULTILINE)


@dataclass(frozen=True)
class _Block:
    start: int
    code: str
    names: Names


def unfenced(text: str, wanted: Sequence[str]) -> str:
    """`wanted` are the names that the code is there to define, the chief one first."""
    if not names_in(text).error:
        return text
    answer = _THOUGHTS.sub(lambda thoughts: "\n" * thoughts[0].count("\n"), text)
    # A draft among the thoughts counts only if the answer has no code.
    for part in (answer, text):
        if chosen := _choose(_blocks(part), wanted):
            return _laid_out(chosen)
        if wanted[0] in names_in(part).defined:
            return part
    # What is wanted is missing, which says more than a syntax error at the fence would.
    blocks = [block for block in _blocks(text) if block.names.defined]
    return _laid_out(blocks[-1:]) if blocks else text


def _blocks(text: str) -> list[_Block]:
    text = _AFTER_FENCE.sub("", _BEFORE_FENCE.sub("", text))
    # As HTML, a tag such as <answer> would swallow the fence below it.
    tokens = MarkdownIt("commonmark", {"html": False}).disable("inline").parse(text)
    return [
        _Block(token.map[0] + 1, token.content, names_in(token.content))
        for token in tokens
        if token.type == "fence" and token.map
    ]


def _choose(blocks: Sequence[_Block], wanted: Sequence[str]) -> list[_Block]:
    """The last block that defines the chief name, and those that it needs. Drafts and examples must not run."""
    chosen = [block for block in blocks if wanted[0] in block.names.defined][-1:]
    if not chosen:
        return []
    main = chosen[0].start
    others = [block for block in blocks if block.start != main]
    others.sort(key=lambda block: (block.start > main, abs(block.start - main)))
    missing = (chosen[0].names.needed | set(wanted)) - chosen[0].names.defined
    while helper := next((block for block in others if block.names.defined & missing), None):
        chosen.append(helper)
        missing = (missing | helper.names.needed).difference(*(block.names.defined for block in chosen))
    return chosen


def _laid_out(blocks: Sequence[_Block]) -> str:
    text = ""
    for block in sorted(blocks, key=lambda block: block.start):
        text += "\n" * (block.start - text.count("\n")) + block.code
    return text
