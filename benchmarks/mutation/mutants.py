"""Listing a kernel's mutants, and putting one in the kernel's place."""

import ast
import contextlib
from dataclasses import dataclass, field

from benchmarks.mutation.operators import OPERATORS, apply


class NotRun(Exception):
    """A mutant's change cannot run. The message is its outcome."""


@dataclass(frozen=True)
class Mutant:
    subject: str
    kernel: str
    line: int  # in the installed file
    column: int
    operator: str
    variant: str
    source: str = field(repr=False)
    # The tests of the `if`s round the site, each with the outcome that leads to it.
    guards: tuple[tuple[ast.expr, bool], ...] = field(default=(), repr=False)

    @property
    def id(self):
        return f"{self.subject} {self.kernel}:{self.line}:{self.column} {self.operator}({self.variant})"


def first_line(function):
    """Of a JITFunction's `def`, in its file."""
    starts = (at for at, line in enumerate(function.raw_src) if line.lstrip().startswith("def "))
    return function.starting_line_number + next(starts)


def mutants_of(subject, kernel, function):
    """`function` is a JITFunction."""
    tree = ast.parse(function.src).body[0]
    for name, operator in OPERATORS.items():
        for change in operator(tree):
            yield Mutant(
                subject,
                kernel,
                first_line(function) + change.site.lineno - 1,
                change.site.col_offset,
                name,
                change.variant,
                apply(function.src, change),
                tuple(_guards(tree, [edit.node for edit in change.edits])),
            )


def _guards(tree, nodes):
    def holds_all(branch):
        inside = {
            node for part in (branch if isinstance(branch, list) else [branch]) for node in ast.walk(part)
        }
        return inside.issuperset(nodes)

    for node in ast.walk(tree):
        if isinstance(node, ast.If | ast.IfExp):
            yield from [(node.test, True)] * holds_all(node.body) + [(node.test, False)] * holds_all(
                node.orelse
            )


def population(subjects):
    return [mutant for subject in subjects for mutant in subject.mutants()]


@contextlib.contextmanager
def installed(function, source):
    """Give a JITFunction other source, in memory only. What was compiled from its own is set aside."""
    original, compiled = function.src, vars(function).pop("_gpuemu_caches", {})
    function._unsafe_update_src(source)
    try:
        yield
    finally:
        function._unsafe_update_src(original)
        vars(function)["_gpuemu_caches"] = compiled


def specialisations(function):
    """The compile-time constants of each version of a JITFunction that the emulator has run."""
    return [
        {function.arg_names[path[0]]: value for path, value in kernel.src.constants.items()}
        for by_device in vars(function).get("_gpuemu_caches", {}).values()
        for kernels, *_ in by_device.values()
        for kernel in kernels.values()
    ]


def is_compiled_out(mutant, function):
    """Whether an option that the wrapper fixes keeps the site out of every version that has run."""

    def excludes(test, wanted, constants):
        try:
            return bool(eval(ast.unparse(test), dict(function.__globals__), constants)) != wanted
        except NameError:  # it is decided at run time
            return False

    versions = specialisations(function)
    return bool(versions) and all(
        any(excludes(*guard, constants) for guard in mutant.guards) for constants in versions
    )
