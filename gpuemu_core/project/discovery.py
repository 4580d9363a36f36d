"""Finding kernels in a project by reading its source. Nothing is imported."""

from __future__ import annotations

import ast
import contextlib
import importlib.machinery
import itertools
import json
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpuemu_core.base.errors import UsageError, unknown
from gpuemu_core.base.files import relative
from gpuemu_core.project.folders import Walk
from gpuemu_core.project.settings import Settings

MAX_FILES = 20_000
_MAX_FILE_BYTES = 4 << 20
_MOST_HOPS = 3
_MOST_FOREIGN_FILES = 5000


@dataclass(frozen=True)
class Found:
    path: Path
    name: str
    line: int
    decorated: bool  # with gpuemu.validate
    is_launched: bool = False  # a bare Triton kernel, which has no op of its own to fuzz from

    def target(self, root: Path) -> str:
        return f"{relative(self.path, root)}:{self.name}"


@dataclass(frozen=True)
class Sources:
    """What one walk of a project finds."""

    root: Path
    files: list[Path]
    left_out: dict[Path, str]  # the folders and files that are not searched, each with the reason

    def kernels(self) -> list[Found]:
        """Every one that is decorated. Raises UsageError for a file that may hide one."""
        return [each for path in self.files for each in kernels_in(path)]

    def unsearched(self) -> dict[str, str]:
        """What was left out though it may hold decorated kernels, each with the reason."""
        return {
            relative(place, self.root): reason
            for place, reason, files in self.foreign_files()
            if len(files) >= _MOST_FOREIGN_FILES
            or any(each.decorated for path in files for each in _definitions(path, b"validate"))
        }

    def foreign_files(self) -> Iterator[tuple[Path, str, list[Path]]]:
        own = set(self.files)
        for place, reason in self.left_out.items():
            files = (path for path in Walk(place, only_own=False) if path not in own)
            yield place, reason, list(itertools.islice(files, _MOST_FOREIGN_FILES))


def kernels_in(path: Path) -> list[Found]:
    return [each for each in _definitions(path, b"validate", strict=True) if each.decorated]


def find_by_name(settings: Settings, name: str) -> Found:
    """A decorated kernel of that name, or failing that any top-level function."""
    project = sources(settings)
    paths = project.files
    matches = [each for path in paths for each in _definitions(path, name.encode()) if each.name == name]
    matches = [each for each in matches if each.decorated] or matches
    if len(matches) > 1:
        listed = ", ".join(each.target(settings.root) for each in matches[:5])
        raise UsageError(f"{len(matches)} kernels are called {name!r}; name one of {listed}")
    if matches:
        return matches[0]
    for path in paths:
        _definitions(path, f"def {name}(".encode(), strict=True)
    for place, reason, files in project.foreign_files():
        for found in (
            each for path in files for each in _definitions(path, name.encode()) if each.name == name
        ):
            raise UsageError(
                f"{name!r} is only in {relative(place, settings.root)}, which is {reason}; "
                f'name it as {found.target(settings.root)}, or list its folder in `kernels`, beside "."'
            )
    everything = [each for path in paths for each in _definitions(path, b"def ")]
    names = [each.name for each in everything if each.decorated] or [each.name for each in everything]
    if not names:
        raise UsageError(f"found no kernel {name!r} under {settings.root}; name it as file.py:function")
    raise unknown("kernel", name, names)


def not_searched(place: str, reason: str) -> str:
    """With the dot, since a list of that place alone would leave out the rest of the project."""
    listed = json.dumps([".", place], ensure_ascii=False)
    return f"not searched: {place} is {reason}; if it is yours, set kernels = {listed} in [tool.gpuemu]"


def sources(settings: Settings, *, only_own: bool = True) -> Sources:
    files: dict[Path, None] = {}
    walks = [Walk(_locate(settings.root, entry), only_own=only_own) for entry in settings.kernels or (".",)]
    for path in itertools.chain(*walks):
        files[path] = None
        if len(files) > MAX_FILES:
            raise UsageError(
                f"more than {MAX_FILES:,} Python files under {settings.root}; "
                "say where to look with `kernels` in [tool.gpuemu], or name file.py:function"
            )
    starts = {walk.start for walk in walks}
    left_out = {place: why for walk in walks for place, why in walk.left_out.items() if place not in starts}
    return Sources(settings.root, list(files), left_out)


