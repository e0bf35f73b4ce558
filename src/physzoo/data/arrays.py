"""What a caller hands over as numbers: arrays, and frames or mappings that are read by label."""

import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from physzoo.errors import PhyszooError


def real_numbers(values: Any, what: str) -> np.ndarray:
    """Return a new float64 array, with NaN where `values` is masked. Complex values are refused."""
    if hasattr(values, "magnitude") and hasattr(values, "units"):
        raise PhyszooError(f"{what} carries a unit. Give plain numbers in the channel's unit.")
    try:
        array = unmasked(values)
        kind = array.dtype.kind
        if kind not in "cmM" and not (kind == "O" and any(map(np.iscomplexobj, array.flat))):
            return np.array(array, dtype=np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise PhyszooError(f"{what} must be an array of numbers: {error}") from error
    if kind in "mM":
        raise PhyszooError(f"{what} holds dates or durations, where numbers are needed.")
    raise PhyszooError(
        f"{what} holds complex numbers. Give the real and imaginary parts a channel each."
    )


def unmasked(values: Any) -> np.ndarray:
    """Return `values` as an array in which what was masked is missing."""
    if isinstance(values, list | tuple) and any(map(np.ma.isMaskedArray, values)):
        return np.array([unmasked(part) for part in values])
    if isinstance(values, np.ma.MaskedArray) and not values.dtype.names and values.mask.any():
        is_number = values.dtype.kind in "biufc"
        return np.where(values.mask, np.nan, values.data.astype(values.dtype if is_number else "O"))
    return np.asarray(values)


def labelled(values: Any) -> list[tuple[str, Any]] | None:
    """Return each label of a frame, a row of one, a mapping or a structured array, with its values.

    Anything else gives None, as does a frame whose labels only number its columns.
    """
    if isinstance(values, np.ndarray | np.void):
        return [(name, values[name]) for name in values.dtype.names or ()] or None
    if isinstance(values, Mapping):
        return [(str(label), column) for label, column in values.items()]
    if hasattr(values, "_asdict"):  # a row of DataFrame.itertuples
        return labelled(values._asdict())
    if hasattr(values, "columns"):  # pandas, Polars or Arrow
        labels = list(getattr(values, "column_names", values.columns))
        numbered = (isinstance(a, Integral) or re.fullmatch(r"column_\d+", str(a)) for a in labels)
        if all(numbered):
            return None
        if hasattr(values, "items"):
            return [(str(label), column) for label, column in values.items()]
        return [(str(label), column) for label, column in zip(labels, _columns(values))]
    if hasattr(values, "iloc") and len(values) and isinstance(values.index[0], str):
        return list(values.items())
    return None


def by_label(values: Any, names: Sequence[str], what: str) -> np.ndarray:
    """Return `real_numbers`, with labelled values put in the order of `names` on the last axis.

    Labels that are not among `names` are left out, and a name with no label is refused.
    """
    if isinstance(values, list | tuple) and values and labelled(values[0]):
        return real_numbers([by_label(row, names, what) for row in values], what)
    pairs = labelled(values)
    if pairs is None:
        return real_numbers(values, what)
    labels, columns = [label for label, _ in pairs], []
    for name in names:
        if labels.count(name) != 1:
            raise PhyszooError(
                f"{what} needs one label {name!r}, and has {', '.join(map(repr, labels[:20]))}. "
                f"Name the columns {', '.join(names)}, give a plain array in that order, or let "
                "read_logs match titles and convert their units."
            )
        columns.append(real_numbers(pairs[labels.index(name)][1], f"{what}, {name!r},"))
    if len({column.shape for column in columns}) > 1:
        shapes = ", ".join(f"{name!r} is {column.shape}" for name, column in zip(names, columns))
        raise PhyszooError(f"{what} needs one shape for all channels, but {shapes}.")
    if not columns:
        return np.zeros((*np.shape(pairs[0][1] if pairs else ())[:1], 0))
    return np.stack(columns, -1)


def _columns(frame: Any) -> Any:
    """Arrow lists a table's arrays as `columns`, and Polars its labels."""
    return frame.columns if hasattr(frame, "column_names") else [frame[a] for a in frame.columns]
