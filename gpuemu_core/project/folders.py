"""Which Python files under a folder are the project's own."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import re
import subprocess
import tomllib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from gpuemu_core.base.files import project_root

_SKIPPED = frozenset({"__pycache__", "build", "dist", "node_modules", "site-packages"})
_VENDORED = re.compile(r"_?(third|3rd)[-_]?party|_?vendor(ed)?|extern(als?)?|deps|submodules", re.IGNORECASE)
_SUBMODULE = re.compile(r'^\s*path\s*=\s*"?(.+?)"?\s*$', re.MULTILINE)
_BUILDERS = ("gpuemu", "poetry")  # whose table makes a project without [project]
_ANY_FILE = "a-name-that-no-rule-knows.py"
_IGNORED = "ignored by git"
SUBMODULE = "a submodule"


class Walk:
    """The Python files under `start`, which is searched whatever it is. With `only_own`, other people's are not."""

    def __init__(self, start: Path, *, only_own: bool) -> None:
        self.start, self._only_own = start, only_own
        self.left_out: dict[Path, str] = {}  # each folder with the reason, once the files have been listed

    def __iter__(self) -> Iterator[Path]:
        if self.start.is_file():
            yield self.start
            return
        repository = _Repository(self.start) if self._only_own else None
        for walked, subfolders, names in os.walk(self.start):
            folder = Path(walked)
            subfolders[:] = sorted(name for name in subfolders if _may_hold_source(folder / name))
            names = sorted(name for name in names if name.endswith(".py") and not name.startswith("."))
            if repository:
                self._leave_out(repository, folder, subfolders, names)
            yield from (folder / name for name in names)

    def _leave_out(
        self, repository: _Repository, folder: Path, subfolders: list[str], names: list[str]
    ) -> None:
        for name in list(subfolders):
            if reason := repository.foreign(folder / name):
                subfolders.remove(name)
                self.left_out[folder / name] = reason
        # As `scratch/*` does. A file that is ignored by its own name may be a generated part of the project.
        if names and repository.ignores(folder / _ANY_FILE):
            for name in [name for name in names if repository.ignores(folder / name)]:
                names.remove(name)
                self.left_out[folder / name] = _IGNORED


def _may_hold_source(folder: Path) -> bool:
    name = folder.name
    return not (name.startswith(".") or name in _SKIPPED or os.path.exists(folder / "pyvenv.cfg"))


class _Repository:
    """Git's files are read directly, since a container often has the checkout and no git that will open it."""

    def __init__(self, start: Path) -> None:
        self._start = start
        around = (start, *start.parents)
        repositories = [each for each in around if os.path.exists(each / ".git")]
        self._top = next(iter(repositories), None) or next(filter(_has_settings, around), start)
        self._rules = functools.cache(_rules_in)
        self._submodules = {self._top / path for path in _SUBMODULE.findall(_text(self._top / ".gitmodules"))}
        # Whoever names an ignored folder wants all of it.
        inside = [each for each in around if self._top in each.parents]
        self._heeds_rules = not any(self._matches(each, is_folder=True) for each in inside) and not (
            inside and self._matches(start / _ANY_FILE)
        )

    def foreign(self, folder: Path) -> str | None:
        if folder in self._submodules or os.path.isfile(folder / ".git"):
            return SUBMODULE
        if os.path.exists(folder / ".git") or (self._is_a_project(folder) and folder not in self._members):
            return "another project"
        return _IGNORED if self.ignores(folder, is_folder=True) else None

    def ignores(self, path: Path, *, is_folder: bool = False) -> bool:
        return self._heeds_rules and self._matches(path, is_folder=is_folder) and path not in self._tracked

    def _is_a_project(self, folder: Path) -> bool:
        if _has_settings(folder):
            settings = _settings(folder)
            # Packages keep such a file for their formatter alone.
            if settings.keys() != {"tool"} or any(_table(settings, "tool", n) is not None for n in _BUILDERS):
                return True
        # Any one of these alone is common in a project's own folders: a setup.py may build an extension.
        has_setup = any(os.path.isfile(folder / name) for name in ("setup.py", "setup.cfg"))
        is_vendored = any(map(_VENDORED.fullmatch, folder.relative_to(self._start).parts))
        if has_setup == is_vendored:
            return has_setup
        return any(any(folder.glob(name)) for name in ("LICEN[CS]E*", "COPYING*", "PKG-INFO"))

    @functools.cached_property
    def _members(self) -> set[Path]:
        """The packages of a workspace, which its root declares to be its own."""
        root = project_root(self._start)
        workspace = _table(_settings(root), "tool", "uv", "workspace") or {}

        def matching(key: str) -> set[Path]:
            patterns = workspace.get(key) if isinstance(workspace.get(key), list) else []
            return {root / name for each in patterns or () for name in glob.glob(str(each), root_dir=root)}

        return matching("members") - matching("exclude")

    def _matches(self, path: Path, *, is_folder: bool = False) -> bool:
        """The last rule for the path itself decides, in the nearest .gitignore that has one."""
        for folder in path.parents:
            name = path.relative_to(folder).as_posix()
            for rule, is_for_folders in reversed(self._rules(folder)):
                found = (is_folder or not is_for_folders) and rule.match_file(name)
                # With this group, pathspec has matched a folder above, which the walk has settled already.
                if found and not found.match.groupdict().get("ps_d"):
                    return bool(rule.include)
            if folder == self._top:
                break
        return False

    @functools.cached_property
    def _tracked(self) -> set[Path]:
        """Committed Python files and their folders, which no rule ignores."""
        try:
            command = ["git", "ls-files", "-z", "--", "*.py"]
            listed = subprocess.run(
                command, cwd=self._start, capture_output=True, timeout=60, check=True
            ).stdout
        except (OSError, subprocess.SubprocessError):
            return set()
        files = (PurePosixPath(os.fsdecode(name)) for name in listed.split(b"\0") if name)
        return {self._start / each for each in {each for file in files for each in (file, *file.parents)}}


def _rules_in(folder: Path) -> list[tuple[Any, bool]]:
    """Each with whether it is only for folders."""
    rules = []
    for line in f"{_text(folder / '.git/info/exclude')}\n{_text(folder / '.gitignore')}".split("\n"):
        if line := line.rstrip(" "):
            from pathspec import GitIgnoreSpec  # Most commands never need it.

            with contextlib.suppress(ValueError, re.error):  # Git passes over a malformed rule too.
                patterns = GitIgnoreSpec.from_lines([line.removesuffix("/")]).patterns
                rules += [
                    (pattern, line.endswith("/")) for pattern in patterns if pattern.include is not None
                ]
    return rules


def _has_settings(folder: Path) -> bool:
    return os.path.isfile(folder / "pyproject.toml")


def _settings(folder: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_text(folder / "pyproject.toml"))
    except tomllib.TOMLDecodeError:
        return {}


def _table(settings: Any, *keys: str) -> dict[str, Any] | None:
    for key in keys:
        settings = settings.get(key) if isinstance(settings, dict) else None
    return settings if isinstance(settings, dict) else None


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig", "surrogateescape")
    except OSError:
        return ""
