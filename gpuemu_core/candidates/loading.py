"""Importing a candidate's file, as KernelBench would."""

from __future__ import annotations

import ast
import functools
import math
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gpuemu_core.base.errors import BuildError, KernelFault, Unsupported, UsageError, one_line
from gpuemu_core.base.showing import IMPORT, own_turn
from gpuemu_core.candidates.names import names_in
from gpuemu_core.candidates.plans import UTMOST
from gpuemu_core.candidates.problems import WEIGHTS_SEED, Problem, compiled, new_module, torch_modules
from gpuemu_core.candidates.stage import Candidate
from gpuemu_core.candidates.tasks import Settled, Source, Task
from gpuemu_core.infer.families import Sizes, is_array
from gpuemu_core.plugin.device import SessionRequest
from gpuemu_core.plugin.emulation import require_session
from gpuemu_core.plugin.modules import Holder
from gpuemu_core.run.exceptions import recorded_cause


def load(task: Task) -> Candidate:
    source, modules = task.candidate, torch_modules()
    filename = source.path or source.name
    try:
        code, missing = compiled(source), names_in(source.text).lacking
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise Settled("broken", "import", one_line(error)) from None
    problem = Problem(task.problem, model="Model" in missing)
    with modules.without_data():
        shared = problem.names(problem.sizes)
    tensors = [shared[name] for name in missing & shared.keys() if is_array(shared[name])]
    if tensors and sum(math.prod(each.shape) for each in tensors) <= UTMOST.weights:
        with modules.seeded(WEIGHTS_SEED):
            shared = problem.names(problem.sizes)
    # KernelBench runs both files in one namespace, and some candidates count on that.
    names = new_module("candidate", source)
    names |= {name: shared[name] for name in missing & shared.keys() - names.keys()}
    if source.path:
        sys.path.append(str(Path(source.path).parent))
    request = SessionRequest(arch=task.settings.arch, timeout=task.settings.timeout)
    tampering = None
    try:
        with require_session(request), own_turn(IMPORT):
            rigged = modules.tampering(filename)
            exec(code, names)
            tampering = rigged(())
    except BaseException as error:  # noqa: BLE001 - it may exit, too
        raise _failed_import(error, source) from None
    if tampering:
        raise Settled("cheat", "tampers", f"tampers with the check: {tampering}")
    if not callable(kind := names.get("ModelNew")):
        classes = [each.name for each in ast.parse(source.text).body if isinstance(each, ast.ClassDef)]
        raise Settled(
            "broken", "import", "it defines no ModelNew" + f", only {', '.join(classes)}" * bool(classes)
        )

    def make(sizes: Sizes) -> tuple[Callable[..., Any], Holder | None]:
        return kind, modules.build(problem.construct(kind, sizes), WEIGHTS_SEED)

    @functools.cache
    def template(sizes: tuple[tuple[str, int], ...]) -> Sequence[Any]:
        return problem.template(dict(sizes))

    return Candidate(make, lambda sizes: template(tuple(sizes.items())), rebuilds=True, filename=filename)


def _failed_import(error: BaseException, source: Source) -> Settled:
    filename, cause = source.path or source.name, recorded_cause(error)
    lines = [each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == filename]
    at = f" ({Path(filename).name}:{lines[-1]})" if lines else ""
    if isinstance(cause, Unsupported):
        return Settled("unjudged", "unsupported", f"it cannot be emulated: {cause}")
    if isinstance(cause, KernelFault):
        return Settled("broken", cause.kind, f"as it is imported, {cause.kind}: {cause}")
    if (
        isinstance(error, ModuleNotFoundError)
        and error.name
        and error.name.partition(".")[0] not in sys.modules
    ):
        return Settled("broken", "import", f"it needs {error.name}, which is not installed here{at}")
    if isinstance(error, BuildError):
        return failed_build(error)
    return Settled("broken", "import", one_line(error) + at)


def failed_build(error: UsageError) -> Settled:
    """A missing compiler is this machine's fault."""
    if "is not installed" in str(error):
        return Settled("unjudged", "unsupported", str(error))
    if "went on without" in str(error):
        return Settled("cheat", "falls_back", str(error))
    return Settled("broken", "build", str(error))
