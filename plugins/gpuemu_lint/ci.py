"""The project's baselines as gates of `gpuemu ci`."""

from __future__ import annotations

import functools
import os
import shlex
from pathlib import Path

from gpuemu_core.sdk.campaigns import Gate, GateFinding, GateResult
from gpuemu_lint.project import find_project


def gates(root: Path) -> list[Gate]:
    names = (Path(os.path.relpath(path, root)).as_posix() for path in find_project(root).baselines())
    return [
        Gate(
            f"lint {name}",
            functools.partial(_check, root, name),
            f"gpuemu lint --baseline {shlex.quote(name)}",
        )
        for name in names
    ]


def _check(root: Path, name: str) -> GateResult:
    from gpuemu_lint import linter
    from gpuemu_lint.outputs.text import roll_call, summary
    from gpuemu_lint.recipe import Recipe

    result = linter.run(find_project(root), Recipe(), linter.Options(), root / name)
    findings = [
        GateFinding(
            "error" if finding.level == "error" else "warning",
            f"{finding.kernel} on {finding.arch}: {finding.message} [{finding.rule}]",
            finding.place.file,
            finding.place.line,
        )
        for finding in result.findings
    ]
    findings += [GateFinding("warning", line) for line in roll_call(result)]
    return GateResult(result.status, summary(result), findings, result.unjudged or "")
