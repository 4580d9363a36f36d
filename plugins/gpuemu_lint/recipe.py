"""What to lint and how to build it. A baseline keeps its recipe, so that it can be checked alone."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import Any

from gpuemu_core.sdk.basics import UsageError
from gpuemu_lint.architectures import parse_arch

MAX_THREADS = 1024


@dataclass(frozen=True)
class Recipe:
    target: str = ""
    arch: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()
    threads: int = 0
    nvcc_flags: str = ""
    op: str = ""
    dtypes: tuple[str, ...] = ()
    dims: tuple[str, ...] = ()
    grad: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "arch", tuple(dict.fromkeys(map(parse_arch, self.arch))))
        if not 0 <= self.threads <= MAX_THREADS:
            raise UsageError(f"threads must be from 1 to {MAX_THREADS}, not {self.threads}")

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value}

    def over(self, recorded: Recipe) -> Recipe:
        """This recipe, with whatever it leaves out taken from a baseline's."""
        return replace(recorded, **self.given())
