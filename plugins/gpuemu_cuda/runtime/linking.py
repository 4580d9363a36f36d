"""Links compiled code against the stand-in runtime."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from pathlib import Path

from gpuemu_cuda.builds import file_digest
from gpuemu_cuda.libraries import library_of
from gpuemu_cuda.toolchain import run_compiler, toolkit

_SHIM, _CHECKS = (Path(__file__).with_name(name) for name in ("shim.cpp", "host_memory.cpp"))
_LOOK_UP = "cudaGetDriverEntryPoint"
# For a link that allows no undefined symbols: those that the shim finds in the process.
PYTHONS_SYMBOLS = [
    f"-Wl,--ignore-unresolved-symbol={name}"
    for name in sorted(set(re.findall(r"\b(Py\w+)\(", _SHIM.read_text() + _CHECKS.read_text())))
]


@functools.cache
def identity() -> list[str]:
    """For the key of whatever is linked: the stubs follow the signatures of the functions in Python."""
    sources = sorted([_SHIM, _CHECKS, *_SHIM.parent.rglob("*.py"), _SHIM.parent.with_name("libraries.py")])
    return [file_digest(path) for path in sources]


def runtime_flags(objects: Sequence[Path], folder: Path) -> list[str]:
    """What to add to the command that links these objects, of which something is built in `folder`."""
    from gpuemu_cuda.runtime.api.driver import FUNCTIONS

    listing = run_compiler(["nm", "--portability", "--extern-only", *objects])
    symbols = re.findall(r"^(\w+) (\w)\b", listing, re.M)
    needed = {name for name, kind in symbols if kind == "U"} - {name for name, kind in symbols if kind != "U"}
    if any(symbol.startswith(_LOOK_UP) for symbol in needed):
        needed.update(FUNCTIONS)
    # The driver's functions come first, for the stubs that hand them out.
    ordered = sorted(needed, key=lambda symbol: (symbol not in FUNCTIONS, symbol))
    stubs = [_stub(symbol) for symbol in ordered if library_of(symbol)]
    source, product = folder / "gpuemu_runtime.cpp", folder / "gpuemu_runtime.o"
    source.write_text("\n".join([_SHIM.read_text(), _CHECKS.read_text(), *stubs]))
    run_compiler(
        [toolkit().gxx, "-c", "-O1", "-std=c++17", "-fPIC", "-fvisibility=hidden", source, "-o", product]
    )
    source.unlink()
    return [str(product), *(f"-Wl,--wrap={name}" for name in ("memcpy", "memmove", "memset"))]


def _stub(symbol: str) -> str:
    from gpuemu_cuda.runtime.api.driver import FUNCTIONS
    from gpuemu_cuda.runtime.functions import export_of, plain_name

    export = export_of(plain_name(symbol))
    sizes = [passed.words for passed in export.passed] if export else []
    parameters = ", ".join(f"words<{size}> a{index}" for index, size in enumerate(sizes))
    values = "".join(f"a{index}.at[{at}], " for index, size in enumerate(sizes) for at in range(size))
    body = f"word all[] = {{{values}0}}; "
    for name in FUNCTIONS if symbol.startswith(_LOOK_UP) else ():
        body += f'if (!strcmp((char*)all[0], "{name}")) *(word*)all[1] = word(&{name}); '
    body += f'return forward("{symbol}", all);'
    return f'extern "C" word {symbol}({parameters}) {{ {body} }}'
