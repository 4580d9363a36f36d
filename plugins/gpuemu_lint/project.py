"""A project's `[tool.gpuemu.lint]` table."""

from __future__ import annotations

import glob
import os
from dataclasses import dataclass, field
from pathlib import Path

from gpuemu_core.sdk.basics import Names, UsageError, parse_document
from gpuemu_core.sdk.campaigns import load_settings
from gpuemu_lint.policy import FORMAT, Policy, PolicyTable

BASELINES_FOLDER = "lint-baselines"


@dataclass(frozen=True, kw_only=True)
class _Table(PolicyTable):
    rules: Names = ()
    baselines: Names = ()


@dataclass(frozen=True)
class Project:
    root: Path
    policy: Policy = field(default_factory=Policy)
    rule_files: tuple[Path, ...] = ()
    baseline_globs: tuple[str, ...] = ()

    def baselines(self) -> list[Path]:
        found: list[Path] = []
        for pattern in self.baseline_globs or [f"{BASELINES_FOLDER}/**/*.json"]:
            names = sorted(glob.glob(pattern, root_dir=self.root, recursive=True))
            if self.baseline_globs and not names:
                raise UsageError(f"baselines in [tool.gpuemu.lint] names {pattern!r}, which matches no file")
            found += [Path(os.path.relpath(self.root / name)) for name in names]
        return list(dict.fromkeys(found))


def find_project(start: Path) -> Project:
    settings = load_settings(start)
    root, given = settings.root, {"format": FORMAT, **settings.tables.get("lint", {})}
    table = parse_document(_Table, given, f"{root / 'pyproject.toml'}, [tool.gpuemu.lint]", FORMAT)
    return Project(root, table.policy(), tuple(root / name for name in table.rules), table.baselines)
