"""For people: a table, what changed, and findings in the form that editors and CI logs link."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpuemu_core.sdk.basics import visible
from gpuemu_core.sdk.commands import aligned
from gpuemu_lint.baseline import by_architecture, toolchain_of
from gpuemu_lint.gate import Result, Row
from gpuemu_lint.instructions import WIDTHS
from gpuemu_lint.kernels import METRICS, Metrics
from gpuemu_lint.outputs import shown

_COLUMNS = {
    "registers": "registers",
    "spill st": "spill_store_bytes",
    "spill ld": "spill_load_bytes",
    "stack": "stack_bytes",
    "shared": "shared_bytes",
    "occupancy %": "occupancy",
    "SASS": "sass.instructions",
    "tensor": "sass.tensor_core",
    "fp64": "sass.fp64",
}


def render(result: Result, *, every_metric: bool = False) -> str:
    lines: list[str] = []
    for arch, kernels in by_architecture([row.kernel for row in result.rows]).items():
        rows = [row for row in result.rows if row.kernel.arch == arch]
        tools = ", ".join(f"{tool} {version}" for tool, version in toolchain_of(kernels).items())
        against = f" against {result.baseline.path}" if result.baseline else ""
        lines += [f"{result.target} for {arch} ({tools}){against}", "", *_overview(rows), ""]
        for row in rows:
            if every_metric or row.changes:
                lines += [*_details(row, every_metric), ""]
    lines += [*roll_call(result), *(f"note: {note}" for note in result.notes), *_findings(result)]
    # A rule's message must not begin a line of its own, where it could pass for a finding or a verdict.
    return "\n".join(map(visible, [*lines, f"{result.status.upper()}: {summary(result)}"]))


def summary(result: Result) -> str:
    levels = Counter(finding.level for finding in result.findings)
    counts = [_plural(len(result.rows), "kernel"), *(_plural(levels[n], n) for n in ("error", "warning"))]
    if result.cached:
        counts.append(
            f"{result.cached} of {_plural(result.cached + result.compiled, 'build')} from the cache"
        )
    reason = f"{result.unjudged}; " if result.status == "inconclusive" else ""
    return reason + ", ".join(counts)


def _overview(rows: Sequence[Row]) -> list[str]:
    # The name goes last: it can be long, and the figures should stay in their columns.
    table = [[*_COLUMNS, "widest load", "kernel"]]
    for row in rows:
        now, then = row.kernel.metrics, row.before or row.kernel.metrics
        cells = [_change(_figure(then, name), _figure(now, name)) for name in _COLUMNS.values()]
        table.append([*cells, _change(_widest_load(then), _widest_load(now)), row.kernel.key])
    return _indented(aligned(table, to_right=range(len(table[0]) - 1)))


def _details(row: Row, every_metric: bool) -> list[str]:
    now = row.kernel.metrics
    names = [name for name in METRICS if name in row.changes or (every_metric and now.get(name))]
    if (then := row.before) is None:
        table = [[name, _figure(now, name)] for name in names]
    else:
        table = [["", "before", "after", "change"]]
        for name in names:
            change = f"{now[name] - then[name]:+.10g}" if name in row.changes else ""
            table.append([name, _figure(then, name), _figure(now, name), change])
    return [row.kernel.key, *_indented(aligned(table, to_right=(1, 2, 3)))]


def roll_call(result: Result) -> Iterator[str]:
    yield from (f"new: {row.kernel.key} ({row.kernel.arch})" for row in result.new)
    yield from (f"removed: {key} ({arch})" for arch, key in result.removed)
    yield from (
        f"renamed: {row.before_key} -> {row.kernel.key} ({row.kernel.arch})" for row in result.renamed
    )


def _findings(result: Result) -> Iterator[str]:
    several = len({row.kernel.arch for row in result.rows}) > 1
    for finding in result.findings:
        kernel = f"{finding.kernel} on {finding.arch}" if several else finding.kernel
        place = shown(finding.place, Path.cwd())
        yield f"{place}: {finding.level}: {kernel}: {finding.message} [{finding.rule}]"


def _figure(metrics: Metrics, name: str) -> str:
    return f"{metrics[name]:.10g}" if name in metrics else "?"


def _widest_load(metrics: Metrics) -> str:
    if metrics["sass.bulk_load"]:
        return "bulk"
    return next((str(bits) for bits in WIDTHS[::-1] if metrics[f"sass.global_load_{bits}"]), "-")


def _change(before: str, after: str) -> str:
    return after if before == after else f"{before} -> {after}"


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
