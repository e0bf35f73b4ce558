"""Fills the HTML pages. All text is escaped, unless a template marks it as safe."""

from pathlib import Path
from typing import Any

import jinja2


def rendered(name: str, /, **values: Any) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    return jinja2.Environment(loader=loader, autoescape=True).get_template(name).render(values)
