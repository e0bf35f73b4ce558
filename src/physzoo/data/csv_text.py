"""The one writer of CSV. A spreadsheet that opens its text finds no formula in it."""

import csv
import re
from collections.abc import Iterable
from itertools import chain
from types import SimpleNamespace
from typing import Any

# Apostrophes count too, so that a name which has its own comes back with them.
_FORMULA = re.compile(r"['\s]*[=+\-@]")


def csv_text(titles: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    """Return a table as CSV. Text that starts like a formula gets an apostrophe; NaN is empty."""
    lines: list[str] = []
    # csv quotes a carriage return in a cell only while its own lines end in one.
    writer = csv.writer(SimpleNamespace(write=lambda line: lines.append(line[:-2] + "\n")))
    writer.writerows(map(_cell, row) for row in chain([titles], rows))
    return "".join(lines)


def unescaped(cell: str) -> str:
    """Return the text that `csv_text` was given."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    return value if value == value else None
