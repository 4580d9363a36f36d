"""The Kernel Correctness Report: one HTML file that runs no script and loads nothing."""

from __future__ import annotations

from collections import Counter

from gpuemu_core.sdk.basics import html_templates
from gpuemu_core.sdk.campaigns import LABELS, MEANINGS, Run
from gpuemu_core.sdk.kernels import LEADING, Header, format_seed
from gpuemu_report import plots


def render(run: Run, fingerprint: str | None = None) -> bytes:
    environment = html_templates("gpuemu_report")
    environment.filters |= {
        "seed": format_seed,
        "where": where,
        "dimension": _dimension,
        "lines": str.splitlines,
    }
    headers = [entry.header for entry in run.entries if entry.header]
    page = environment.get_template("report.html").render(
        run=run,
        entries=run.by_urgency,
        places=Counter(map(where, headers)),
        has_gpu=any(header.device == "cuda" for header in headers),
        versions=sorted({*run.versions.items(), *(item for h in headers for item in h.versions.items())}),
        fingerprint=fingerprint,
        labels=LABELS,
        severities=MEANINGS,
        has_ungauged=any(map(plots.is_ungauged, run.entries)),
        plots=plots,
    )
    return page.encode()


def where(header: Header) -> str:
    places = {"cuda": f"GPU: {header.device_name}", "emulated": f"Emulated {header.device_name}"}
    return places.get(header.device, "CPU")


def _dimension(name: str) -> str:
    return f"axis {name.removeprefix(LEADING)}" if name.startswith(LEADING) else name
