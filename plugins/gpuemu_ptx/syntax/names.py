"""The names and lines that a kernel's author knows."""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Sequence

from gpuemu_ptx.syntax.model import Function, Place
from gpuemu_ptx.syntax.signatures import declared_parameters

# nvcc puts a length and a hash of the file before a static kernel's name; unrelated edits change them.
_STATIC_PREFIX = re.compile(r"__nv_static_(\d{1,4})_")
_ANONYMOUS = re.compile(r"\(anonymous namespace\)::")
_BRACKETS = {**dict.fromkeys("<({[", 1), **dict.fromkeys(">)}]", -1)}
_LONGEST_NAME = 60
# A project's own `include` folder is the user's, so libraries are told by what they put in theirs.
_LIBRARY = re.compile(
    r"""/triton/language/ | /(?:site|dist)-packages/(?:nvidia|torch|triton)/ | ^/usr/(?:lib/gcc|include)/
    | /(?:cuda[-\d.]*|cu1\d|targets/[\w-]+)/(?:bin/+\.\./+)?include/
    | /include/(?:cccl|cub|thrust|cuda|crt|cooperative_groups|c\+\+|ATen|c10|torch)/
    | /include/(?:cuda_\w+|sm_\d+_\w+|device_\w+|vector_\w+|mma|cooperative_groups)\.h(?:pp)?$""",
    re.VERBOSE,
)


def demangle(symbol: str) -> str:
    """`ns::scale<4>(float*, int)` for its mangled name; anything else comes back as it is."""
    if prefix := _STATIC_PREFIX.match(symbol):
        symbol = symbol[prefix.end() + int(prefix[1]) + 1 :] or symbol
    library = _runtime()
    if library is None or not symbol.startswith("_Z"):
        return symbol
    status = ctypes.c_int()
    address = library.__cxa_demangle(symbol.encode(), None, None, ctypes.byref(status))
    if not address:
        return symbol
    try:
        return ctypes.string_at(address).decode(errors="replace").removeprefix("void ")
    finally:
        library.free(ctypes.c_void_p(address))


@functools.lru_cache(maxsize=4096)
def short_name(symbol: str) -> str:
    """`scan<true>` for `ns::scan<true>(int*)`, and `partial` for a static array of a function."""
    name, depth, skipping = "", 0, False
    for character in _ANONYMOUS.sub("", demangle(symbol.partition("#")[0])):
        if depth == 0 and character in ": " and not (skipping and character == " "):
            name, skipping = "", False  # so far it was a scope or the result's type
        elif depth == 0 and character == "(":
            skipping = True
        elif not skipping:
            name += character
        depth += _BRACKETS.get(character, 0)
    if len(name) > _LONGEST_NAME and "<" in name:
        return name.partition("<")[0] + "<…>"
    return name or symbol


@functools.lru_cache(maxsize=4096)
def is_library(file: str) -> bool:
    return _LIBRARY.search(file) is not None


def uses_unset_values_by_design(symbol: str) -> bool:
    """Thrust's set operations compare keys beyond those that they loaded, and then drop the outcome."""
    return symbol.startswith("_ZN6thrust") and "__set_operations" in symbol


def users_place(places: Sequence[Place]) -> Place | None:
    """Of an inlined call's frames, innermost first, the one that a kernel's author would look at."""
    return next((place for place in places if not is_library(place.file)), places[-1] if places else None)


def parameter_names(function: Function) -> tuple[str, ...]:
    """As the source declares them, where that is beyond doubt. PTX only numbers them."""
    count = len(function.parameters)
    name = short_name(function.name).partition("<")[0]
    declared = declared_parameters(function.place, name) if function.place else []
    if len(declared) != count:
        declared = [""] * count
    return tuple(known or f"argument {index}" for index, known in enumerate(declared))


@functools.cache
def _runtime() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return None
    library.__cxa_demangle.restype = ctypes.c_void_p
    return library
