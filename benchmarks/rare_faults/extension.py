"""One torch extension for all the CUDA files of a folder, since each build takes many seconds."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from torch.utils import cpp_extension


def beside(module: str) -> Any:
    """Each `NAME.cu` beside the module defines `void NAME(torch::Tensor x, torch::Tensor y)`."""
    return _built(Path(module).parent)


@functools.cache
def _built(folder: Path) -> Any:
    paths = sorted(folder.glob("*.cu"))
    return cpp_extension.load_inline(
        f"rare_faults_{folder.name}",
        cpp_sources=[f"void {path.stem}(torch::Tensor x, torch::Tensor y);" for path in paths],
        cuda_sources=[path.read_text() for path in paths],
        functions=[path.stem for path in paths],
    )
