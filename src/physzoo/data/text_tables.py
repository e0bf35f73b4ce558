"""CSV and its kin: where the header is, what separates the cells, and which lines are data."""

import csv
import io
import re
from collections.abc import Collection, Sequence
from itertools import islice, product
from pathlib import Path

import numpy as np
import pandas as pd

from physzoo.data.csv_text import unescaped
from physzoo.data.tables import EMPTY, Table, number, retitled
from physzoo.data.titles import BRACKET, key, statements, stems
from physzoo.data.units import is_known
from physzoo.errors import PhyszooError

HEAD = 200  # lines in which the header is looked for
LINE = 100_000  # characters in one of those
COMMENT = r"(#|%|//)+(\s|$)"
VALUE = r"[-+\u2212]?[.,]?\d[-+\d.,:eETZ/ ]*"  # a number, a time or a date
PADDING = " \t\n,;|"
CUT_SHORT = "the last line is cut short, so it is left out."


def read_text(
    path: Path, names: Collection[str], encoding: str, given: Sequence[str] = ()
) -> Table:
    """`names` are those of the columns that will be read, by which the header is known.

    A file without a header takes the titles that are `given`, or else the columns' numbers.
    """
    with path.open(encoding=encoding, errors="replace") as file:
        head = list(islice(iter(lambda: file.readline(LINE), ""), HEAD))
    if not "".join(head).strip():
        raise PhyszooError(f"{path} is empty.")
    if max(map(len, head)) == LINE:
        raise PhyszooError(f"{path} has a line of {LINE} characters or more. Save fewer columns.")
    wanted = {key(name) for name in names}
    header, separator = _header(head, wanted - set(map(str, range(1, 1000))))
    titles = _titles(head[header], separator, wanted)
    if not _places(titles, wanted) and "\0" in head[0]:
        raise PhyszooError(f"{path} is not {encoding} text. If it is UTF-16, give that encoding.")
    is_named = any(not _is_value(titles[place]) for place in _places(titles, wanted))
    if bare := _first_values(head, bool(given)) if given or not is_named else None:
        (first, separator, width), units = bare, dict[int, str]()
        titles = retitled(str(path), width, given)
    elif given:
        raise PhyszooError(f"{path} has no row of numbers in its first {HEAD} lines.")
    elif separator == " " and _places(titles, wanted):
        titles = _aligned(path, head, header, titles)
    used = _places(titles, wanted)
    if not bare:
        first, units = _unit_row(path, head, header, separator, titles, used)
    decimal = _decimal(head[first:], separator, used)

    tail = _tail(path, encoding, first)
    is_cut, doubtful = _ending(tail, separator, decimal, used)
    source: Path | io.StringIO = path
    if is_cut:
        text = path.read_text(encoding, "replace").rstrip("\0" + PADDING)
        source = io.StringIO(text[: text.rfind("\n") + 1])
    try:
        frame = pd.read_csv(
            source,
            sep=r"\s+" if separator == " " else separator,
            header=None,
            names=range(max(len(titles), *(len(_cells(line, separator)) for line in head)) + 1),
            index_col=False,
            skiprows=first,
            skip_blank_lines=False,
            skipinitialspace=True,
            decimal="." if separator == "," else decimal,
            low_memory=False,
            encoding=encoding,
            encoding_errors="replace",
        )
    except pd.errors.EmptyDataError:
        frame = pd.DataFrame(columns=range(len(titles)))
    frame.index = frame.index + first + 1
    if not pd.api.types.is_numeric_dtype(frame[0]):  # such as a logger's closing remarks
        frame = frame[~frame[0].astype(str).str.match(COMMENT)]
    table = Table(str(path), titles, frame, units, decimal, doubtful, [CUT_SHORT] * is_cut)
    table.spacing = lambda: _spacing(_lines(path, encoding), first, len(titles))
    if used:
        _check_widths(table, path, encoding, separator)
    return table


def _header(head: list[str], wanted: set[str]) -> tuple[int, str]:
    """The line and the separator that give the most wanted names."""

    def evidence(candidate: tuple[int, str]) -> tuple[float, int]:
        """A title above the table may name channels too, so names between spaces count less."""
        cells = _titles(head[candidate[0]], candidate[1], wanted)
        found = len({key(cells[place]) for place in _places(cells, wanted)})
        if candidate[1] == " ":
            return found / 4 - 0.01, len(cells)
        return found * (len(cells) > 1), len(cells)

    filled = [line for line, text in enumerate(head) if text.strip(PADDING)] or [0]
    lettered = [line for line in filled if not re.fullmatch(r"[-+.,;|\d\s]*", head[line])]
    return max(product(sorted({filled[0], *lettered}), ",;\t| "), key=evidence)


