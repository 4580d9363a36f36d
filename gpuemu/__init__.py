"""Catch silently wrong GPU kernels before they ship."""

from gpuemu import domains, strategies
from gpuemu_core.base.errors import KernelFault, UsageError, ValidationError
from gpuemu_core.base.imports import when_imported as _when_imported
from gpuemu_core.candidates.api import compare
from gpuemu_core.exchange.check import check
from gpuemu_core.fuzz.api import fuzz, load
from gpuemu_core.fuzz.assertions import assert_valid
from gpuemu_core.infer.examples import infer_op
from gpuemu_core.inputs.case import Case
from gpuemu_core.live.decorator import flush, validate
from gpuemu_core.live.tallies import stats
from gpuemu_core.live.watch import install as _watch
from gpuemu_core.model.op import Op
from gpuemu_core.model.results import Result
from gpuemu_core.model.verdict import Verdict
from gpuemu_core.plugin.emulation import emulate
from gpuemu_core.plugin.hooks import hook as _hook
from gpuemu_core.plugin.hooks import hookimpl

__all__ = [
    "Case",
    "KernelFault",
    "Op",
    "Result",
    "UsageError",
    "ValidationError",
    "Verdict",
    "assert_valid",
    "check",
    "compare",
    "domains",
    "emulate",
    "flush",
    "fuzz",
    "hookimpl",
    "infer_op",
    "load",
    "stats",
    "strategies",
    "validate",
]

# Where gpuemu is on the path without being installed, no .pth file has done this.
_watch()
# Extensions are often built as a file is imported, before any kernel is checked.
_when_imported("torch.utils.cpp_extension", lambda builder: _hook().gpuemu_torch_extensions(builder=builder))
