"""The global names that a piece of Python defines and needs, found without running it."""

from __future__ import annotations

import builtins
import re
import symtable
import warnings
from dataclasses import dataclass

_DEFINITION = re.compile(r"^(?:class|def)[ \t]+(\w+)", re.MULTILINE)
_STAR_IMPORT = re.compile(r"^\s*from\s+\S+\s+import\s*\*", re.MULTILINE)


@dataclass(frozen=True)
class Names:
    defined: frozenset[str]
    needed: frozenset[str] = frozenset()
    lacking: frozenset[str] = frozenset()  # those of `needed` that no function sets either
    error: str = ""  # why it is not Python; `defined` is then a guess
    is_open: bool = False  # It imports *, which may define anything.


def names_in(text: str) -> Names:
    try:
        with warnings.catch_warnings(action="ignore"):  # such as for a bad escape in a string of CUDA
            module = symtable.symtable(text, "<source>", "exec")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        why = f"line {error.lineno or 1}: {error.msg}" if isinstance(error, SyntaxError) else repr(error)
        return Names(frozenset(_DEFINITION.findall(text)), error=why)
    defined = {each.get_name() for each in module.get_symbols() if each.is_assigned() or each.is_imported()}
    symbols, scopes = [], [module]
    for scope in scopes:
        symbols += [each for each in scope.get_symbols() if each.is_global()]
        scopes += scope.get_children()
    needed = frozenset({each.get_name() for each in symbols} - defined - vars(builtins).keys())
    lacking = needed - {each.get_name() for each in symbols if each.is_assigned() or each.is_imported()}
    return Names(frozenset(defined), needed, lacking, is_open=bool(_STAR_IMPORT.search(text)))
