"""The names of a function's parameters, read from its C++ source."""

from __future__ import annotations

import re
from pathlib import Path

from gpuemu_ptx.syntax.model import Place
from gpuemu_ptx.syntax.tokens import without_comments

_MAX_BYTES = 1 << 24
_MAX_LINES = 80
_BRACKETS = {**dict.fromkeys("<([{", 1), **dict.fromkeys(">)]}", -1)}
_QUALIFIERS = re.compile(
    r"\b(?:const|volatile|struct|class|enum|typename|__restrict(?:__)?|__grid_constant__)\b"
)
# A type, and then a name. Function pointers, packs and macros with arguments do not match.
_PARAMETER = re.compile(r"[\w:][\w:\s*&]*?(?:(?<!:)\s|[*&])([A-Za-z_]\w*)")
_TYPE_WORDS = frozenset({"int", "char", "short", "long", "float", "double", "unsigned", "signed", "bool"})


def declared_parameters(place: Place, function: str) -> list[str]:
    """Of the definition that stands at `place`: "" for one in doubt, and none if it is not there."""
    try:
        path = Path(place.file)
        if not path.is_file() or path.stat().st_size > _MAX_BYTES:
            return []
        lines = path.read_text(errors="replace").split("\n")[place.line - 1 :][:_MAX_LINES]
    except (OSError, ValueError):
        return []
    text = without_comments("\n".join(lines))
    # The compiler gives the line of the function's name.
    found = re.match(rf"[^\n]*?\b{re.escape(function)}\s*\(", text)
    if found is None:
        return []
    pieces, depth = [""], 0
    for character in text[found.end() :]:
        depth += _BRACKETS.get(character, 0)
        if character == "#" or (depth < 0 and character != ")"):
            return []
        if depth < 0:
            return [] if any("..." in piece for piece in pieces) else [_name(piece) for piece in pieces]
        if depth == 0 and character == ",":
            pieces.append("")
        elif depth == 0 and character != "]":
            pieces[-1] += character
    return []


def _name(parameter: str) -> str:
    found = _PARAMETER.fullmatch(
        " ".join(_QUALIFIERS.sub(" ", parameter.partition("=")[0]).replace(">", " ").split())
    )
    # A word in capitals after the type may be a macro for a qualifier.
    if found is None or found[1] in _TYPE_WORDS or "RESTRICT" in found[1]:
        return ""
    return found[1]
