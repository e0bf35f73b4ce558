"""Sphinx's settings. The source is the whole checkout, so that the model cards are in the site."""

import re

project = html_title = "physzoo"
root_doc = "docs/index"
include_patterns = ["docs/**", "model_cards/*", "training/README.md"]
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme = "furo"
html_copy_source = html_show_copyright = False
smartquotes = False
myst_heading_anchors = 4
default_role = "code"
autodoc_default_options = {"members": True, "special-members": "__call__"}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"
suppress_warnings = ["toc.not_included"]  # each card is reached from their list


def as_plain_text(app, kind, name, subject, options, lines):
    """Docstrings mark nothing but `code`, so their stars and bars are no markup."""
    parts = re.split(r"(`[^`]*`)", "\n".join(lines))
    parts[::2] = [re.sub(r"([*|_])", r"\\\1", part) for part in parts[::2]]
    parts[2::2] = [re.sub(r"^(?=\w)", r"\\ ", part) for part in parts[2::2]]  # as in `Run`s
    lines[:] = "".join(parts).split("\n")


def setup(app):
    app.connect("autodoc-process-docstring", as_plain_text)
