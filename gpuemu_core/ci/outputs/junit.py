"""JUnit XML, with one test case for each kernel and gate."""

from __future__ import annotations

from collections.abc import Iterable
from xml.etree import ElementTree

from gpuemu_core.base.text import inert, visible
from gpuemu_core.ci.model import Entry, Run
from gpuemu_core.ci.outputs.text import details

_TAGS = {"fail": "failure", "known_failure": "skipped", "not_covered": "skipped", "pass": None}


def render(run: Run) -> bytes:
    root = ElementTree.Element("testsuites", name="gpuemu")
    suite = _add(root, "testsuite", name=run.project, timestamp=run.created[:19])
    problems = [Entry("gpuemu ci", f"problem {n}", "error", text) for n, text in enumerate(run.objections, 1)]
    for entry in (*run.entries, *problems):
        _add_case(suite, entry)
    counts = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    for element in (root, suite):
        element.attrib |= {name: str(len(suite.findall(path))) for name, path in counts.items()}
        element.set("time", f"{run.seconds:.3f}")
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return document + b"\n"


def _add_case(suite: ElementTree.Element, entry: Entry) -> None:
    place = {name: value for name, value in (("file", entry.file), ("line", entry.line)) if value}
    group = "gates" if entry.is_gate else entry.id.rpartition(":")[0] or entry.id
    case = _add(suite, "testcase", classname=group, name=entry.name, time=f"{entry.seconds:.3f}", **place)
    lines = [entry.message, *details(entry, every_case=True)]
    if (tag := "error" if entry.is_unchecked else _TAGS[entry.status]) is None:
        _add(case, "system-out").text = _text(lines)
        return
    message = f"known failure: {entry.reason}" if entry.status == "known_failure" else entry.message
    _add(case, tag, message=message, type=next(iter(entry.kinds), entry.status)).text = _text(lines)


def _add(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
    """ElementTree escapes markup, but would write control characters that XML forbids."""
    return ElementTree.SubElement(parent, tag, {name: visible(value) for name, value in attributes.items()})


def _text(lines: Iterable[str]) -> str:
    """GitLab and Jenkins look in it for files to attach."""
    return "\n".join(map(inert, lines))
