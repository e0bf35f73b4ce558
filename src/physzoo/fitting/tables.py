"""Scores as aligned text."""

from collections.abc import Sequence
from typing import Any


def columns(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def ranking_table(rows: list[dict[str, Any]]) -> str:
    timed = "seconds" in rows[0]
    table = [["model", "held-out error", *["CPU s"] * timed, ""]]
    for row in rows:
        seconds = [f"{row['seconds']:.1f}"] if timed else []
        table.append([row["model"], _figure(row["error"]), *seconds, row["note"]])
    return columns(table)


def held_out_table(errors: dict[str, Any], names: Sequence[str]) -> str:
    """`facts["held_out"]` at a short, a middling and the longest horizon."""
    last = len(errors["times"]) - 1
    places = sorted({last // 3, 2 * last // 3, last})
    table = [
        ["held-out RMSE", *(f"over {errors['times'][i]:.3g} s" for i in places), "persistence"]
    ]
    for column, name in enumerate(names):
        if (still := errors["persistence"]["rmse"][last][column]) is not None:
            found = [errors["model"]["rmse"][i][column] for i in places]
            table.append([name, *map(_figure, [*found, still])])
    return columns(table)


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"
