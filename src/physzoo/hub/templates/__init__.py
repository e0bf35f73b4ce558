"""The text of generated files."""

from pathlib import Path
from typing import Any


def render(template: str, /, **values: Any) -> str:
    import jinja2

    text = Path(__file__).with_name(f"{template}.jinja").read_text(encoding="utf-8")
    settings: dict[str, Any] = {"trim_blocks": True, "keep_trailing_newline": True}
    return jinja2.Template(text, undefined=jinja2.StrictUndefined, **settings).render(values)
