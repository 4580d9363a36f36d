"""A project's `[tool.gpuemu.lint]` table."""

from __future__ import annotations

import glob
import os
from dataclasses import dataclass, field
from pathlib import Path

from gpuemu_core.base.errors import UsageError, unknown
from gpuemu_core.project.settings import load_settings
from gpuemu_lint.policy import POLICY_KEYS, Policy, parse_policy, texts

BASELINES_FOLDER = "lint-baselines"
_FILE_KEYS = ("baselines", "rules")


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
    root, table = settings.root, settings.tables.get("lint", {})
    source = f"{root / 'pyproject.toml'}, [tool.gpuemu.lint]"
    try:
        for key in table.keys() - {*POLICY_KEYS, *_FILE_KEYS}:
            raise unknown("setting", key, (*POLICY_KEYS, *_FILE_KEYS))
        rule_files, baseline_globs = (
            tuple(root / name for name in texts(table, "rules")),
            texts(table, "baselines"),
        )
    except UsageError as error:
        raise UsageError(f"{source}: {error}") from None
    policy = parse_policy({key: value for key, value in table.items() if key not in _FILE_KEYS}, source)
    return Project(root, policy, rule_files, baseline_globs)
