"""Loading `file.py:name`, `module:name` or a bare name, and spelling an object that way."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import operator
import re
import sys
import traceback
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from gpuemu_core.adapters import adapter_for
from gpuemu_core.base.errors import NO_SCHEMA, UsageError, missing_extra, one_line, unknown
from gpuemu_core.base.files import project_root, relative
from gpuemu_core.model.op import Op
from gpuemu_core.model.options import Options
from gpuemu_core.model.registration import registration_of, suspended
from gpuemu_core.ops import resolve_op
from gpuemu_core.plugin.device import SessionRequest
from gpuemu_core.plugin.emulation import find_engines, find_session
from gpuemu_core.project.discovery import find_by_name
from gpuemu_core.project.settings import load_settings

_EXTRAS = {"torch": ("PyTorch", "torch"), "triton": ("Triton", "triton"), "jax": ("JAX", "jax")} | {
    "tensorflow": ("TensorFlow", "tf")
}
_AN_OP = 'op = gpuemu.Op("x[B, H] -> [B, H]", reference=...)'
_NOT_PYTHON = (".cu", ".cuh", ".cpp", ".cc", ".c", ".ptx", ".cubin")
_IMPORT = re.compile(rb"^\W*(?:from|import)\s+([\w.]+(?:\s*,\s*[\w.]+)*)", re.MULTILINE)
_NEEDS_NO_GPU = {
    "gpuemu",
    "numpy",
    "ml_dtypes",
    "scipy",
    "jax",
    "tensorflow",
    "keras",
    *sys.stdlib_module_names,
}


def resolve_target(target: str) -> str:
    """A target with its file or module spelled out. Imports nothing."""
    target = re.sub(r"::(?=[\w.]+$)", ":", target.strip())  # as pytest spells it
    source, _, name = target.rpartition(":")
    if (source or name).endswith(_NOT_PYTHON):
        raise UsageError(
            f"{source or name} is not Python; name a function that calls it through torch's `load`, run a whole "
            "program with `gpuemu run`, or judge its outputs with `gpuemu cases` and `gpuemu check`"
        )
    if source and name:
        return target
    if not target.isidentifier():
        raise UsageError(
            f"{target!r} names no function; write file.py:function, module:function or a kernel's name"
        )
    found = find_by_name(load_settings(), target)
    return f"{found.path}:{found.name}"


def load_target(target: str, options: Options | None = None) -> Any:
    """What can be called as a kernel: for a class, an instance."""
    value = load_named(target, options)
    return instance_of(value, options) if needs_instance(value) else value


def needs_instance(value: object) -> bool:
    """An autograd Function is called through its class."""
    return isinstance(value, type) and not hasattr(value, "backward")


def load_named(target: str, options: Options | None = None) -> Any:
    source, _, name = resolve_target(target).rpartition(":")
    value: Any = load_module(source, options)
    for part in name.split("."):
        if not hasattr(value, part):
            public = [
                other for other, member in vars(value).items() if callable(member) or isinstance(member, Op)
            ]
            raise UsageError(f"{source}: {unknown('name', part, public)}")
        if isinstance(value, type) and inspect.isfunction(inspect.getattr_static(value, part)):
            value = instance_of(value, options)
        value = getattr(value, part)
    return value


def instance_of(kind: type, options: Options | None = None) -> Any:
    try:
        with _device_for_import(_source_file(kind.__module__), options or Options()):
            return kind()
    except Exception as error:
        raise UsageError(
            f"{kind.__name__}() cannot be built ({one_line(error)}), so there is {NO_SCHEMA}; "
            "name an instance, or a function that calls one"
        ) from error


def load_op(spelling: str, beside: str | None = None, options: Options | None = None) -> Op:
    """A built-in, `file.py:name`, or the name of an Op in the file of the target that it is `beside`."""
    if ":" in spelling.partition("(")[0]:
        op = load_target(spelling, options)
        if not isinstance(op, Op) and registration_of(op) is None:
            raise UsageError(f"{spelling} is not a gpuemu.Op; a reference needs a signature: {_AN_OP}")
        return resolve_op(op)
    ops = ops_beside(beside, options) if beside else {}
    try:
        return resolve_op(spelling)
    except UsageError as error:
        for name, op in ops.items():
            if spelling in (name, op.name):
                return op
        if ops and "(" not in spelling:
            raise UsageError(f"{error}; the kernel's file defines {', '.join(ops)}") from None
        raise


def ops_beside(target: str, options: Options | None = None) -> dict[str, Op]:
    members = vars(load_module(target.rpartition(":")[0], options))
    return {name: member for name, member in members.items() if isinstance(member, Op)}


def spell(value: object, modules: Iterable[types.ModuleType | None] = ()) -> str | None:
    """The target that loads this object in another process, if it has one."""
    own = sys.modules.get(str(getattr(value, "__module__", "")))
    dotted = str(getattr(value, "__qualname__", ""))
    if inspect.ismethod(value) and isinstance(value.__self__, type):
        owner = value.__self__
        own, dotted = sys.modules.get(owner.__module__), f"{owner.__qualname__}.{value.__name__}"
    for module in filter(None, (own, *modules)):
        names = [
            name for name, member in list(vars(module).items()) if member is value and name.isidentifier()
        ]
        with contextlib.suppress(AttributeError):
            names += [dotted] if "." in dotted and operator.attrgetter(dotted)(module) == value else []
        file = file_of(module)
        if names and file and file.endswith(".py") and not module.__name__.startswith("gpuemu"):
            name = dotted if dotted in names else names[0]
            return f"{module.__name__ if 'site-packages' in file else portable(Path(file))}:{name}"
    return None


def file_of(module: object) -> str | None:
    """Python takes `__file__` from a script that has reached its end, though checks go on after that."""
    known = getattr(module, "__dict__", {})
    return known.get("__file__") or getattr(known.get("__loader__"), "path", None)


def portable(path: Path) -> str:
    """Relative to the project where it can be, so that a stored failure works in another clone."""
    return relative(path.resolve(), project_root().resolve())


def source_hash(target: str | None) -> str | None:
    path = _source_file(target.rpartition(":")[0]) if target else None
    return hashlib.sha256(path.read_bytes()).hexdigest() if path else None


def is_file_target(source: str) -> bool:
    return source.endswith(".py") or "/" in source or "\\" in source


def _source_file(source: str) -> Path | None:
    if is_file_target(source):
        given = Path(source.replace("\\", "/")).expanduser()
        return next((path.resolve() for path in (given, project_root() / given) if path.is_file()), None)
    file = getattr(sys.modules.get(source), "__file__", None)
    local = [project_root() / base / f"{source.replace('.', '/')}.py" for base in (Path.cwd(), ".", "src")]
    return next((path for path in [*([Path(file)] if file else []), *local] if path.is_file()), None)


def load_module(source: str, options: Options | None = None) -> types.ModuleType:
    path = _source_file(source)
    if is_file_target(source) and path is None:
        nearby = [str(other) for other in Path(source).parent.glob("*.py")]
        raise unknown("file", source, nearby)
    root = project_root()
    for folder in (root / "src", root, Path.cwd()):
        _add_to_path(folder)
    try:
        with suspended(), _device_for_import(path, options or Options()):
            return _import_file(path) if path and is_file_target(source) else importlib.import_module(source)
    except UsageError as error:
        raise UsageError(f"{source}: {error}") from error
    except (Exception, SystemExit) as error:
        missing = str(error.name) if isinstance(error, ModuleNotFoundError) else ""
        if missing.partition(".")[0] in _EXTRAS:
            raise missing_extra(*_EXTRAS[missing.partition(".")[0]]) from error
        if missing and f"{source}.".startswith(f"{missing}."):
            raise unknown("module", source, [file.stem for file in Path.cwd().glob("*.py")]) from error
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        at = f" at line {lines[-1]}" if lines else ""
        raise UsageError(f"importing {source} failed{at}: {one_line(error)}") from error


@contextlib.contextmanager
def _device_for_import(path: Path | None, options: Options) -> Iterator[None]:
    """CUDA code asks about its GPU as it is imported. Other code should not wait for torch to load."""
    imports = _IMPORT.findall(path.read_bytes()) if path else [b"?"]
    tops = {name.strip().partition(".")[0] for line in imports for name in line.decode().split(",")}
    session = None
    may_use_cuda = (
        not tops <= _NEEDS_NO_GPU and options.framework in (None, "torch") and options.device != "cpu"
    )
    installed = may_use_cuda and importlib.util.find_spec("torch") and find_engines("emulated")
    if installed and adapter_for("torch").choose_device(options.device) == "emulated":
        session = find_session(SessionRequest(arch=options.arch, engine=options.engine))
    with session or contextlib.nullcontext():
        yield


class _SourceLoader(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> types.CodeType:
        # Cached bytecode is trusted by size and whole seconds, which misses a quick one-character fix.
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


def _import_file(path: Path) -> types.ModuleType:
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("__file__") == str(path):
            return module
    parts, base = [path.stem], path.parent
    while (base / "__init__.py").is_file() and base.name.isidentifier():
        parts, base = [base.name, *parts], base.parent
    _add_to_path(base)
    if len(parts) > 1:
        return importlib.import_module(".".join(parts).removesuffix(".__init__"))
    name = path.stem
    if name in sys.modules or name in sys.stdlib_module_names or not name.isidentifier():
        name = f"kernels_{hashlib.sha256(bytes(path)).hexdigest()[:10]}"
    spec = importlib.util.spec_from_file_location(name, path, loader=_SourceLoader(name, str(path)))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _add_to_path(folder: Path) -> None:
    if folder.is_dir() and str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