def _is_value(cell: str) -> bool:
    return bool(re.fullmatch(VALUE, cell.strip())) or cell.strip().lower() in EMPTY


def _first_values(head: list[str], is_sure: bool) -> tuple[int, str, int] | None:
    """Return the first line of values, with its separator and its width, if no header is above.

    Unless it `is_sure` that there is none, a line of as many words above it is one.
    """
    for line, text in enumerate(head):
        for separator in ";\t|, " if text.strip(PADDING) and not re.match(COMMENT, text) else ():
            cells = _cells(text, separator)
            if separator != " " and len(cells) < 2:
                continue
            if separator == "," and re.search(r"\d,\d+ +[-+]?\d+,\d", text):  # decimal commas
                continue
            numbers = sum(bool(re.fullmatch(VALUE, cell.strip())) for cell in cells)
            # A row with one bad cell is no title, and must be refused later, not passed over.
            is_flawed = is_sure and separator != " " and 2 * numbers >= len(cells)
            if is_flawed or all(map(_is_value, cells)):
                above = (_cells(t, separator) for t in head[:line] if not re.match(COMMENT, t))
                is_titled = any(len(titles) == len(cells) for titles in above if any(titles))
                rows = [_cells(t, separator) for t in head[line:] if t.strip(PADDING)]
                width = len(cells) - all(not row[-1].strip() for row in rows)
                return None if is_titled and not is_sure else (line, separator, width)
            break
    return None


def _places(cells: list[str], wanted: set[str]) -> list[int]:
    return [i for i, cell in enumerate(cells) if wanted.intersection(map(key, stems(cell)))]


def _titles(line: str, separator: str, wanted: set[str]) -> list[str]:
    """Between spaces, a bracket stays with its name, and a wanted name stays whole."""
    if separator != " ":
        return [unescaped(cell) for cell in _cells(line, separator)]
    phrases = sorted((name for name in wanted if " " in name), key=len, reverse=True)
    names = [*(rf"{re.escape(name)}(?![^\s\[(])" for name in phrases), r"[^\s\[(]+", r"\S"]
    pattern = rf'(?i)"[^"]*"|(?:{"|".join(names)})(?:\s*(?:{BRACKET})\S*)*'
    return [cell.strip('"') for cell in re.findall(pattern, line.strip().lstrip("#% "))]


def _aligned(path: Path, head: list[str], header: int, titles: list[str]) -> list[str]:
    """One title for each cell of a row, where spaces separate them and may be part of them too."""
    rows = [_cells(line, " ") for line in head[header + 1 :] if re.match(r"\s*[-+.]*\d", line)]
    width = max(map(len, rows[:10]), default=len(titles))
    for found in (titles, re.split(r"\s{2,}|\t", head[header].strip().lstrip("#% "))):
        if len(found) == width:
            return found
    raise PhyszooError(
        f"{path}, row {header + 1}: {len(titles)} titles stand over rows of {width} cells. Put "
        "titles that hold spaces in quotes, or separate the cells by commas or tabs."
    )


def _unit_row(
    path: Path, head: list[str], header: int, separator: str, titles: list[str], used: list[int]
) -> tuple[int, dict[int, str]]:
    """The first line of data, and the cells of a row of units above it."""
    for line in range(header + 1, len(head)):
        text = head[line].strip("\n").removeprefix("#").lstrip(" ")
        cells = re.findall(rf"{BRACKET}|\S+", text) if separator == " " else _cells(text, separator)
        texts = {place: cells[place].strip('"') for place in used if place < len(cells)}
        if re.match(COMMENT, head[line]):
            stated = (unit for cell in cells for unit in statements("", cell))
            if len(cells) != len(titles) or not any(map(is_known, stated)):
                continue
        if not text.strip(PADDING):
            continue
        numbers = (re.match(r"\s*[-+\u2212]?\.?\d(?!/\D)", cell) for cell in texts.values())
        if any(numbers) or all(cell.strip().lower() in EMPTY for cell in texts.values()):
            break
        if separator == " " and len(cells) != len(titles):
            raise PhyszooError(
                f"{path}, row {line + 1}: {len(cells)} units stand under {len(titles)} titles. "
                "Write one for each, as in [N m] or [-]."
            )
        return line + 1, texts
    return header + 1, {}


def _decimal(lines: list[str], separator: str, used: list[int]) -> str:
    rows = (_cells(line, separator) for line in lines)
    sample = [cells[place] for cells in rows for place in used if place < len(cells)]
    commas = [cell for cell in sample if re.fullmatch(r"[^:,]*\d,\d[^:,]*", cell)]
    # 1,234 alone could be either; it is refused later unless semicolons say which.
    certain = any(not re.fullmatch(r"\s*-?[1-9]\d{0,2},\d{3}(\.\d*)?\s*", c) for c in commas)
    points = any(re.fullmatch(r"[^:,]*\d\.\d[^:,]*", cell) for cell in sample)
    return "," if not points and (certain or (separator == ";" and commas)) else "."


