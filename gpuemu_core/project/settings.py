"""`[tool.gpuemu]` in pyproject.toml."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from gpuemu_core.base.errors import UsageError, unknown
from gpuemu_core.base.files import project_root, read_toml
from gpuemu_core.model.options import Options

_OPTIONS = tuple(option.name for option in fields(Options))
# Our own plugins' tables. Any other table is left to an outside plugin, unless it looks like a slip.
_TABLES = ("lint", "ci")


@dataclass(frozen=True)
class Settings:
    root: Path
    kernels: tuple[str, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    tables: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def campaign_options(self, **given: Any) -> Options:
        """What is given wins over the settings, which win over the defaults."""
        return Options.parse(
            {**self.options, **{name: value for name, value in given.items() if value is not None}}
        )


def load_settings(start: Path | None = None) -> Settings:
    root = project_root(start)
    path = root / "pyproject.toml"
    tools = read_toml(path).get("tool", {}) if path.is_file() else {}
    try:
        return _parse(root, tools.get("gpuemu", {}) if isinstance(tools, dict) else {})
    except UsageError as error:
        raise UsageError(f"{path}, [tool.gpuemu]: {error}") from None


def _parse(root: Path, table: Any) -> Settings:
    if not isinstance(table, dict):
        raise UsageError("it must be a table")
    options, tables = {}, {}
    kernels: Any = []
    for key, value in table.items():
        name = {"dtype": "dtypes", "layout": "layouts", "dim": "dims", "constraint": "constraints"}.get(
            key, str(key)
        )
        if name == "kernels":
            kernels = [value] if isinstance(value, str) else value
            if not isinstance(kernels, list) or not all(
                isinstance(entry, str) and entry for entry in kernels
            ):
                raise UsageError('kernels must be a list of paths or modules, such as ["src/kernels"]')
        elif name in _OPTIONS:
            options[name] = value
        elif isinstance(value, dict) and (name in _TABLES or not difflib.get_close_matches(name, _TABLES)):
            tables[name] = value
        else:
            raise unknown("setting", key, ["kernels", *_OPTIONS, *_TABLES])
    Options.parse(options)
    return Settings(root, tuple(entry.strip() for entry in kernels), options, tables)
