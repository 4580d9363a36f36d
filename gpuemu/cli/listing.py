"""`gpuemu failures`."""

from __future__ import annotations

from gpuemu_core.base.terminal import Json, emit
from gpuemu_core.model.results import JSON_FORMAT
from gpuemu_core.model.seeds import format_seed
from gpuemu_core.store.failures import Store


def failures(as_json: Json = False) -> None:
    """List the stored failures."""
    store = Store()
    listing = store.listing()
    lines = [
        f"{format_seed(r.case.seed)}  {r.header.kernel}  {r.case.kind}  {r.case.arguments}"
        for r in listing.records
    ]
    lines += [f"unreadable: {problem}" for problem in listing.damaged.values()]
    data = {
        "format": JSON_FORMAT,
        "failures": [
            {**r.header.to_json(), **r.case.to_json(), "created": r.created} for r in listing.records
        ],
        "unreadable": [{"path": str(path), "message": problem} for path, problem in listing.damaged.items()],
    }
    emit("\n".join(lines) or f"No failures in {store.folder}", data, as_json)
