"""An explanation as one HTML file that loads nothing."""

from __future__ import annotations

import base64
import hashlib
from importlib import resources

from markupsafe import Markup

from gpuemu_core.base.templates import html_templates
from gpuemu_core.model.explanation import Explanation
from gpuemu_core.model.seeds import format_seed
from gpuemu_core.pictures.excerpt import excerpt
from gpuemu_core.pictures.levels import STEPS
from gpuemu_core.pictures.listing import listings

MOST_ELEMENTS = 2**17  # of each picture. One takes at most 44 bytes, so a picture takes under 6 MB.


def page(explanation: Explanation) -> str:
    templates = html_templates("gpuemu_core.pictures")
    templates.filters["seed"] = format_seed
    style, script = _asset("page.css"), _asset("page.js")
    pictures = [picture for picture in explanation.pictures if picture.comparison.actual.size]
    return templates.get_template("page.html").render(
        vars(explanation),
        pictures=[excerpt(picture, MOST_ELEMENTS) for picture in pictures],
        listings=listings(explanation.causes, explanation.sources),
        steps=STEPS,
        style=style,
        script=script,
        policy=f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; "
        "base-uri 'none'; form-action 'none'",
    )


def _asset(name: str) -> Markup:
    return Markup((resources.files("gpuemu_core.pictures") / "templates" / name).read_text("utf-8"))


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
