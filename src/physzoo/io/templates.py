"""The text of generated files."""

from pathlib import Path
from typing import Any


def render(template: str, /, **values: Any) -> str:
    """Fill in a template, named by its path in the package."""
    import jinja2

    text = (Path(__file__).parents[1] / f"{template}.jinja").read_text(encoding="utf-8")
    settings: dict[str, Any] = {"trim_blocks": True, "keep_trailing_newline": True}
    return jinja2.Template(text, undefined=jinja2.StrictUndefined, **settings).render(values)
