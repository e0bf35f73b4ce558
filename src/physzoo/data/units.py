"""The units in a column's title that change how it is read: those of time and of angles."""

import math
import re

PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "\u03bcs": 1e6, "ns": 1e9, "min": 1 / 60, "h": 1 / 3600}
_TIMES = {
    "s": "sec|second",
    "ms": "msec|milli|millisec|millisecond",
    "us": "usec|\u03bcsec|micro|microsec|microsecond",
    "ns": "nsec|nano|nanosec|nanosecond",
    "min": "min|minute",
    "h": "hr|hour",
}
_TURNS = {"°|deg|degree": math.pi / 180, "mrad": 1e-3, "revolution": math.tau}
_RATES = {"dps": "deg/s", "rpm": "revolution/min", "rev/s": "revolution/s"}
_LAST_WORD = re.compile(r"(?:.*?[_/ ])??((?:deg|°)[_/]s(?:ec)?|[^_/ ]+)")


def last_word(title: str) -> str:
    """Where a unit stands in a title with no brackets, such as time_ms or w_deg_s."""
    match = _LAST_WORD.fullmatch(title)
    return match[1].replace("_", "/") if match else ""


def ticks_per_second(unit: str) -> float | None:
    spelled = (name for name, words in _TIMES.items() if re.fullmatch(f"(?:{words})s?", unit))
    return PER_SECOND.get(next(spelled, unit))


def in_radians(unit: str) -> float | None:
    """One of this unit in radians, or in radians a second. None if it is no other angular unit."""
    angle, _, time = (part.strip(" .") for part in _RATES.get(unit, unit).partition("/"))
    sizes = (size for words, size in _TURNS.items() if re.fullmatch(f"(?:{words})s?", angle))
    size, rate = next(sizes, None), ticks_per_second(time or "s")
    return None if size is None or rate is None else size * rate