def _tail(path: Path, encoding: str, first: int) -> list[str]:
    """The last lines of data. Only a line that was written whole ends in a newline."""
    with path.open("rb") as file:
        start = file.read(4)  # it holds the byte order
        skipped = max(path.stat().st_size - LINE, 4) // 4 * 4
        file.seek(skipped)
        text = (start + file.read()).decode(encoding, "replace").rstrip("\0")
    lines = io.StringIO(text, newline=None).readlines()[first if skipped == 4 else first + 1 :]
    return [line for line in lines if line.strip(PADDING)][-HEAD:]


def _ending(
    tail: list[str], separator: str, decimal: str, used: list[int]
) -> tuple[bool, int | None]:
    """Whether the last line is surely cut short, and else the place of a number that looks so."""
    rows = [_cells(line, separator) for line in tail if not re.match(COMMENT, line)]
    if len(rows) < 2 or re.match(COMMENT, tail[-1]):
        return False, None
    *rows, last = rows
    place, cell, is_whole = len(last) - 1, last[-1].strip(), tail[-1].endswith("\n")
    if len(last) < min(map(len, rows)):
        return not is_whole or _is_number(last[0], decimal), None
    if is_whole:
        return False, None
    if tail[-1].count('"') % 2 or len(last) < len(rows[-1]):
        return True, None
    above = [row[place].strip() for row in rows if place < len(row)]
    filled = [text for text in above if text.lower() not in EMPTY]
    if place not in used or not filled or (cell.lower() in EMPTY and (cell or filled != above)):
        return False, None
    if not _is_number(cell, decimal):
        is_begun = re.fullmatch(r"[-+]?[\d.,]*([eE][-+]?)?|[Nn]a?", cell)
        is_date = not _is_number(filled[-1], decimal) and len(cell) < min(map(len, filled))
        return bool(is_begun) or (is_date and cell[:1].isdigit()), None
    return False, place if _looks_cut(cell, filled, decimal) else None


def _looks_cut(cell: str, above: list[str], decimal: str) -> bool:
    """Whether a number has fewer digits than each above it. Two show a fixed format, ten any."""
    if not all(_is_number(text, decimal) for text in above):
        return False
    if any(decimal in text for text in above):
        if cell.endswith(decimal) and not above[-1].endswith(decimal):
            return True
        size, *sizes = (len(text.partition(decimal)[2]) for text in (cell, *above))
    elif 3 * abs(number(cell, decimal)) < abs(number(above[-1])):  # unlike 11, 10, 9
        size, *sizes = map(len, (cell, *above))
    else:
        return False
    return size < min(sizes) and len(sizes) >= (2 if len(set(sizes)) == 1 else 10)


def _is_number(cell: str, decimal: str) -> bool:
    try:
        number(cell, decimal)
    except ValueError:
        return False
    return True


def _check_widths(table: Table, path: Path, encoding: str, separator: str) -> None:
    frame, width = table.frame, len(table.titles)
    for place in frame.columns[width:]:
        if not table.blank(place).all():
            raise PhyszooError(
                f"{path}, row {frame.index[table.blank(place).argmin()]}: it has more cells than "
                f"the header's {width}. A decimal comma needs another separator, such as ';'."
            )
    if separator == " " and (short := table.blank(width - 1) & ~table.blank(0)).any():
        lines = _lines(path, encoding)
        for row in frame.index[short]:
            if len(_cells(lines[row - 1], " ")) < width:
                raise PhyszooError(
                    f"{path}, row {row}: it has fewer cells than the header's {width}, and spaces "
                    "do not show which is missing. Write NaN in its place."
                )


def _spacing(lines: list[str], first: int, width: int) -> np.ndarray:
    """The numbers of the rows that only make room, and stand for no sample."""
    is_empty = np.array([not line.strip() for line in lines])
    end = max(row for row, line in enumerate(lines) if line.strip(PADDING))
    # In a single column an empty line is an empty cell, unless one follows every row.
    if width == 1 and (~is_empty[first:end] & ~is_empty[first + 1 : end + 1]).any():
        is_empty[:] = False
    is_empty[end + 1 :] = True
    return np.flatnonzero(is_empty) + 1


def _lines(path: Path, encoding: str) -> list[str]:
    return path.read_text(encoding, "replace").split("\n")


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = line.replace("\t", " ").strip().lstrip("#% ")
    return next(csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True), [])
