"""`[tool.gpuemu]` in pyproject.toml."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, TypeVar

from gpuemu_core.base.errors import UsageError, located, unknown
from gpuemu_core.base.files import project_root, read_toml
from gpuemu_core.base.settings import Names, parse
from gpuemu_core.model.options import Options
from gpuemu_core.model.pace import campaign_jobs, parse_budget

_OPTIONS = tuple(option.name for option in fields(Options))
_OWN = ("kernels", "jobs", "budget")
# Our own plugins' tables. Any other table is left to an outside plugin, unless it looks like a slip.
_TABLES = ("lint", "ci")
SINGULARS = {"dtypes": "dtype", "layouts": "layout", "dims": "dim", "constraints": "constraint"}
_SPELLINGS = {"shapes-from": "shapes_from", **{singular: plural for plural, singular in SINGULARS.items()}}
T = TypeVar("T")


def campaign_table(table: Mapping[str, Any]) -> dict[str, Any]:
    """Checked options, which may be spelt as the command line's flags are."""
    options = {_SPELLINGS.get(key, key): value for key, value in table.items()}
    Options.parse(options)
    return options


@dataclass(frozen=True)
class Settings:
    root: Path
    kernels: Names = ()
    # These two are for `gpuemu fuzz`. The gate has its own, which are shared among its kernels.
    jobs: Annotated[int | None, campaign_jobs] = None
    budget: Annotated[float | None, parse_budget] = None
    options: Mapping[str, Any] = field(default_factory=dict)
    tables: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def table(self, name: str, kind: type[T]) -> T:
        return parse(kind, self.tables.get(name, {}), f"{self.root / 'pyproject.toml'}, [tool.gpuemu.{name}]")

    def campaign_options(self, **given: Any) -> Options:
        """What is given wins over the settings, which win over the defaults."""
        return Options.parse(
            {**self.options, **{name: value for name, value in given.items() if value is not None}}
        )


def load_settings(start: Path | None = None) -> Settings:
    root = project_root(start)
    path = root / "pyproject.toml"
    tools = read_toml(path).get("tool", {}) if path.is_file() else {}
    with located(source := f"{path}, [tool.gpuemu]"):
        parts = _sorted(tools.get("gpuemu", {}) if isinstance(tools, dict) else {})
    return parse(Settings, {"root": root, **parts}, source)


def _sorted(table: object) -> dict[str, Any]:
    """The file has options and plugins' tables side by side."""
    if not isinstance(table, dict):
        raise UsageError("it must be a table")
    options, tables = {}, {}
    for key, value in table.items():
        if _SPELLINGS.get(key, key) in _OPTIONS:
            options[key] = value
        elif key not in _OWN:
            if not isinstance(value, dict) or (
                key not in _TABLES and difflib.get_close_matches(key, _TABLES)
            ):
                raise unknown("setting", key, [*_OWN, *_OPTIONS, *_TABLES])
            tables[key] = value
    own = {key: table[key] for key in _OWN if key in table}
    return {**own, "options": campaign_table(options), "tables": tables}
