"""For code review tools: SARIF 2.1.0."""

from __future__ import annotations

import importlib.metadata
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from gpuemu_lint.cache import digest
from gpuemu_lint.gate import Finding, Result
from gpuemu_lint.kernels import Place
from gpuemu_lint.outputs import shown

_ROOT = "SRCROOT"
_FIGURES = re.compile(r"\b\d[\d.]*")


def document(results: Sequence[Result], project_root: Path) -> dict[str, Any]:
    # Review tools look paths up from the top of the repository.
    root = next((p for p in (project_root, *project_root.parents) if (p / ".git").exists()), project_root)
    rules = {rule.id: rule.summary for result in results for rule in result.rules}
    notes = [note for result in results for note in (*result.notes, result.unjudged) if note]
    run = {
        "tool": {
            "driver": {
                "name": "gpuemu lint",
                "version": importlib.metadata.version("gpuemu"),
                "rules": [_rule(name, text) for name, text in rules.items()],
            }
        },
        "originalUriBaseIds": {_ROOT: {"uri": root.as_uri().rstrip("/") + "/"}},
        "invocations": [
            {
                "executionSuccessful": all(result.status != "inconclusive" for result in results),
                "toolExecutionNotifications": [{"level": "note", "message": _message(n)} for n in notes],
            }
        ],
        "results": [
            _result(f, list(rules).index(f.rule), root) for result in results for f in result.findings
        ],
    }
    return {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}


def _rule(name: str, summary: str) -> dict[str, Any]:
    """GitHub's code scanning asks for all three texts."""
    return {"id": name} | dict.fromkeys(("shortDescription", "fullDescription", "help"), _message(summary))


def _result(finding: Finding, rule_index: int, root: Path) -> dict[str, Any]:
    # One rule can find several things in a kernel. Each keeps its identity while its figures move.
    identity = [finding.rule, finding.kernel, finding.arch, _FIGURES.sub("", finding.message)]
    return {
        "ruleId": finding.rule,
        "ruleIndex": rule_index,
        "level": "error" if finding.level == "error" else "warning",
        "message": _message(f"{finding.kernel} on {finding.arch}: {finding.message}"),
        "locations": [
            {
                "physicalLocation": _location(shown(finding.place, root)),
                "logicalLocations": [{"name": finding.kernel, "kind": "function"}],
            }
        ],
        "partialFingerprints": {"gpuemuKernel/v1": digest(identity)},
    }


def _location(place: Place) -> dict[str, Any]:
    path = Path(place.file)
    artifact = (
        {"uri": path.as_uri()} if path.is_absolute() else {"uri": quote(place.file), "uriBaseId": _ROOT}
    )
    return {"artifactLocation": artifact, "region": {"startLine": max(place.line, 1)}}


def _message(text: str) -> dict[str, str]:
    """In SARIF, single braces make placeholders, and `[text](target)` a link."""
    if "](" in text:
        text = re.sub(r"[][\\]", r"\\\g<0>", text)
    return {"text": text.replace("{", "{{").replace("}", "}}")}
