"""HTML templates in which users' text stays text."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpuemu_core.base.text import visible

if TYPE_CHECKING:
    import jinja2


def html_templates(package: str) -> jinja2.Environment:
    """Those in the package's `templates` folder."""
    # On demand: most commands write no page.
    import jinja2
    from markupsafe import Markup

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        # Escaping leaves direction marks and control characters, with which a name could pose as another.
        finalize=lambda value: value if isinstance(value, Markup) else visible(value),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment
