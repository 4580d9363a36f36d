"""`gpuemu ops` and `gpuemu doctor`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated, Any

import typer

from gpuemu_core.base.terminal import Json, aligned, emit
from gpuemu_core.model.op import Op
from gpuemu_core.model.results import JSON_FORMAT
from gpuemu_core.ops import all_ops, resolve_op
from gpuemu_core.project.doctor import capabilities


def ops(
    name: Annotated[str | None, typer.Argument(help="Show only this op.")] = None, as_json: Json = False
) -> None:
    """List the built-in ops and their conventions."""
    entries = [_entry(op) for op in ([resolve_op(name)] if name else all_ops().values())]
    rows = []
    for entry in entries:
        rows.append((entry["name"], entry["signature"]))
        if entry["summary"]:
            rows.append(("", entry["summary"]))
    lines = [*aligned(rows), "", "Override a convention by name, as in --op 'rmsnorm(eps=1e-5)'."]
    emit("\n".join(lines), {"format": JSON_FORMAT, "ops": entries}, as_json)


def doctor(as_json: Json = False) -> None:
    """Say what works on this machine."""
    found = capabilities()
    lines = aligned(("ok" if each.works else "no", each.name, each.detail) for each in found)
    emit("\n".join(lines), {"format": JSON_FORMAT, "capabilities": [asdict(each) for each in found]}, as_json)


def _entry(op: Op) -> dict[str, Any]:
    return {
        "name": op.name,
        "signature": op.signature,
        "summary": op.builtin.summary if op.builtin else "",
        "conventions": {
            param.name: param.default for param in op.inputs if param.optional and not param.is_array
        },
        "dtypes": op.dtypes,
    }
