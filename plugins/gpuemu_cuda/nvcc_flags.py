"""Turns a user's flags for nvcc into those that build for the emulator."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuemu_core.sdk.basics import UsageError
from gpuemu_cuda.libraries import LINKED
from gpuemu_cuda.toolchain import OVERLAY_FLAGS
from gpuemu_device.archs import Arch

SOURCES = (".cu", ".c", ".cc", ".cpp", ".cxx")
OBJECTS = (".o", ".a", ".so")


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_TARGETS = _names("-arch --gpu-architecture -gencode --generate-code")
# gpuemu decides what is made and where, and what is linked in place of the runtime.
_OURS_WITH_VALUE = _names(
    "-code --gpu-code -o --output-file -cudart --cudart -cudadevrt --cudadevrt -compress-mode --compress-mode"
    " -Xfatbin --fatbin-options"
)
_OURS = _names("-lineinfo --generate-line-info -no-compress --no-compress -dlto --dlink-time-opt -run --run")
_NO_PROGRAM = _names(
    "-c --compile -ptx --ptx -cubin --cubin -fatbin --fatbin -E --preprocess -dc -dw -lib -M -MM"
)
_LINKING = _names("-l --library -L --library-path -Xlinker --linker-options")
_WITH_VALUE = _TARGETS | _OURS_WITH_VALUE | _LINKING | _names(
    "-I --include-path -isystem --system-include -include --pre-include -D --define-macro -U --undefine-macro"
    " -Xcompiler --compiler-options -Xptxas --ptxas-options -Xcudafe -Xnvlink -ccbin --compiler-bindir -x --x"
    " -std --std -rdc --relocatable-device-code -maxrregcount --maxrregcount -default-stream --default-stream"
    " -t --threads -O --optimize -Werror --Werror -diag-suppress --diag-suppress -optf --options-file"
    " -ftz --ftz -fmad --fmad -prec-div --prec-div -prec-sqrt --prec-sqrt"
)  # fmt: skip


@dataclass(frozen=True)
class Flags:
    compile: tuple[str, ...]  # for `nvcc -c`
    link: tuple[str, ...]  # for `g++ -shared`, after the objects
    sources: tuple[Path, ...]
    objects: tuple[Path, ...]


def split_flags(given: Sequence[str], arch: Arch) -> Flags:
    compiling: list[str] = []
    linking: list[str] = []
    files: list[Path] = []
    targets: list[str] = []
    for name, value, words in _options(given):
        if not name.startswith("-"):
            files.append(Path(name))
        elif name in _NO_PROGRAM:
            raise UsageError(f"nvcc's {name} makes nothing that can be run; leave it out")
        elif name in _TARGETS:
            targets += re.findall(r"(?:sm|compute)_(\d+[af]?)", value)[:1]
        elif name in ("-l", "--library"):
            linking += [f"-l{each}" for each in value.split(",") if not LINKED.fullmatch(each)]
        elif name in ("-L", "--library-path"):
            linking += [f"-L{value}", "-Xlinker", f"-rpath={Path(value).absolute()}"]
        elif name in _LINKING:
            linking.append(f"-Wl,{value}")
        elif name not in _OURS | _OURS_WITH_VALUE:
            compiling += words
            if name in ("-Xcompiler", "--compiler-options"):
                linking += [each for each in re.split(r"[,\s]+", value) if each in ("-fopenmp", "-pthread")]
    if strange := [path for path in files if path.suffix not in SOURCES + OBJECTS]:
        raise UsageError(f"{strange[0]} is neither a flag for nvcc nor a {', '.join(SOURCES + OBJECTS)} file")
    target = _target(targets, arch)
    debugging = {"-G", "--device-debug"} & set(compiling)
    ours = [
        f"-gencode=arch=compute_{target},code=compute_{target}",
        "--no-compress",
        *(() if debugging else ("-lineinfo",)),
        "-Xcompiler=-fPIC,-gdwarf-4,-g1",  # addr2line misplaces templates in DWARF 5
        *OVERLAY_FLAGS,
    ]
    sources = tuple(path for path in files if path.suffix in SOURCES)
    return Flags(
        (*compiling, *ours), tuple(linking), sources, tuple(path for path in files if path not in sources)
    )


def _options(given: Sequence[str]) -> Iterator[tuple[str, str, list[str]]]:
    """Each option's name, its value, and the words that spelt it."""
    words = iter(given)
    for word in words:
        name, _, value = word.partition("=")
        if word in _WITH_VALUE:
            if (following := next(words, None)) is None:
                raise UsageError(f"nvcc's {word} needs a value")
            yield word, following, [word, following]
        elif name in _WITH_VALUE:
            yield name, value, [word]
        elif word[:2] in ("-l", "-L") and word not in _OURS | _NO_PROGRAM:
            yield word[:2], word[2:], [word]
        else:
            yield word, "", [word]


def _target(targets: Sequence[str], arch: Arch) -> str:
    """The newest of them that the device could run, as the driver would choose."""
    numbers = {target: int(target.rstrip("af")) for target in targets}
    fitting = [target for target in targets if numbers[target] <= arch.capability]
    if targets and not fitting:
        least = min(numbers.values())
        raise UsageError(
            f"code for sm_{least} cannot run on the emulated {arch.name}; pass --arch sm_{least}"
        )
    return max(fitting, key=lambda target: (numbers[target], target), default=str(arch.capability))
