"""The Kernel Correctness Report: one HTML file that runs no script and loads nothing."""

from __future__ import annotations

from collections import Counter

import jinja2
from markupsafe import Markup

from gpuemu_core.sdk.campaigns import LABELS, MEANINGS, Run, visible
from gpuemu_core.sdk.kernels import LEADING, Header, format_seed
from gpuemu_report import plots


def render(run: Run, fingerprint: str | None = None) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gpuemu_report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        # Escaping leaves direction marks and control characters, with which a name could pose as another.
        finalize=lambda value: value if isinstance(value, Markup) else visible(value),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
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
