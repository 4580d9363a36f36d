"""Annotations and a step summary for GitHub Actions."""

from __future__ import annotations

import contextlib
import os
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from gpuemu_core.base.text import visible
from gpuemu_core.ci.model import LABELS, Entry, Run
from gpuemu_core.ci.outputs.text import details, log, now_passes
from gpuemu_core.project.discovery import not_searched
from gpuemu_core.project.folders import SUBMODULE

# GitHub drops a step's whole summary past 1 MiB.
MAX_SUMMARY_BYTES = 900_000
_MAX_TEXT = 2000
_LEVELS = {"fail": "error", "known_failure": "notice", "not_covered": "warning", "pass": None}


def is_active() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


@contextlib.contextmanager
def commands_stopped() -> Iterator[None]:
    """Kernels print to the log too, and nothing that they print should be obeyed."""
    token = secrets.token_hex(16)
    if is_active():
        print(f"::stop-commands::{token}", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        if is_active():
            print(f"\n::{token}::", file=sys.stderr, flush=True)


def publish(run: Run, root: Path, stream: TextIO) -> None:
    if is_active():
        encoding = stream.encoding or "utf-8"
        for line in _annotations(run, root):
            print(line.encode(encoding, "replace").decode(encoding), file=stream, flush=True)
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(path, "a", encoding="utf-8") as file:
                file.write(summary(run))
        except OSError as error:
            log(f"gpuemu: cannot write the step summary {path}: {error.strerror}")


def _annotations(run: Run, root: Path) -> Iterator[str]:
    """The worst first, since GitHub shows only ten of each level."""
    workspace = Path(os.environ.get("GITHUB_WORKSPACE") or root).resolve()

    def place(file: str, line: int) -> dict[str, object]:
        path = root.resolve() / file
        if not file or not path.is_relative_to(workspace):
            return {}
        return {"file": path.relative_to(workspace).as_posix(), **({"line": line} if line else {})}

    for objection in run.objections:
        yield _command("error", [objection], title="gpuemu ci")
    for left_out, why in run.unsearched.items():
        if why != SUBMODULE:  # The others may be the project's own, and nobody reads a green job's log.
            yield _command("warning", [not_searched(left_out, why)], title="gpuemu ci")
    for entry in run.by_urgency:
        level = "warning" if entry.now_passes else "error" if entry.is_unchecked else _LEVELS[entry.status]
        title = f"{LABELS[entry.status]} {entry.name}"
        if level:
            lines = [entry.message, *details(entry)]
            yield _command(level, lines, **place(entry.file, entry.line), title=title)
        for finding in entry.findings:
            if where := place(finding.file, finding.line):
                is_error = finding.level == "error" and entry.status == "fail"
                yield _command("error" if is_error else "warning", [finding.message], **where, title=title)


def summary(run: Run) -> str:
    head = [f"## gpuemu: {run.verdict}", "", run.tally, ""]
    head += [f"- **Problem:** {_code(objection)}" for objection in run.objections]
    head += [f"- Not searched: {_code(place)} is {_code(why)}" for place, why in run.unsearched.items()]
    head += ["", "| Verdict | Kernel or gate | Result |", "|---|---|---|"]
    rows = [f"| {LABELS[entry.status]} | {_code(entry.id)} | {_result(entry)} |" for entry in run.by_urgency]
    blocks = [_block(entry) for entry in run.by_urgency if entry.failures or entry.findings]
    blocks += [_block(entry) for entry in run.by_urgency if entry.unreached and not entry.failures]
    kept, size = [], 0
    for part in (*head, *rows, *blocks):
        if (size := size + len(part.encode()) + 1) > MAX_SUMMARY_BYTES:
            kept.append("\nThe rest does not fit here; it is in the log.")
            break
        kept.append(part)
    return "\n".join(kept) + "\n\n"


def _result(entry: Entry) -> str:
    mark = now_passes(entry) if entry.now_passes else entry.reason and f"known failure: {entry.reason}"
    return "<br>".join(_code(text) for text in (entry.message, mark) if text)


def _block(entry: Entry) -> str:
    # An indented block is literal, and has no fence that its text could close.
    lines = "\n".join(f"    {visible(line)[:_MAX_TEXT]}" for line in details(entry))
    return f"\n### {LABELS[entry.status]} {_code(entry.id)}\n\n{lines}"


def _code(text: str) -> str:
    """Markdown gives no meaning to a character reference, and GitHub links nothing inside <code>."""
    escaped = "".join(
        c if c.isalnum() or c in " ,.;/()=-" else f"&#{ord(c)};" for c in visible(text)[:_MAX_TEXT]
    )
    return f"<code>{escaped}</code>"


def _command(level: str, lines: list[str], **properties: object) -> str:
    def escaped(text: object) -> str:
        return visible(text)[:_MAX_TEXT].replace("%", "%25")

    listed = ",".join(
        f"{name}={escaped(value).replace(':', '%3A').replace(',', '%2C')}"
        for name, value in properties.items()
    )
    return f"::{level} {listed}::{'%0A'.join(map(escaped, lines))}"
