"""Choosing how a captured launch is judged."""

from __future__ import annotations

from gpuemu_core.sdk.kernels import Verdict
from gpuemu_core.sdk.live import Request
from gpuemu_triton.live.capture import Launched


def judge_launch(request: Request, dependent: set[str], launched: Launched) -> Verdict:
    """On the worker, which also pays for these imports."""
    from gpuemu_triton.live import in_part, roles, written

    launched = launched.renamed({source.text: name for name, source in request.sources.items()})
    analysis = roles.analyse(launched)
    if request.is_bare:
        return in_part.judge_bare(launched, analysis)
    seen = roles.observation(launched, analysis)
    return written.judge_written(launched, analysis, seen, request, dependent)