def _locate(root: Path, entry: str) -> Path:
    path = root / entry.replace("\\", "/")
    if path.exists():
        return path.resolve() if ".." in path.parts else path
    top, *rest = entry.split(".")
    search_path = [str(root), str(root / "src"), *sys.path]
    spec = importlib.machinery.PathFinder.find_spec(top, search_path) if top else None
    for base in [*(spec.submodule_search_locations or [str(spec.origin)])] if spec else []:
        inside = Path(str(base)).joinpath(*rest)
        for candidate in (inside, inside.with_suffix(".py")):
            if candidate.exists():
                return candidate
    nearby = [
        str(other.relative_to(root)) for other in path.parent.glob("[!.]*") if other.is_relative_to(root)
    ]
    raise UsageError(f"[tool.gpuemu] kernels: {unknown('path or module', entry, nearby)}")


def _definitions(path: Path, needle: bytes, *, strict: bool = False) -> list[Found]:
    try:
        source = path.read_bytes() if strict or path.stat().st_size <= _MAX_FILE_BYTES else b""
    except OSError:
        return []
    if strict and b"\0" in source and b"gpuemu" in source.replace(b"\0", b""):
        raise UsageError(f"cannot read {path}: it has zero bytes; save it as UTF-8")
    if needle not in source:
        return []
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        if strict and (b"gpuemu" in source or needle != b"validate"):
            raise UsageError(f"cannot read {path}: {error}") from None
        return []
    spellings = _validate_spellings(tree, path)

    def validates(node: ast.expr) -> bool:
        return validates(node.func) if isinstance(node, ast.Call) else ast.unparse(node) in spellings

    def scan(body: list[ast.stmt], prefix: str) -> Iterator[Found]:
        for node in _unconditional(body):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                launched = any(
                    "jit" in (text := ast.unparse(d)) and "triton" in text for d in node.decorator_list
                )
                decorated = any(map(validates, node.decorator_list))
                yield Found(path, prefix + node.name, node.lineno, decorated, launched)
            if isinstance(node, ast.ClassDef):
                yield from (member for member in scan(node.body, f"{prefix}{node.name}.") if member.decorated)
            if isinstance(node, ast.Assign | ast.AnnAssign):
                name = node.targets[0] if isinstance(node, ast.Assign) else node.target
                decorated = isinstance(node.value, ast.Call) and validates(node.value)
                decorated &= ast.unparse(name) not in spellings
                if isinstance(name, ast.Name):
                    yield Found(path, prefix + name.id, node.lineno, decorated)

    # Of a name's several definitions, a decorated one counts.
    return list(
        {each.name: each for each in sorted(scan(tree.body, ""), key=lambda each: each.decorated)}.values()
    )


def _unconditional(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements of a block, with `if`, `try` and `with` opened up."""
    for node in body:
        if isinstance(node, ast.If | ast.Try | ast.With):
            handled = [inner for handler in getattr(node, "handlers", []) for inner in handler.body]
            yield from _unconditional([*node.body, *handled, *getattr(node, "orelse", [])])
        else:
            yield node


def _validate_spellings(tree: ast.Module, path: Path, depth: int = 0) -> set[str]:
    """Names for the decorator: gpuemu's own, one that a module nearby passes on, and one with its op given."""
    spellings = {"gpuemu.validate"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            spellings |= {f"{a.asname}.validate" for a in node.names if a.name == "gpuemu" and a.asname}
        elif isinstance(node, ast.ImportFrom):
            names = [a for a in node.names if a.name in ("validate", "*")]
            if names and (node.module == "gpuemu" or _passes_it_on(node, path, depth)):
                spellings |= {a.asname or "validate" for a in names}
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.ClassDef))
    decorators = {ast.unparse(each) for node in functions for each in node.decorator_list}
    for node in _unconditional(tree.body):
        if isinstance(node, ast.Assign) and ast.unparse(getattr(node.value, "func", node.value)) in spellings:
            is_alias = not isinstance(node.value, ast.Call)
            spellings |= {name for name in map(ast.unparse, node.targets) if is_alias or name in decorators}
    return spellings


def _passes_it_on(node: ast.ImportFrom, path: Path, depth: int) -> bool:
    parts = (node.module or "").split(".")
    folders = path.parents[node.level - 1 : node.level] if node.level else path.parents
    for module in (folder.joinpath(*parts) for folder in folders if depth < _MOST_HOPS):
        for source in (Path(f"{module}.py"), module / "__init__.py"):
            with (
                contextlib.suppress(OSError, SyntaxError, ValueError),
                warnings.catch_warnings(action="ignore"),
            ):
                return "validate" in _validate_spellings(ast.parse(source.read_bytes()), source, depth + 1)
    return False
