"""Rendering the templates. Every value is escaped, so names stay text."""

import base64
import hashlib

from jinja2 import Environment, PackageLoader, StrictUndefined

_ENVIRONMENT = Environment(
    loader=PackageLoader("fewpixels.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


def render(template: str, **values: object) -> str:
    return _ENVIRONMENT.get_template(template).render(**values)


def script_hash() -> str:
    """The page's security policy lets this one script run, and nothing else."""
    return base64.b64encode(hashlib.sha256(render("gallery.js").encode()).digest()).decode()
